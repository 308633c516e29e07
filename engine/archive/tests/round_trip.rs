use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use dsec_archive::{Placement, pack, unpack};
use tempfile::tempdir;
use walkdir::WalkDir;

fn copy(source: &Path, destination: &Path, placement: Placement) -> io::Result<()> {
    let mut stream = Vec::new();
    pack(source, &mut stream)?;
    unpack(&stream[..], destination, placement)
}

fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
    File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(86_400)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Each entry's path, mode, time and contents or target.
fn listing(root: &Path) -> Vec<(PathBuf, u32, Option<i64>, Vec<u8>)> {
    let describe = |path: &Path| {
        let metadata = path.symlink_metadata().unwrap();
        let contents = match fs::read_link(path) {
            Ok(target) => target.into_os_string().into_encoded_bytes(),
            Err(_) if metadata.is_dir() => Vec::new(),
            Err(_) => fs::read(path).unwrap(),
        };
        let time = (!metadata.is_symlink()).then(|| metadata.mtime());
        (path.strip_prefix(root).unwrap().to_owned(), metadata.mode(), time, contents)
    };
    WalkDir::new(root).sort_by_file_name().into_iter().map(|entry| describe(entry.unwrap().path())).collect()
}

#[test]
fn a_folder_comes_back_as_it_was() {
    let temp = tempdir().unwrap();
    let (source, destination) = (temp.path().join("source"), temp.path().join("new/parents/copy"));
    let long = ["long".repeat(50).as_str(); 4].join("/");
    write(&source.join("run"), "#!/bin/sh", 0o755);
    write(&source.join("deep/secret"), (0..=255).cycle().take(300_001).collect::<Vec<u8>>(), 0o600);
    write(&source.join("naïve name\n"), "", 0o444);
    write(&source.join(&long), "far down", 0o644);
    fs::create_dir(source.join("empty")).unwrap();
    fs::set_permissions(source.join("empty"), Permissions::from_mode(0o1770)).unwrap();
    for (name, target) in [("near", "run"), ("folder", "deep"), ("dangling", "/no/where"), ("far", &long)] {
        symlink(target, source.join(name)).unwrap();
    }

    copy(&source, &destination, Placement::At).unwrap();
    assert!(listing(&destination) == listing(&source));
}

#[test]
fn a_link_keeps_its_exact_target() {
    let temp = tempdir().unwrap();
    let (source, destination) = (temp.path().join("source"), temp.path().join("copy"));
    fs::create_dir(&source).unwrap();
    for (index, target) in ["./a", "a/", "a//b", "a/./b", "../a", "."].iter().enumerate() {
        symlink(target, source.join(index.to_string())).unwrap();
    }
    copy(&source, &destination, Placement::At).unwrap();
    assert_eq!(listing(&destination), listing(&source));
}

#[test]
fn a_file_goes_at_its_destination_or_into_a_folder() {
    let temp = tempdir().unwrap();
    let (file, folder) = (temp.path().join("file"), temp.path().join("folder"));
    write(&file, "new", 0o640);
    write(&folder.join("old"), "old", 0o600);

    copy(&file, &folder.join("old"), Placement::At).unwrap();
    copy(&file, &folder, Placement::IntoFolder).unwrap();
    copy(&file, &folder.join("fresh"), Placement::IntoFolder).unwrap();
    for name in ["old", "file", "fresh"] {
        assert_eq!(listing(&folder.join(name)), listing(&file), "{name}");
    }
    assert!(copy(&file, &folder, Placement::At).is_err(), "a file replaced a folder");
}

#[test]
fn a_folder_is_merged_into_one_that_keeps_its_mode() {
    let temp = tempdir().unwrap();
    let (source, destination) = (temp.path().join("source"), temp.path().join("destination"));
    write(&source.join("both"), "new", 0o644);
    write(&destination.join("both"), "old", 0o644);
    write(&destination.join("only"), "kept", 0o644);
    fs::set_permissions(&destination, Permissions::from_mode(0o1777)).unwrap();

    copy(&source, &destination, Placement::At).unwrap();
    assert_eq!(fs::read(destination.join("both")).unwrap(), b"new");
    assert_eq!(fs::read(destination.join("only")).unwrap(), b"kept");
    assert_eq!(destination.metadata().unwrap().mode() & 0o7777, 0o1777);
}

#[test]
fn links_that_the_user_names_are_followed() {
    let temp = tempdir().unwrap();
    let path = |name| temp.path().join(name);
    write(&path("source/file"), "text", 0o644);
    fs::create_dir(path("destination")).unwrap();
    symlink("source", path("from")).unwrap();
    symlink("destination", path("to")).unwrap();

    copy(&path("from"), &path("to"), Placement::At).unwrap();
    assert_eq!(fs::read(path("destination/file")).unwrap(), b"text");
}

#[test]
fn set_id_bits_and_sockets_are_left_behind() {
    let temp = tempdir().unwrap();
    let (source, destination) = (temp.path().join("source"), temp.path().join("copy"));
    write(&source.join("tool"), "", 0o6755);
    let _socket = UnixListener::bind(source.join("socket")).unwrap();

    copy(&source, &destination, Placement::At).unwrap();
    assert_eq!(destination.join("tool").metadata().unwrap().mode() & 0o7777, 0o755);
    assert!(!destination.join("socket").exists());
    assert_eq!(pack(&source.join("socket"), io::sink()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_missing_source_is_not_found() {
    assert_eq!(
        pack(&tempdir().unwrap().path().join("absent"), io::sink()).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn installing_keeps_set_id_bits_and_merges_through_links() {
    let scratch = tempdir().unwrap();
    let (source, destination) = (scratch.path().join("source"), scratch.path().join("destination"));
    write(&source.join("bin/tool"), "new", 0o4755);
    write(&destination.join("usr/bin/tool"), "old", 0o644);
    symlink("usr/bin", destination.join("bin")).unwrap();

    let mut stream = Vec::new();
    pack(&source, &mut stream).unwrap();
    dsec_archive::install(&stream[..], &destination, Placement::At).unwrap();
    assert!(destination.join("bin").is_symlink());
    assert_eq!(listing(&destination.join("usr/bin"))[1..], listing(&source.join("bin"))[1..]);
}
