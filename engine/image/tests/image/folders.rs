//! A packed folder imports as itself.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use dsec_image::{ErrorKind, pack_folder};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::Fixture;
use crate::archives::{acl, capability, gnu_tar, noise};
use crate::kernel::{Mount, assert_same, import_and_mount, snapshot, with_private_mounts};

fn pack(folder: &Path) -> Vec<u8> {
    let mut tar = Vec::new();
    pack_folder(folder, &mut tar).unwrap();
    tar
}

fn names(tar: &[u8]) -> Vec<String> {
    let mut archive = tar::Archive::new(tar);
    archive.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string()).collect()
}

#[test]
fn every_kind_of_file_survives_our_tar_and_gnu_tar() {
    with_private_mounts(|| {
        let fixture = Fixture::new();
        let folder = Mount::tmpfs(fixture.path("folder"), "8m");
        let at = |name: &str| folder.0.join(name);
        fs::create_dir_all(at("home/u/empty")).unwrap();
        chown(at("home/u"), Some(1000), Some(77)).unwrap();
        fs::set_permissions(at("home/u"), Permissions::from_mode(0o2700)).unwrap();
        fs::write(at("ping"), noise(300_000)).unwrap();
        fs::set_permissions(at("ping"), Permissions::from_mode(0o4755)).unwrap();
        fs::hard_link(at("ping"), at("home/ping")).unwrap();
        xattr::set(at("ping"), "security.capability", &capability()).unwrap();
        xattr::set(at("ping"), "user.a=%3D", b"\n\0\n").unwrap();
        xattr::set(at("home"), "system.posix_acl_default", &acl(1234)).unwrap();
        let odd = File::create(folder.0.join(OsStr::from_bytes(&[0xff; 255]))).unwrap();
        odd.set_modified(UNIX_EPOCH - Duration::from_millis(250)).unwrap();
        // Their records take every length near 100 and 1000, where the length gains a digit.
        for length in (80..100).chain(975..995) {
            symlink("t".repeat(length), at(&format!("s{length}"))).unwrap();
        }
        mknodat(CWD, at("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();
        mknodat(CWD, at("char"), FileType::CharacterDevice, Mode::RUSR, makedev(4000, 70_000)).unwrap();
        mknodat(CWD, at("block"), FileType::BlockDevice, Mode::RUSR, makedev(4000, 1)).unwrap();

        let expected = snapshot(&folder.0);
        assert_same(&import_and_mount(&pack(&folder.0)), &expected);
        assert_same(&import_and_mount(&gnu_tar(&folder.0, &["--xattrs", "--acls"])), &expected);
    });
}

#[test]
fn the_order_is_sorted_and_sockets_and_other_mounts_are_left_out() {
    with_private_mounts(|| {
        let fixture = Fixture::new();
        let at = |name: &str| fixture.path("folder").join(name);
        let _tmpfs = Mount::tmpfs(at("proc"), "1m");
        let _bind = Mount::new(&fixture.path("store"), at("bound"), &["--bind"]);
        let _socket = UnixListener::bind(at("socket")).unwrap();
        fs::create_dir(at("m")).unwrap();
        ["z", "proc/hidden", "m/x", "a"].iter().for_each(|name| fs::write(at(name), "").unwrap());
        symlink("folder", fixture.path("link")).unwrap();
        assert_eq!(
            names(&pack(&fixture.path("link"))),
            [".", "./a", "./bound", "./m", "./m/x", "./proc", "./z"]
        );
    });
}

#[test]
fn what_is_not_a_folder_is_an_error_and_gives_no_archive() {
    let fixture = Fixture::new();
    for path in ["absent", "store/store.json"] {
        let mut tar = Vec::new();
        let error = pack_folder(&fixture.path(path), &mut tar).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io);
        assert!(error.to_string().contains(path));
        assert!(tar.is_empty());
    }
}
