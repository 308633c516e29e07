//! Asks the kernel, and fsck.erofs, what a layer holds.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::Fixture;

/// Runs `test` in a mount namespace of its own, so that no mount outlives it. Skips it without root.
pub fn with_private_mounts(test: impl FnOnce() + Send) {
    let isolated = || {
        // SAFETY: only unsharing the descriptor table can invalidate what other threads own; it stays shared.
        match unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) } {
            Ok(()) => {
                let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
                rustix::mount::mount_change("/", private).unwrap();
                test();
            }
            Err(error) => skip(&format!("mounting needs root: {error}")),
        }
    };
    std::thread::scope(|scope| scope.spawn(isolated).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

pub fn skip(why: &str) {
    use std::io::Write;
    assert!(std::env::var_os("CI").is_none(), "CI may not skip a test: {why}");
    // The test harness would swallow an `eprintln!`.
    std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes()).unwrap();
}

pub struct Mount(pub PathBuf);

impl Mount {
    pub fn new(source: &Path, at: PathBuf, options: &[&str]) -> Self {
        fs::create_dir_all(&at).unwrap();
        let output = Command::new("mount").args(options).arg(source).arg(&at).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self(at)
    }

    pub fn tmpfs(at: PathBuf, size: &str) -> Self {
        Self::new(Path::new("tmpfs"), at, &["-t", "tmpfs", "-o", &format!("size={size}")])
    }

    /// A loop device works on every kernel; mounting the file itself needs Linux 6.12.
    pub fn erofs(layer: &Path) -> Self {
        match Command::new("fsck.erofs").arg("--extract").arg(layer).output() {
            Ok(fsck) => assert!(fsck.status.success() && fsck.stderr.is_empty(), "{fsck:?}"),
            Err(error) => skip(&format!("fsck.erofs from erofs-utils cannot run: {error}")),
        }
        Self::new(layer, layer.with_extension("mount"), &["-t", "erofs", "-o", "ro,loop"])
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

/// Everything observable about a tree, by relative path.
pub type Snapshot = BTreeMap<PathBuf, Stat>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stat {
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    pub device: u64,
    /// A file's data or a symlink's target.
    pub content: Content,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
    /// The first of the paths that lead to this inode.
    pub first_name: PathBuf,
}

#[derive(Clone, Default, PartialEq)]
pub struct Content(pub Vec<u8>);

impl std::fmt::Debug for Content {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes, hash {:.8}", self.0.len(), blake3::hash(&self.0).to_hex())
    }
}

pub fn import_and_mount(tar: &[u8]) -> Snapshot {
    let fixture = Fixture::new();
    let layer = fixture.extract(&fixture.import("test", tar).unwrap()).unwrap();
    snapshot(&Mount::erofs(&layer).0)
}

/// Also checks that `readdir` agrees with lookup, and link counts with the names found.
pub fn snapshot(root: &Path) -> Snapshot {
    let mut snapshot = Snapshot::new();
    let mut inodes: HashMap<u64, (PathBuf, u64)> = HashMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let metadata = fs::symlink_metadata(&path).unwrap();
        let (first_name, links_unseen) =
            inodes.entry(metadata.ino()).or_insert((name.clone(), metadata.nlink()));
        *links_unseen -= 1;
        let mut content = Vec::new();
        if metadata.is_dir() {
            let mut entries: Vec<_> = fs::read_dir(&path).unwrap().map(Result::unwrap).collect();
            entries.sort_by_key(fs::DirEntry::file_name);
            *links_unseen -= 1;
            for entry in entries.iter().rev() {
                let found = entry.metadata().unwrap();
                assert_eq!((entry.ino(), entry.file_type().unwrap()), (found.ino(), found.file_type()));
                *links_unseen -= u64::from(found.is_dir());
                pending.push(name.join(entry.file_name()));
            }
        } else if metadata.is_symlink() {
            content = fs::read_link(&path).unwrap().into_os_string().into_vec();
        } else if metadata.is_file() {
            content = fs::read(&path).unwrap();
        }
        let with_value = |name| (xattr::get(&path, &name).unwrap().unwrap(), name);
        let stat = Stat {
            mode: metadata.mode(),
            owner: (metadata.uid(), metadata.gid()),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            device: metadata.rdev(),
            content: Content(content),
            xattrs: xattr::list(&path).unwrap().map(with_value).map(|(value, name)| (name, value)).collect(),
            first_name: first_name.clone(),
        };
        snapshot.insert(name, stat);
    }
    assert_eq!(inodes.values().find(|(_, links_unseen)| *links_unseen != 0), None);
    snapshot
}

#[track_caller]
pub fn assert_same(actual: &Snapshot, expected: &Snapshot) {
    for path in actual.keys().chain(expected.keys()) {
        assert_eq!(actual.get(path), expected.get(path), "at {path:?}");
    }
}
