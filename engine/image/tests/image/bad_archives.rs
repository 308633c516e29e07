//! Each bad archive is refused with its cause, and leaves nothing behind.

use std::io::{self, Read};

use dsec_image::{ArchiveError, Error, ErrorKind, Limit};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tar::{EntryType, Header};

use crate::archives::{Tar, gzip, header, noise, zstd};
use crate::{Fixture, seeded, trees};

#[track_caller]
fn refusal(tar: &[u8]) -> ArchiveError {
    let fixture = Fixture::new();
    let result = fixture.import("bad", tar);
    let Err(Error::BadArchive(error)) = result else { panic!("not refused: {result:?}") };
    fixture.assert_empty();
    error
}

#[track_caller]
fn assert_refused(tar: &[u8], cause: &str) {
    let message = refusal(tar).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

fn sample() -> Vec<u8> {
    Tar::default().directory("d").pax(&[("uid", "1")]).file("d/a", &noise(700)).file("b", b"").finish()
}

#[test]
fn what_is_not_a_tar() {
    for empty in [vec![], gzip(b""), Tar::default().finish()] {
        assert_refused(&empty, "empty");
    }
    for other in [b"hello\n".to_vec(), noise(5000), gzip(&noise(5000))] {
        assert_refused(&other, "not a tar");
    }
    assert_refused(b"\xfd7zXZ\0", "xz");
    assert_refused(b"BZh91AY", "bzip2");
}

#[test]
fn a_tar_cut_anywhere() {
    let tar = sample();
    for length in (512..tar.len()).step_by(256).chain([300, tar.len() - 1]) {
        assert_refused(&tar[..length], "truncated");
    }
    assert_refused(&gzip(&tar[..1024]), "truncated");
    for packed in [gzip(&tar), zstd(&tar)] {
        for length in [4, 20, packed.len() / 2, packed.len() - 1] {
            assert_refused(&packed[..length], "truncated");
        }
    }
}

#[test]
fn damage() {
    let mut packed = gzip(&sample());
    let checksum = packed.len() - 8;
    packed[checksum] ^= 1;
    assert_refused(&packed, "cannot be decompressed");

    let mut tar = sample();
    tar[512] ^= 1;
    assert_refused(&tar, "wrong checksum");
    tar[512..1024].fill(0);
    assert_refused(&tar, "all zeros");
    assert_refused(&sample().repeat(2), "after the end");
    assert_refused(&Tar::default().extension(EntryType::XHeader, b"99 a=b\n").file("f", b"").finish(), "PAX");
    assert_refused(&Tar::default().pax(&[("uid", "1")]).finish(), "no entry after");
}

#[test]
fn entries_that_cannot_be_unpacked() {
    let tar = || Tar::default().file("file", b"").directory("dir");
    let cases = [
        (tar().file("../x", b""), "climbs out"),
        (tar().file("/dir/../../x", b""), "climbs out"),
        (tar().link(EntryType::Link, "x", "../file"), "climbs out"),
        (tar().link(EntryType::Link, "x", "absent"), "hard link"),
        (tar().link(EntryType::Link, "x", "dir"), "hard link"),
        (tar().link(EntryType::Symlink, "x", ""), "target"),
        (tar().link(EntryType::Symlink, "x", "x").file("x/y", b""), "loop"),
        (tar().file("file/x", b""), "not a directory"),
        (tar().file(".", b""), "root"),
        (tar().pax(&[("path", "a\0b")]).file("x", b""), "NUL"),
        (tar().pax(&[("SCHILY.xattr.system.posix_acl_access", "junk")]).file("x", b""), "ACL"),
        (tar().pax(&[("SCHILY.acl.access", "user:bob:rwx")]).file("x", b""), "--xattrs"),
        (tar().pax(&[("SCHILY.acl.access", "user:7:rwx")]).file("x", b""), "incomplete"),
        (tar().entry(header(EntryType::new(b'M'), 0), b"x", b"", b""), "type"),
    ];
    for (tar, cause) in cases {
        assert_refused(&tar.finish(), cause);
    }
}

fn sparse(size_bytes: u64, map: &str) -> Tar {
    let size = size_bytes.to_string();
    let records = [("GNU.sparse.major", "1"), ("GNU.sparse.minor", "0"), ("GNU.sparse.realsize", &size)];
    Tar::default().pax(&records).file("f", format!("{map:\0<512}").as_bytes())
}

#[test]
fn sparse_maps_that_do_not_add_up() {
    for map in ["1\n0\n5\n", "1\n101\n0\n", "2\n50\n0\n10\n0\n", "1\nx\n", "1\n1\n18446744073709551615\n"] {
        assert_refused(&sparse(100, map).finish(), "invalid map");
    }
}

#[test]
fn what_is_over_a_limit() {
    let stating = |kind, size_bytes| {
        let mut header = header(kind, 0);
        header.set_size(size_bytes);
        Tar::default().raw(header, b"")
    };
    let file = |path: String| Tar::default().file(&path, b"");
    let xattrs = |count: usize, size| {
        let records = Vec::from_iter((0..count).map(|n| (format!("SCHILY.xattr.user.{n}"), vec![0; size])));
        Tar::default().pax(&records).file("f", b"")
    };
    let cases = [
        (file("n".repeat(256)), Limit::NameBytes),
        (file("d/".repeat(256) + "f"), Limit::Depth),
        (file(format!("{:0200}/", 0).repeat(21) + "f"), Limit::PathBytes),
        (Tar::default().link(EntryType::Symlink, "s", &"t".repeat(4096)), Limit::PathBytes),
        (stating(EntryType::XHeader, (1 << 20) + 1), Limit::ExtendedHeaderBytes),
        (stating(EntryType::GNULongName, 1 << 40), Limit::ExtendedHeaderBytes),
        (stating(EntryType::Regular, 128 << 30), Limit::TotalBytes),
        (sparse(u64::MAX, "0\n"), Limit::TotalBytes),
        (sparse(1, "1000001\n"), Limit::SparseExtents),
        (xattrs(1, 65_536), Limit::XattrBytes),
        (xattrs(3, 50_000), Limit::XattrBytes),
    ];
    for (tar, limit) in cases {
        assert_refused(&tar.finish(), &limit.to_string());
    }
    let at_the_limits = file("d/".repeat(255) + &"n".repeat(255)).finish();
    assert!(Fixture::new().import("deep", &at_the_limits[..]).is_ok());
}

#[test]
fn image_archives_are_not_taken_for_root_tars() {
    let files =
        |names: &[&str]| names.iter().fold(Tar::default(), |tar, name| tar.file(name, b"{}")).finish();
    let layer = format!("{}/layer.tar", "0a".repeat(32));
    assert_refused(&files(&[&layer, "manifest.json"]), "manifest.json is malformed");
    assert_refused(
        &files(&["blobs/sha256/0a", "index.json", "manifest.json", "oci-layout"]),
        "manifest.json is malformed",
    );
    assert_refused(&files(&["./blobs/sha256/0a", "./index.json", "./oci-layout"]), "it is not for linux/");
    assert!(Fixture::new().import("site", &files(&["manifest.json", "index.json"])[..]).is_ok());
}

#[test]
fn a_read_error_aborts_even_after_the_end_marker() {
    struct Vanished;
    impl Read for Vanished {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the client vanished"))
        }
    }
    for tar in [sample(), gzip(&sample()), zstd(&sample())] {
        let fixture = Fixture::new();
        let error = fixture.import("cut", tar.chain(Vanished)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains("the client vanished"));
        fixture.assert_empty();
    }
}

fn assert_imported_or_refused(tar: &[u8]) {
    let fixture = Fixture::new();
    match fixture.import("any", tar) {
        Ok(image) => assert!(fixture.extract(&image).is_ok()),
        Err(error) => assert_eq!(error.kind(), ErrorKind::BadArchive, "{error}"),
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn arbitrary_bytes_never_panic(
        magic in prop::sample::select(vec![vec![], gzip(b"")[..10].to_vec(), zstd(b"")[..4].to_vec()]),
        bytes in vec(any::<u8>(), 0..1500),
    ) {
        assert_imported_or_refused(&[magic, bytes].concat());
    }

    #[test]
    fn mutated_tars_never_panic(
        members in trees::members(6),
        mutations in vec((any::<Index>(), 0..160usize, prop_oneof![any::<u8>(), b'0'..=b'9']), 1..6),
    ) {
        let (mut tar, _) = trees::archive_and_tree(&members);
        for (block, at, byte) in mutations {
            let start = block.index(tar.len() / 512) * 512;
            let block = &mut tar[start..start + 512];
            block[at] = byte;
            // A fresh checksum lets the mutation reach the parsers behind it.
            if block[257..].starts_with(b"ustar") {
                let mut header = Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
        }
        assert_imported_or_refused(&tar);
    }
}
