//! What only a store in a folder has: a layout, dead writers' files, and a disk that fills.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use dsec_image::store::{Filter, Use};
use dsec_image::{Config, ErrorKind, Image, ImageId};

use crate::archives::noise;
use crate::kernel::{Mount, with_private_mounts};
use crate::store::{import, tar};
use crate::{Fixture, PROJECT};

fn blob(fixture: &Fixture, image: &Image) -> PathBuf {
    fixture.path(&format!("store/layers/{}", image.layers[0].digest))
}

fn paths_under(root: &Path, folder: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(root.join(folder)).unwrap().map(|entry| folder.join(entry.unwrap().file_name()));
    let with_contents = |path: PathBuf| {
        let inside = if root.join(&path).is_dir() { paths_under(root, &path) } else { Vec::new() };
        inside.into_iter().chain([path.display().to_string()])
    };
    entries.flat_map(with_contents).collect()
}

/// Stores outlive releases, and nodes of two releases may share one.
#[test]
fn the_layout_and_the_digest_of_a_known_archive_do_not_change() {
    let fixture = Fixture::new();
    let digest =
        fixture.store.import("a/b", "c/d:1", &tar(300_000)[..], Config::default()).unwrap().layers[0].digest;
    assert_eq!(digest, "2a1f1eea36fdb492a55f41889cf68426cc51aaac3776fad712cc8866ef322846".parse().unwrap());
    fixture.store.lease(7, &digest).unwrap();
    fixture.store.save_profile(&digest, &[1, 0]).unwrap();

    let mut paths = paths_under(&fixture.path("store"), Path::new(""));
    paths.sort();
    let expected = "condemned images images/a+b images/a+b/c+d:1.json layers layers/# leases leases/00000007.# \
                    profiles profiles/# removals store.json tmp";
    assert_eq!(paths.join(" ").replace(&digest.to_string(), "#"), expected);
    let read = |key: &str| fs::read_to_string(fixture.path(&format!("store/{key}"))).unwrap();
    assert_eq!(read("store.json"), "{\"version\":1}\n");
    assert_eq!(read(&format!("leases/00000007.{digest}")), "{\"version\":1,\"reports_uses\":true}\n");
    assert_eq!(read(&format!("profiles/{digest}")), "{\"version\":1,\"chunks\":[1,0]}\n");
}

#[test]
fn a_store_that_has_gone_is_not_made_again() {
    let fixture = Fixture::new();
    let digest = import(&fixture, "a", 1).layers[0].digest;
    fs::remove_dir_all(fixture.path("store")).unwrap();
    assert_eq!(fixture.store.image(PROJECT, "a").unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(fixture.store.lease(7, &digest).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(fixture.store.save_profile(&digest, &[0]).unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(fixture.count(""), 0);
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
fn a_full_disk_is_emptied_by_expiry_and_prunes_which_spare_what_a_node_has_mounted() {
    with_private_mounts(|| {
        let outer = Fixture::new();
        let disk = Mount::tmpfs(outer.path("disk"), "1m");
        let (fixture, ttl) = (Fixture::inside(&disk.0), Duration::from_mins(1));
        let fill = |name| fs::write(disk.0.join(name), noise(1 << 20)).unwrap_err();
        let names = || Vec::from_iter(fixture.store.images(PROJECT).unwrap().into_iter().map(|it| it.name));
        let pack = |name, size| {
            fixture.store.with_ttl(Some(ttl)).add_layer(PROJECT, name, &[], &tar(size)[..], Config::default())
        };
        let [_, mounted, _] =
            [("expires", 1), ("mounted", 2), ("used", 3)].map(|it| pack(it.0, it.1).unwrap());
        fixture.store.lease(7, &mounted.layers[0].digest).unwrap();
        let used = Use { image: ImageId::new(PROJECT, "used").unwrap(), ended_unix_ms: None };
        fixture.store.report_uses(7, vec![used]).unwrap();
        import(&fixture, "pruned", 4);

        fill("filler");
        fixture.store.expire(SystemTime::now() + 2 * ttl).unwrap();
        assert_eq!(names(), ["mounted", "pruned", "used"]);
        fill("more");
        let all = Filter { unused_for: Some(Duration::ZERO), ..Filter::default() };
        let chosen = fixture.store.prunable(PROJECT, &all, SystemTime::now()).unwrap();
        fixture.store.prune(PROJECT, &chosen, &all).unwrap();
        assert_eq!((names(), fixture.layer_counts()), (vec!["mounted".into(), "used".into()], (2, 0)));
    });
}

#[test]
fn a_node_that_has_no_room_for_its_report_keeps_what_it_has_mounted() {
    with_private_mounts(|| {
        let outer = Fixture::new();
        let disk = Mount::tmpfs(outer.path("disk"), "1m");
        let (fixture, ttl) = (Fixture::inside(&disk.0), Duration::from_mins(1));
        let store = fixture.store.with_ttl(Some(ttl));
        let image = store.add_layer(PROJECT, "mounted", &[], &tar(1)[..], Config::default()).unwrap();
        store.lease(7, &image.layers[0].digest).unwrap();
        let uses = |count| {
            let id = |number| ImageId::new(PROJECT, &format!("other{number}")).unwrap();
            (0..count).map(|number| Use { image: id(number), ended_unix_ms: None }).collect()
        };
        store.report_uses(7, uses(1)).unwrap();
        assert_eq!(store.report_uses(7, uses(30_000)).unwrap_err().kind(), ErrorKind::DiskFull);
        assert_eq!(fixture.other.expire(SystemTime::now() + 2 * ttl).unwrap().names, []);

        store.report_uses(7, uses(1)).unwrap();
        assert_eq!(fixture.other.expire(SystemTime::now() + 4 * ttl).unwrap().names.len(), 1);
    });
}

#[test]
fn a_blob_that_another_process_condemned_is_found_by_its_name() {
    let fixture = Fixture::new();
    let image = import(&fixture, "old", 1);
    let condemned = fixture.path(&format!("store/condemned/0.{}", image.layers[0].digest));
    fs::rename(blob(&fixture, &image), condemned).unwrap();
    fixture.store.tag(PROJECT, "old", "new", None).unwrap();
    assert_eq!(["store/layers", "store/condemned"].map(|name| fixture.count(name)), [1, 0]);
}
