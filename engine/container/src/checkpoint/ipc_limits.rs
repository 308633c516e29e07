//! The limits of a restored IPC namespace. Only the sandbox's root may set them, and CRIU is its agent's user. So it writes
//! them to plain files, from which they are passed on. Both steps run in the sandbox's root.

use std::fs;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Filesystem, INERT};
use dsec_linux::namespace::{self, Kind};
use dsec_linux::{Context, Result, credentials};
use dsec_sandbox::ids::ROOT;
use rustix::mount::UnmountFlags;

use super::names_in;

const SETTINGS: &str = "/proc/sys";

pub fn cover() -> Result<()> {
    let paths = paths();
    Filesystem::pseudo("tmpfs")?.mount(INERT)?.attach(SETTINGS)?;
    let make = |path: &PathBuf| {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, "").and_then(|()| chown(path, Some(ROOT), Some(ROOT)))
    };
    paths.iter().try_for_each(make).step("cover the limits of IPC")
}

/// `process` is a pidfd of one in that namespace. The caller becomes the sandbox's root.
pub fn uncover_and_set(process: BorrowedFd) -> Result<()> {
    let words = |path: &Path| {
        io::Result::Ok(fs::read_to_string(path)?.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let written: Vec<_> = paths().into_iter().filter_map(|path| Some((words(&path).ok()?, path))).collect();
    rustix::mount::unmount(SETTINGS, UnmountFlags::DETACH).step("uncover the limits of IPC")?;
    namespace::enter(process, Kind::INTER_PROCESS_COMMUNICATION)?;
    credentials::set_ids(ROOT, ROOT)?;
    let mut changed = written
        .iter()
        .filter(|(value, path)| !value.is_empty() && words(path).is_ok_and(|now| now != *value));
    changed.try_for_each(|(value, path)| fs::write(path, value)).step("set the limits of IPC")
}

fn paths() -> Vec<PathBuf> {
    let within = |folder: PathBuf| names_in(&folder).into_iter().flatten().map(move |name| folder.join(name));
    let is_of_ipc = |path: &PathBuf| {
        ["sem", "msg", "shm", "mqueue"].iter().any(|kind| path.to_string_lossy().contains(kind))
    };
    ["kernel", "fs/mqueue"]
        .into_iter()
        .flat_map(|folder| within(Path::new(SETTINGS).join(folder)))
        .filter(is_of_ipc)
        .collect()
}
