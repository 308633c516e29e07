//! Names, leases, collection and damage. Each test runs on a folder, on a real S3 server and on a stand-in for 3FS.

use std::fs;
use std::io::Write;
use std::thread;
use std::time::Duration;

use dsec_image::objects::Temp;
use dsec_image::store::{Collected, LEASE_TERM};
use dsec_image::{Config, Error, ErrorKind, Image, Store};

use crate::archives::{Tar, noise};
use crate::{Fixture, PROJECT};

macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        mod on_a_folder {
            $(#[test] fn $test() { super::$test(&crate::Fixture::new()) })*
        }
        mod on_s3 {
            $(#[test] fn $test() { crate::bucket::on_s3(super::$test) })*
        }
        mod on_3fs {
            $(#[test] fn $test() { crate::threefs::on_3fs(super::$test) })*
        }
    };
}
pub(crate) use on_every_store;

on_every_store![
    another_handle_finds_the_image_and_other_projects_share_it_unless_it_was_packed,
    names,
    a_layer_is_freed_with_its_last_name,
    removal_never_breaks_a_concurrent_import_of_the_same_layer,
    damage_anywhere_in_a_blob_is_found_and_a_new_import_repairs_it,
    unknown_versions_are_refused,
    an_unreadable_record_keeps_every_layer_until_it_is_removed,
    a_claim_keeps_a_layer_that_no_image_names,
    a_lease_keeps_a_layer_and_its_profile_until_it_ends,
    a_lease_runs_out_unless_it_is_renewed,
    a_layer_condemned_on_a_stale_view_stays_readable_and_is_restored,
    a_stalled_sweep_cannot_purge_a_layer_that_was_taken_back,
    a_purged_blob_cannot_be_restored,
    a_conditional_write_leaves_what_is_there,
    another_node_sees_at_once_a_name_that_is_new_moved_or_removed,
    a_layer_that_another_node_has_freed_is_not_published,
    a_lease_that_another_node_has_deleted_is_taken_again,
    a_composition_is_recorded_until_one_of_its_layers_goes
];

pub fn tar(size: usize) -> Vec<u8> {
    Tar::default().file("f", &noise(size)).finish()
}

pub fn import(fixture: &Fixture, name: &str, size: usize) -> Image {
    fixture.import(name, &tar(size)[..]).unwrap()
}

fn staged(fixture: &Fixture, bytes: &[u8]) -> Temp {
    let staged = fixture.objects.stage("test").unwrap();
    staged.file().write_all(bytes).unwrap();
    staged
}

fn read(fixture: &Fixture, key: &str) -> Vec<u8> {
    fixture.objects.get(key, u64::MAX).unwrap().unwrap()
}

fn write(fixture: &Fixture, key: &str, bytes: impl AsRef<[u8]>) {
    fixture.objects.put(key, staged(fixture, bytes.as_ref())).unwrap();
}

fn another_handle_finds_the_image_and_other_projects_share_it_unless_it_was_packed(fixture: &Fixture) {
    let config = Config {
        env: vec!["A=x=y z".into()],
        workdir: Some("/w".into()),
        user: Some("app".into()),
        ..Config::default()
    };
    let image = fixture.store.import(PROJECT, "debian:latest", &tar(1)[..], config.clone()).unwrap();
    assert_eq!((&*image.name, &image.config), ("debian", &config));
    assert_eq!(image.layers[0].stored_bytes, fixture.read_layer(&image.layers[0].digest).len() as u64);
    assert_eq!(image.layers[0].size_bytes, fs::metadata(fixture.extract(&image).unwrap()).unwrap().len());

    let other = &fixture.other;
    assert_eq!(other.image(PROJECT, "debian").unwrap(), image);
    assert_eq!(other.image(PROJECT, "debian:latest").unwrap(), image);
    assert_eq!(other.image(PROJECT, "debian:12").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(other.image("other", "debian").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(other.remove("other", "debian").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(other.find("other", "debian").unwrap(), image);

    other.name_layers(PROJECT, "packed", image.layers.clone(), config).unwrap();
    other.tag("other/child", "debian", "own", None).unwrap();
    assert_eq!(other.images("other").unwrap(), [image]);
    for name in ["packed", "own"] {
        assert_eq!(other.find("other", name).unwrap_err().kind(), ErrorKind::NotFound);
    }
}

fn names(fixture: &Fixture) {
    let (longest, too_long) = ("n".repeat(240), "n".repeat(241));
    let good = ["a/b", "a@sha256:0a", "a_b", "example.com/a/b:tag", "host:5000/a:1", &longest, "python:3.12"];
    good.iter().for_each(|name| _ = import(fixture, name, 1));
    assert_eq!(Vec::from_iter(fixture.store.images(PROJECT).unwrap().into_iter().map(|i| i.name)), good);

    for bad in
        ["", ".", "..", "../a", "/a", "a/", "a//b", "a+b", "a b", "a\0", "-a", "a:", "a:b:c", "é", &too_long]
    {
        assert_eq!(fixture.import(bad, &tar(1)[..]).unwrap_err().kind(), ErrorKind::InvalidName, "{bad:?}");
        assert_eq!(fixture.store.remove(PROJECT, bad).unwrap_err().kind(), ErrorKind::InvalidName);
    }
    for bad in ["", "..", "a/../b", "a+b", "a/", &longest] {
        assert_eq!(fixture.store.images(bad).unwrap_err().kind(), ErrorKind::InvalidName);
        assert_eq!(fixture.store.image(bad, "a").unwrap_err().kind(), ErrorKind::InvalidName);
    }
}

fn a_layer_is_freed_with_its_last_name(fixture: &Fixture) {
    let shared = import(fixture, "a", 1);
    fixture.store.import("other", "b", &tar(1)[..], Config::default()).unwrap();
    assert_eq!(fixture.layer_counts(), (1, 0));

    fixture.store.remove(PROJECT, "a").unwrap();
    assert!(fixture.extract(&shared).is_ok());
    fixture.store.import("other", "b", &tar(2)[..], Config::default()).unwrap();
    assert_eq!(fixture.extract(&shared).unwrap_err().kind(), ErrorKind::NotFound);
    fixture.store.remove("other", "b").unwrap();
    fixture.assert_empty();
}

fn removal_never_breaks_a_concurrent_import_of_the_same_layer(fixture: &Fixture) {
    thread::scope(|scope| {
        for (name, store) in [("a", &fixture.store), ("b", &fixture.other), ("c", &fixture.other)] {
            scope.spawn(move || {
                for _ in 0..30 {
                    let image = store.import(PROJECT, name, &tar(1)[..], Config::default()).unwrap();
                    fixture.extract(&image).unwrap();
                    store.remove(PROJECT, name).unwrap();
                }
            });
        }
    });
    // Of two sweeps that overlap, one may restore a blob that the other would free. The next one frees it.
    import(fixture, "a", 1);
    fixture.store.remove(PROJECT, "a").unwrap();
    fixture.assert_empty();
}

fn damage_anywhere_in_a_blob_is_found_and_a_new_import_repairs_it(fixture: &Fixture) {
    let image = import(fixture, "a", 600_000);
    let intact = fixture.read_layer(&image.layers[0].digest);
    let in_chunks = (0..intact.len()).step_by(100_000);
    let in_index_and_footer = intact.len() - (3 * 44 + 52)..intact.len();
    let flipped = in_chunks.chain(in_index_and_footer).map(|at| {
        let mut bytes = intact.clone();
        bytes[at] ^= 0x81;
        bytes
    });
    for damaged in flipped.chain([vec![], intact[1..].to_vec(), intact[..400_000].to_vec()]) {
        fixture.write_layer(&image.layers[0].digest, &damaged);
        assert_eq!(fixture.extract(&image).unwrap_err().kind(), ErrorKind::Corrupt);
        assert_eq!(fixture.count(""), 1, "only the store is there");
    }
    import(fixture, "a", 600_000);
    assert!(fixture.extract(&image).is_ok());
}

fn unknown_versions_are_refused(fixture: &Fixture) {
    let image = import(fixture, "a", 1);
    let is_refused = |error| matches!(error, Error::UnknownVersion { found: 2, supported: 1, .. });

    let mut bytes = fixture.read_layer(&image.layers[0].digest);
    let version = bytes.len() - 12;
    bytes[version] = 2;
    fixture.write_layer(&image.layers[0].digest, &bytes);
    assert!(is_refused(fixture.extract(&image).unwrap_err()));

    for record in ["images/default/a.json", "store.json"] {
        write(fixture, record, r#"{"version": 2, "layers": "elsewhere"}"#);
    }
    assert!(is_refused(fixture.store.image(PROJECT, "a").unwrap_err()));
    assert!(is_refused(Store::on(fixture.objects.clone()).unwrap_err()));
}

fn an_unreadable_record_keeps_every_layer_until_it_is_removed(fixture: &Fixture) {
    import(fixture, "a", 1);
    import(fixture, "b", 2);
    write(fixture, "images/default/a.json", "{");
    assert_eq!(fixture.store.image(PROJECT, "a").unwrap_err().kind(), ErrorKind::Corrupt);
    fixture.store.remove(PROJECT, "b").unwrap();
    assert_eq!(fixture.layer_counts(), (2, 0));
    fixture.store.remove(PROJECT, "a").unwrap();
    fixture.assert_empty();
}

fn a_claim_keeps_a_layer_that_no_image_names(fixture: &Fixture) {
    let image = import(fixture, "a", 1);
    let claim = fixture.other_objects.claim(&image.layers[0].digest).unwrap();
    fixture.store.remove(PROJECT, "a").unwrap();
    assert_eq!(fixture.layer_counts(), (1, 0));
    drop(claim);
    assert_eq!(fixture.store.collect_garbage().unwrap().layers, 1);
    assert_eq!(fixture.extract(&image).unwrap_err().kind(), ErrorKind::NotFound);
}

fn a_lease_keeps_a_layer_and_its_profile_until_it_ends(fixture: &Fixture) {
    let (store, layer) = (&fixture.store, &import(fixture, "a", 1).layers[0]);
    assert_eq!(store.collect_garbage().unwrap(), Collected::default());
    fixture.other.lease(7, &layer.digest).unwrap();
    store.save_profile(&layer.digest, &[0]).unwrap();
    store.remove(PROJECT, "a").unwrap();
    assert_eq!(store.collect_garbage().unwrap(), Collected::default());
    assert_eq!(store.profile(&layer.digest), Some(vec![0]));

    fixture.other.end_lease(7, &layer.digest).unwrap();
    assert_eq!(store.collect_garbage().unwrap(), Collected { layers: 1, stored_bytes: layer.stored_bytes });
    assert_eq!(store.profile(&layer.digest), None);
}

fn a_lease_runs_out_unless_it_is_renewed(fixture: &Fixture) {
    let [renewed, forgotten] = [1, 2].map(|size| import(fixture, &format!("n{size}"), size).layers[0].digest);
    for (name, layer) in [("n1", renewed), ("n2", forgotten)] {
        fixture.store.lease(7, &layer).unwrap();
        fixture.store.remove(PROJECT, name).unwrap();
    }
    // A bucket has times in whole seconds.
    thread::sleep(Duration::from_millis(1100));
    fixture.store.lease(7, &renewed).unwrap();
    let last_written =
        fixture.objects.list_with_times("leases").unwrap().into_iter().map(|(_, time)| time).max();
    assert_eq!(fixture.store.collect_garbage_at(last_written.unwrap() + LEASE_TERM).unwrap().layers, 1);
    assert!(fixture.store.open_leased(&renewed).is_ok());
    assert!(!fixture.objects.list("leases").unwrap().concat().contains(&forgotten.to_string()));
}

fn a_layer_condemned_on_a_stale_view_stays_readable_and_is_restored(fixture: &Fixture) {
    let image = import(fixture, "a", 1);
    fixture.objects.condemn(&image.layers[0].digest).unwrap();
    assert!(fixture.extract(&image).is_ok());
    assert_eq!(fixture.layer_counts(), (0, 1));
    assert_eq!(fixture.store.collect_garbage().unwrap(), Collected::default());
    assert_eq!(fixture.layer_counts(), (1, 0));
}

fn a_stalled_sweep_cannot_purge_a_layer_that_was_taken_back(fixture: &Fixture) {
    let image = import(fixture, "a", 1);
    let digest = image.layers[0].digest;
    let ways_back: [&dyn Fn(); 3] = [
        &|| drop(fixture.store.open_leased(&digest).unwrap()),
        &|| drop(fixture.store.tag(PROJECT, "a", "tagged", None).unwrap()),
        &|| drop(import(fixture, "imported", 1)),
    ];
    for take_back in ways_back {
        fixture.other_objects.condemn(&digest).unwrap();
        let stalled = fixture.other_objects.condemned(None).unwrap().remove(0);
        take_back();
        assert!(fixture.objects.has_layer(&digest).unwrap());
        // Not even if another sweep has condemned it since.
        fixture.objects.condemn(&digest).unwrap();
        fixture.other_objects.purge(&stalled).unwrap();
        assert!(fixture.store.open_leased(&digest).is_ok());
        assert!(fixture.extract(&image).is_ok());
    }
}

fn a_purged_blob_cannot_be_restored(fixture: &Fixture) {
    let layer = &import(fixture, "a", 1).layers[0];
    fixture.objects.condemn(&layer.digest).unwrap();
    let blob = fixture.objects.condemned(None).unwrap().remove(0);
    assert_eq!(fixture.objects.purge(&blob).unwrap(), Some(layer.stored_bytes));
    fixture.objects.restore(&blob).unwrap();
    assert_eq!(fixture.objects.purge(&blob).unwrap(), None);
    assert_eq!(fixture.layer_counts(), (0, 0));
}

fn a_conditional_write_leaves_what_is_there(fixture: &Fixture) {
    fixture.objects.put_new("a/b", staged(fixture, b"first")).unwrap();
    fixture.objects.put_new("a/b", staged(fixture, b"second")).unwrap();
    assert_eq!(read(fixture, "a/b"), b"first");
}

fn another_node_sees_at_once_a_name_that_is_new_moved_or_removed(fixture: &Fixture) {
    let seen = || fixture.other.find("new/project", "a").map_err(|error| error.kind());
    assert_eq!(seen(), Err(ErrorKind::NotFound));
    for size in [1, 2] {
        let image = fixture.store.import("new/project", "a", &tar(size)[..], Config::default()).unwrap();
        assert_eq!(seen(), Ok(image));
    }
    fixture.store.remove("new/project", "a").unwrap();
    assert_eq!(seen(), Err(ErrorKind::NotFound));
}

fn a_layer_that_another_node_has_freed_is_not_published(fixture: &Fixture) {
    let image = import(fixture, "a", 1);
    fixture.extract(&image).unwrap();
    fixture.other.remove(PROJECT, "a").unwrap();
    let refused = fixture.store.name_layers(PROJECT, "b", image.layers, Config::default());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::NotFound);

    let again = import(fixture, "a", 1);
    fixture.other.extract(&again.layers[0].digest, &fixture.path("again.erofs")).unwrap();
}

fn a_lease_that_another_node_has_deleted_is_taken_again(fixture: &Fixture) {
    let layer = import(fixture, "a", 1).layers[0].digest;
    fixture.store.lease(7, &layer).unwrap();
    fixture.other_objects.delete(&format!("leases/{}", fixture.objects.list("leases").unwrap()[0])).unwrap();
    fixture.store.lease(7, &layer).unwrap();
    fixture.other.remove(PROJECT, "a").unwrap();
    assert_eq!(fixture.layer_counts(), (1, 0));
}

fn a_composition_is_recorded_until_one_of_its_layers_goes(fixture: &Fixture) {
    let parts = [import(fixture, "base", 1), import(fixture, "toolkit", 2)];
    assert_eq!(fixture.store.composed(&parts).unwrap(), None);
    let layers = fixture.store.compose(&parts).unwrap();
    fixture.store.collect_all_garbage().unwrap();
    assert_eq!(fixture.store.composed(&parts).unwrap(), Some(layers));

    fixture.store.remove(PROJECT, "toolkit").unwrap();
    fixture.store.collect_all_garbage().unwrap();
    assert_eq!(fixture.store.composed(&parts).unwrap(), None);
    assert_eq!(fixture.layer_counts(), (1, 0));
}
