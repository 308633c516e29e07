//! Names, removal, damage, crashes and full disks.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, SystemTime};

use dsec_image::{Config, Error, ErrorKind, Image, Store};

use crate::archives::{Tar, noise};
use crate::kernel::{Mount, with_private_mounts};
use crate::{Fixture, PROJECT};

fn tar(size: usize) -> Vec<u8> {
    Tar::default().file("f", &noise(size)).finish()
}

fn import(fixture: &Fixture, name: &str, size: usize) -> Image {
    fixture.import(name, &tar(size)[..]).unwrap()
}

fn blob(fixture: &Fixture, image: &Image) -> PathBuf {
    fixture.path(&format!("store/layers/{}", image.layers[0].digest))
}

#[test]
fn another_handle_finds_the_image_and_other_projects_share_it_unless_it_was_packed() {
    let fixture = Fixture::new();
    let config = Config {
        env: vec!["A=x=y z".into()],
        workdir: Some("/w".into()),
        user: Some("app".into()),
        ..Config::default()
    };
    let image = fixture.store.import(PROJECT, "debian:latest", &tar(1)[..], config.clone()).unwrap();
    assert_eq!((&*image.name, &image.config), ("debian", &config));
    assert_eq!(image.layers[0].stored_bytes, fs::metadata(blob(&fixture, &image)).unwrap().len());
    assert_eq!(image.layers[0].size_bytes, fs::metadata(fixture.extract(&image).unwrap()).unwrap().len());

    let other = Store::open(&fixture.path("store")).unwrap();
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

/// Stores outlive releases. If this fails, old layers must still be readable, or the version must rise.
#[test]
fn the_digest_of_a_known_archive_does_not_change() {
    let digest = import(&Fixture::new(), "a", 300_000).layers[0].digest;
    assert_eq!(digest, "2a1f1eea36fdb492a55f41889cf68426cc51aaac3776fad712cc8866ef322846".parse().unwrap());
}

#[test]
fn names() {
    let fixture = Fixture::new();
    let (longest, too_long) = ("n".repeat(240), "n".repeat(241));
    let good = ["a/b", "a@sha256:0a", "a_b", "example.com/a/b:tag", "host:5000/a:1", &longest, "python:3.12"];
    good.iter().for_each(|name| _ = import(&fixture, name, 1));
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

#[test]
fn a_layer_is_freed_with_its_last_name() {
    let fixture = Fixture::new();
    let shared = import(&fixture, "a", 1);
    fixture.store.import("other", "b", &tar(1)[..], Config::default()).unwrap();
    assert_eq!(fixture.count("store/layers"), 1);

    fixture.store.remove(PROJECT, "a").unwrap();
    assert!(fixture.extract(&shared).is_ok());
    fixture.store.import("other", "b", &tar(2)[..], Config::default()).unwrap();
    assert_eq!(fixture.extract(&shared).unwrap_err().kind(), ErrorKind::NotFound);
    fixture.store.remove("other", "b").unwrap();
    fixture.assert_empty();
}

#[test]
fn removal_never_breaks_a_concurrent_import_of_the_same_layer() {
    let fixture = &Fixture::new();
    thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            scope.spawn(move || {
                for _ in 0..30 {
                    let image = import(fixture, name, 1);
                    fixture.extract(&image).unwrap();
                    fixture.store.remove(PROJECT, name).unwrap();
                }
            });
        }
    });
    // Of two sweeps that overlap, one may restore a blob that the other would free. The next one frees it.
    import(fixture, "a", 1);
    fixture.store.remove(PROJECT, "a").unwrap();
    fixture.assert_empty();
}

#[test]
fn damage_anywhere_in_a_blob_is_found_and_a_new_import_repairs_it() {
    let fixture = Fixture::new();
    let image = import(&fixture, "a", 600_000);
    let intact = fs::read(blob(&fixture, &image)).unwrap();
    let in_chunks = (0..intact.len()).step_by(100_000);
    let in_index_and_footer = intact.len() - (3 * 44 + 52)..intact.len();
    let flipped = in_chunks.chain(in_index_and_footer).map(|at| {
        let mut bytes = intact.clone();
        bytes[at] ^= 0x81;
        bytes
    });
    for damaged in flipped.chain([vec![], intact[1..].to_vec(), intact[..400_000].to_vec()]) {
        fs::write(blob(&fixture, &image), damaged).unwrap();
        assert_eq!(fixture.extract(&image).unwrap_err().kind(), ErrorKind::Corrupt);
        assert_eq!(fixture.count(""), 1, "only the store is there");
    }
    import(&fixture, "a", 600_000);
    assert!(fixture.extract(&image).is_ok());
}

#[test]
fn unknown_versions_are_refused() {
    let fixture = Fixture::new();
    let image = import(&fixture, "a", 1);
    let is_refused = |error| matches!(error, Error::UnknownVersion { found: 2, supported: 1, .. });

    let mut bytes = fs::read(blob(&fixture, &image)).unwrap();
    let version = bytes.len() - 12;
    bytes[version] = 2;
    fs::write(blob(&fixture, &image), bytes).unwrap();
    assert!(is_refused(fixture.extract(&image).unwrap_err()));

    for record in ["store/images/default/a.json", "store/store.json"] {
        fs::write(fixture.path(record), r#"{"version": 2, "layers": "elsewhere"}"#).unwrap();
    }
    assert!(is_refused(fixture.store.image(PROJECT, "a").unwrap_err()));
    assert!(is_refused(Store::open(&fixture.path("store")).unwrap_err()));
}

#[test]
fn an_unreadable_record_keeps_every_layer_until_it_is_removed() {
    let fixture = Fixture::new();
    import(&fixture, "a", 1);
    import(&fixture, "b", 2);
    fs::write(fixture.path("store/images/default/a.json"), "{").unwrap();
    assert_eq!(fixture.store.image(PROJECT, "a").unwrap_err().kind(), ErrorKind::Corrupt);
    fixture.store.remove(PROJECT, "b").unwrap();
    assert_eq!(fixture.count("store/layers"), 2);
    fixture.store.remove(PROJECT, "a").unwrap();
    fixture.assert_empty();
}

#[test]
fn an_import_clears_up_after_dead_imports_and_spares_live_ones() {
    let fixture = &Fixture::new();
    let stranded = import(fixture, "killed", 5);
    fs::remove_file(fixture.path("store/images/default/killed.json")).unwrap();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let this_node = format!("{}.{}", boot_id.trim(), fs::metadata(fixture.path("store")).unwrap().dev());
    let leave = |node: &str, label: &str, age_hours| {
        let path = fixture.path(&format!("store/tmp/.dsec-tmp.{node}.x.{label}"));
        File::create(&path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_hours(age_hours))
            .unwrap();
        path
    };

    thread::scope(|scope| {
        let (reader, mut writer) = io::pipe().unwrap();
        let live = scope.spawn(move || fixture.import("live", reader));
        let tar = tar(2_000_000);
        // This is more than a pipe holds, so the import has begun when it returns.
        writer.write_all(&tar[..1_500_000]).unwrap();
        let left = [
            leave(&this_node, "blob", 0),
            leave(&this_node, &stranded.layers[0].digest.to_string(), 0),
            leave("silent-node", "blob", 25),
            leave("busy-node", "blob", 1),
        ];
        import(fixture, "next", 1);
        assert_eq!(left.map(|path| path.exists()), [false, false, false, true]);
        assert!(!blob(fixture, &stranded).exists());

        writer.write_all(&tar[1_500_000..]).unwrap();
        drop(writer);
        assert!(fixture.extract(&live.join().unwrap().unwrap()).is_ok());
    });
}

#[test]
fn a_full_disk_is_named_and_leaves_nothing_behind() {
    with_private_mounts(|| {
        let outer = Fixture::new();
        let disk = Mount::tmpfs(outer.path("disk"), "1m");
        let fixture = Fixture::inside(&disk.0);
        assert_eq!(fixture.import("big", &tar(2_000_000)[..]).unwrap_err().kind(), ErrorKind::DiskFull);
        fixture.assert_empty();

        // A child that another test has just forked may hold the deleted file open for a moment.
        let is_empty =
            || rustix::fs::statvfs(&disk.0).is_ok_and(|disk| disk.f_bfree > disk.f_blocks * 9 / 10);
        for _ in (0..500).take_while(|_| !is_empty()) {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let image = import(&fixture, "fits", 700_000);
        assert_eq!(fixture.extract(&image).unwrap_err().kind(), ErrorKind::DiskFull);
        assert_eq!(fixture.count(""), 1, "only the store is there");

        // Removal is how one makes room, so it must need none.
        fs::write(disk.0.join("filler"), noise(1 << 20)).unwrap_err();
        fixture.store.remove(PROJECT, "fits").unwrap();
        fixture.assert_empty();
    });
}

#[test]
fn a_new_name_takes_its_layer_back_from_a_sweep() {
    let fixture = Fixture::new();
    let digest = import(&fixture, "old", 1).layers[0].digest;
    fs::rename(
        fixture.path(&format!("store/layers/{digest}")),
        fixture.path(&format!("store/condemned/0.{digest}")),
    )
    .unwrap();
    fixture.store.tag(PROJECT, "old", "new", None).unwrap();
    assert_eq!(["store/layers", "store/condemned"].map(|name| fixture.count(name)), [1, 0]);
}
