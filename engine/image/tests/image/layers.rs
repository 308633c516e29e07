//! A mounted layer shows what its tar said.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use proptest::prelude::*;
use tar::{EntryType, Header};

use crate::archives::{Tar, acl, capability, gnu_tar, gzip, header, noise, zstd};
use crate::kernel::{Mount, assert_same, import_and_mount, snapshot, with_private_mounts};
use crate::{Fixture, seeded, trees};

#[test]
fn any_tree_mounts_equal_to_its_tar() {
    with_private_mounts(|| {
        proptest!(seeded(48), |(members in trees::members(60))| {
            let (tar, expected) = trees::archive_and_tree(&members);
            assert_same(&import_and_mount(&tar), &expected);
        });
    });
}

#[test]
fn every_name_in_a_large_directory_is_listed_and_found() {
    with_private_mounts(|| {
        let name = |n: usize| format!("{}{n}{}", ["!", "-", "a", "é"][n % 4], "x".repeat(n % 97));
        let tar = (0..3000).fold(Tar::default(), |tar, n| tar.file(&name(n), b"")).finish();
        let tree = import_and_mount(&tar);
        assert_eq!(tree.len(), 3001);
        assert!((0..3000).all(|n| tree.contains_key(Path::new(&name(n)))));
    });
}

#[test]
fn directories_and_symlinks_of_every_size_around_a_block_are_whole() {
    with_private_mounts(|| {
        let mut tar = Tar::default();
        for extra in 1..=255 {
            // With the dots, these take 3,957 bytes, so the last name sweeps over both thresholds.
            for n in 0..15 {
                tar = tar.file(&format!("d{extra}/{n:0250}"), b"");
            }
            tar = tar.file(&format!("d{extra}/{}", "z".repeat(extra)), b"");
            tar = tar.link(EntryType::Symlink, &format!("s{extra}"), &"t".repeat(3840 + extra));
        }
        let tree = import_and_mount(&tar.finish());
        for extra in 1..=255 {
            assert!(tree.contains_key(Path::new(&format!("d{extra}/{}", "z".repeat(extra)))));
            assert_eq!(tree[Path::new(&format!("s{extra}"))].content.0, vec![b't'; 3840 + extra]);
        }
    });
}

#[test]
fn capabilities_and_acls_are_kept_and_overlay_xattrs_are_not() {
    with_private_mounts(|| {
        let largest = noise(65_535);
        let tar = Tar::default()
            .pax(&[
                ("SCHILY.xattr.security.capability", capability()),
                ("SCHILY.xattr.system.posix_acl_access", acl(3_000_000_000)),
                ("SCHILY.xattr.user.a%3Db", b"\n\0\xff\n12 path=x\n".to_vec()),
                ("SCHILY.xattr.user.largest", largest.clone()),
            ])
            .file("f", b"")
            .pax(&[
                ("SCHILY.acl.default", "user::rw-,group::---,other::---,user:app:r--:1234,mask::r--"),
                ("SCHILY.acl.access", "user::rwx\ngroup::r-x\nother::r-x\n"),
                ("SCHILY.xattr.trusted.overlay.opaque", "y"),
                ("SCHILY.xattr.com.apple.provenance", "x"),
            ])
            .directory("d");
        let tree = import_and_mount(&tar.finish());
        let xattrs = |path: &str| Vec::from_iter(tree[Path::new(path)].xattrs.clone());
        let expected = [
            ("security.capability".into(), capability()),
            ("system.posix_acl_access".into(), acl(65_534)),
            ("user.a=b".into(), b"\n\0\xff\n12 path=x\n".to_vec()),
            ("user.largest".into(), largest),
        ];
        assert_eq!(xattrs("f"), expected);
        assert_eq!(xattrs("d"), [("system.posix_acl_default".into(), acl(1234))]);
    });
}

#[test]
fn entries_follow_symlinks_but_stay_inside_the_root() {
    with_private_mounts(|| {
        let tar = Tar::default()
            .link(EntryType::Symlink, "lib", "usr/lib")
            .link(EntryType::Symlink, "usr/up", "../../../..")
            .link(EntryType::Symlink, "usr/abs", "/lib")
            .file("lib/a", b"")
            .file("usr/up/b", b"")
            .link(EntryType::Link, "usr/abs/c", "lib/a")
            .file("x/../d", b"");
        let tree = import_and_mount(&tar.finish());
        let expected = ["", "b", "d", "lib", "usr", "usr/abs", "usr/lib", "usr/lib/a", "usr/lib/c", "usr/up"];
        assert_eq!(Vec::from_iter(tree.keys()), expected.map(Path::new));
    });
}

#[test]
fn ustar_prefixes_and_v7_directories_are_understood() {
    with_private_mounts(|| {
        let path = format!("{}/{}", "p".repeat(120), "n".repeat(100));
        let mut ustar = Header::new_ustar();
        ustar.set_path(&path).unwrap();
        let tar = Tar::default().raw(ustar, b"").entry(header(EntryType::Regular, 0o700), b"old/", b"", b"");
        let tree = import_and_mount(&tar.finish());
        assert!(tree.contains_key(Path::new(&path)));
        assert_eq!(tree[Path::new("old")].mode, 0o040_700);
    });
}

#[test]
fn sparse_files_from_gnu_tar_are_read_or_refused() {
    with_private_mounts(|| {
        let fixture = Fixture::new();
        let folder = Mount::tmpfs(fixture.path("folder"), "8m");
        let file = File::create(folder.0.join("sparse")).unwrap();
        // Enough extents for either form of the map to need several blocks.
        (1..70).for_each(|n| file.write_all_at(&noise(100), n * 20_000).unwrap());
        file.set_len(2_000_001).unwrap();
        fs::write(folder.0.join("z"), "after").unwrap();
        let source = snapshot(&folder.0);

        for format in ["--format=gnu", "--format=pax"] {
            let tar = gnu_tar(&folder.0, &["--sparse", format]);
            assert!(tar.len() < 1_000_000);
            let tree = import_and_mount(&tar);
            assert!(tree.keys().eq(source.keys()));
            assert!(source.iter().all(|(path, stat)| tree[path].content == stat.content));
        }
        for version in ["--sparse-version=0.0", "--sparse-version=0.1"] {
            let tar = gnu_tar(&folder.0, &["--sparse", "--format=pax", version]);
            assert!(fixture.import("old", &tar[..]).unwrap_err().to_string().contains("sparse"));
        }
    });
}

#[test]
fn the_first_block_and_the_metadata_range_are_enough_for_all_but_file_data() {
    with_private_mounts(|| {
        let tar = (0..300).fold(Tar::default(), |tar, n| {
            let tar = tar.pax(&[("SCHILY.xattr.user.n", noise(n))]).file(&format!("d/file{n}"), &noise(n));
            tar.link(EntryType::Symlink, &format!("s{n}"), &"t".repeat(1 + n * 4094 / 299))
        });
        let fixture = Fixture::new();
        let image = fixture.import("test", &tar.finish()[..]).unwrap();
        let layer = fixture.extract(&image).unwrap();
        let mut expected = snapshot(&Mount::erofs(&layer).0);
        expected.values_mut().filter(|stat| stat.mode >> 12 == 0o10).for_each(|stat| stat.content.0.fill(0));

        let mut bytes = fs::read(&layer).unwrap();
        bytes[4096..usize::try_from(image.layers[0].metadata.start).unwrap()].fill(0);
        fs::write(fixture.path("hollow"), bytes).unwrap();
        assert_same(&snapshot(&Mount::erofs(&fixture.path("hollow")).0), &expected);
    });
}

#[test]
fn implied_directories_are_recorded_and_change_the_digest() {
    let fixture = Fixture::new();
    let implied = |tar: Tar| {
        let image = fixture.import("test", &tar.finish()[..]).unwrap();
        let layer = fs::read(fixture.extract(&image).unwrap()).unwrap();
        // A short list has the last block to itself.
        let list = str::from_utf8(&layer[layer.len() - 4096..]).unwrap();
        (image.layers[0].digest, list.trim_end_matches('\0').to_owned())
    };
    let tar = || Tar::default().file("tmp/x/y", b"").file("late/x", b"").directory("late");
    let (digest, list) = implied(tar());
    assert_eq!(list, "/\0/tmp\0/tmp/x");
    let (other_digest, list) = implied(tar().directory("./").directory("tmp"));
    assert_eq!(list, "/tmp/x");
    assert_ne!(digest, other_digest);
}

#[test]
fn a_layer_depends_on_the_content_and_not_on_its_compression() {
    // The name is bzip2's magic number.
    let tar = Tar::default().file("BZh9", &noise(600_000)).finish();
    let (front, back) = tar.split_at(300);
    let skippable_frame = b"\x50\x2a\x4d\x18\x01\0\0\0x".to_vec();
    let forms = [
        gzip(&tar),
        zstd(&tar),
        [gzip(front), gzip(back)].concat(),
        [skippable_frame, zstd(front), zstd(back)].concat(),
        [&tar[..], &[0; 9000]].concat(),
    ];
    let layers = |tar: &[u8]| Fixture::new().import("test", tar).unwrap().layers;
    let expected = layers(&tar);
    forms.iter().for_each(|form| assert_eq!(layers(form), expected));
}

#[test]
fn one_changed_byte_of_data_changes_the_uuid() {
    let uuid = |last_byte: u8| {
        let fixture = Fixture::new();
        let tar = Tar::default().file("f", &[vec![0; 600_000], vec![last_byte]].concat()).finish();
        let layer = fixture.extract(&fixture.import("test", &tar[..]).unwrap()).unwrap();
        fs::read(layer).unwrap()[1072..1088].to_vec()
    };
    assert_ne!(uuid(0), uuid(1));
    assert_ne!(uuid(0), [0; 16]);
}
