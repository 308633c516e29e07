//! Files that are written under a temporary name, and do not outlive their writer for long.
//!
//! A writer holds a lock on its file, and the name says from where that lock can be seen. From there, a
//! dead writer is known at once. Locks do not reach other nodes, which go by the file's age.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

use crate::Error;
use crate::error::IoResultExt;

const PREFIX: &str = ".dsec-tmp.";
pub(super) const ABANDONED_AFTER: Duration = Duration::from_hours(24);

/// Deleted on drop, unless published.
#[derive(Debug)]
pub struct Temp(NamedTempFile);

impl Temp {
    /// The name ends in a dot and `label`.
    pub fn create(directory: &Path, label: &str) -> Result<Self, Error> {
        Self::with_mode(directory, label, 0o666)
    }

    pub(super) fn with_mode(directory: &Path, label: &str, mode: u32) -> Result<Self, Error> {
        let prefix = local_prefix(directory).unwrap_or_else(|| PREFIX.to_owned());
        loop {
            let temp = tempfile::Builder::new()
                .prefix(&prefix)
                .rand_bytes(16)
                .suffix(&format!(".{label}"))
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(directory)
                .during("create a file in", directory)?;
            // Where locking fails it fails for cleaners too, and they go by age.
            let _ = temp.as_file().lock();
            // Until it was locked the file looked abandoned, and a cleaner may have taken it.
            if temp.path().try_exists().during("inspect", temp.path())? {
                return Ok(Self(temp));
            }
        }
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes the file appear at `to`, whole and durable, in place of whatever is there.
    pub(crate) fn publish(self, to: &Path) -> Result<(), Error> {
        self.file().sync_all().during("write", self.path())?;
        self.0.persist(to).map_err(|failure| failure.error).during("publish", to)?;
        sync_parent(to)
    }

    /// Like [`Self::publish`], but gives the file back if `to` exists.
    pub(crate) fn publish_new(self, to: &Path) -> Result<Option<Self>, Error> {
        self.file().sync_all().during("write", self.path())?;
        let unused = match self.0.persist_noclobber(to) {
            Ok(_) => None,
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Some(Self(failure.file)),
            Err(failure) => return Err(failure.error).during("publish", to),
        };
        // If another writer won, it may not have synced the name yet.
        sync_parent(to).map(|()| unused)
    }
}

/// Deletes the temporary files of dead writers, and says whether there were any.
pub(crate) fn remove_abandoned(directory: &Path) -> Result<bool, Error> {
    let local = local_prefix(directory);
    let mut found = false;
    for name in list(directory)?.iter().filter(|name| name.starts_with(PREFIX)) {
        let is_local = local.as_ref().is_some_and(|prefix| name.starts_with(prefix));
        // One that is gone already, or is another user's, is no reason to fail.
        found |= remove_if_abandoned(&directory.join(name), is_local).unwrap_or(false);
    }
    Ok(found)
}

/// Names this kernel and this mount: two FUSE mounts of one store do not see each other's locks.
fn local_prefix(directory: &Path) -> Option<String> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{PREFIX}{}.{}.", boot_id.trim(), fs::metadata(directory).ok()?.dev()))
}

fn remove_if_abandoned(path: &Path, is_local: bool) -> io::Result<bool> {
    let file = File::open(path)?;
    let abandoned = match is_local.then(|| file.try_lock_shared()) {
        Some(Ok(())) => true,
        Some(Err(TryLockError::WouldBlock)) => false,
        _ => file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER),
    };
    if abandoned {
        fs::remove_file(path)?;
    }
    Ok(abandoned)
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(super) fn sync_parent(path: &Path) -> Result<(), Error> {
    let directory = parent(path);
    File::open(directory).and_then(|directory| directory.sync_all()).during("sync", directory)
}

/// The names in a directory, less those that are not UTF-8 and so not ours. A missing directory is empty.
pub(super) fn list(directory: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(directory).if_found().during("list", directory)?.into_iter().flatten();
    let names = entries.map(|entry| entry.map(|entry| entry.file_name().into_string().ok()));
    names.filter_map(Result::transpose).collect::<Result<_, _>>().during("list", directory)
}
