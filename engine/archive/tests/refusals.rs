//! Streams that `pack` would never write. Every path in them stays inside the test's own folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use dsec_archive::{MAX_BYTES, Placement, unpack};
use tar::EntryType::{self, Directory, Fifo, GNULongName, Link, Regular, Symlink, XHeader};
use tar::Header;
use tempfile::{TempDir, tempdir};

const BLOCK_BYTES: usize = 512;

/// Written field by field, since `tar`'s own setters refuse such paths.
fn header(kind: EntryType, path: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn with_contents(kind: EntryType, path: &str, contents: &[u8]) -> Vec<u8> {
    let mut bytes = [&header(kind, path, "", contents.len() as u64), contents].concat();
    bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);
    bytes
}

fn folder(path: &str) -> Vec<u8> {
    header(Directory, path, "", 0)
}

fn file(path: &str) -> Vec<u8> {
    with_contents(Regular, path, b"text")
}

fn stream(entries: &[Vec<u8>]) -> Vec<u8> {
    [entries.concat(), vec![0; 2 * BLOCK_BYTES]].concat()
}

/// A destination, `copy`, beside a folder, `beside`, that nothing may reach.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(tempdir().unwrap());
        fs::create_dir(fixture.path("beside")).unwrap();
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn unpack(&self, bytes: &[u8]) -> Result<(), String> {
        let outcome = unpack(bytes, &self.path("copy"), Placement::At);
        assert_eq!(fs::read_dir(self.path("beside")).unwrap().count(), 0, "it wrote outside its destination");
        outcome.map_err(|error| error.to_string())
    }

    #[track_caller]
    fn refuses(&self, entries: &[Vec<u8>], reason: &str) {
        let error = self.unpack(&stream(entries)).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn an_entry_outside_the_folder() {
    let fixture = Fixture::new();
    let absolute = fixture.path("beside/file");
    for path in ["top/../beside/file", "../beside/file", "top/..", "other", absolute.to_str().unwrap()] {
        fixture.refuses(&[folder("top"), file(path)], "outside the folder");
    }
}

#[test]
fn a_first_entry_that_is_not_one_name() {
    for path in ["..", ".", "a/b", "../beside/file"] {
        Fixture::new().refuses(&[file(path)], "its first entry");
    }
}

#[test]
fn an_entry_below_a_link() {
    let link = header(Symlink, "top/link", "../beside", 0);
    Fixture::new().refuses(&[folder("top"), link, file("top/link/file")], "outside the folder");
}

#[test]
fn a_link_in_place_of_a_folder_of_the_stream() {
    let link = header(Symlink, "top/inner", "../beside", 0);
    Fixture::new()
        .refuses(&[folder("top"), folder("top/inner"), link, file("top/inner/file")], "comes twice");
}

#[test]
fn links_in_the_destination_are_replaced_and_not_followed() {
    let fixture = Fixture::new();
    fs::create_dir(fixture.path("copy")).unwrap();
    symlink("../beside", fixture.path("copy/inner")).unwrap();
    symlink("../beside/file", fixture.path("copy/file")).unwrap();
    let entries = [folder("top"), file("top/file"), folder("top/inner"), file("top/inner/file")];
    assert_eq!(fixture.unpack(&stream(&entries)), Ok(()));
    assert_eq!(fs::read(fixture.path("copy/inner/file")).unwrap(), b"text");
}

#[test]
fn entries_of_other_types() {
    Fixture::new().refuses(&[header(Symlink, "top", "beside", 0)], "is of type");
    for kind in [Link, Fifo] {
        Fixture::new().refuses(&[folder("top"), header(kind, "top/entry", "top", 0)], "is of type");
    }
}

#[test]
fn an_oversized_header() {
    for kind in [GNULongName, XHeader] {
        let long = with_contents(kind, "long", &vec![b'a'; 300_000]);
        Fixture::new().refuses(&[long.clone(), folder("top")], "a header is over");
        Fixture::new().refuses(&[folder("top"), long, file("top/file")], "a header is over");
    }
}

#[test]
fn a_file_over_the_limit_before_any_of_it_is_written() {
    let fixture = Fixture::new();
    fixture.refuses(&[header(Regular, "top", "", MAX_BYTES + 1)], "more than");
    assert!(!fixture.path("copy").exists());
}

#[test]
fn a_stream_that_ends_inside_an_entry() {
    let bytes = [folder("top"), with_contents(Regular, "top/file", &[1; 2000])].concat();
    for length in [0, 100, BLOCK_BYTES + 100, 2 * BLOCK_BYTES, 2 * BLOCK_BYTES + 1999] {
        assert!(Fixture::new().unpack(&bytes[..length]).is_err(), "{length} bytes passed for the whole");
    }
}

#[test]
fn a_stream_that_ends_between_entries() {
    assert!(Fixture::new().unpack(&[folder("top"), file("top/first")].concat()).is_err());
}

#[test]
fn bytes_that_are_no_archive() {
    assert!(Fixture::new().unpack(&[b'x'; 4 * BLOCK_BYTES]).is_err());
}
