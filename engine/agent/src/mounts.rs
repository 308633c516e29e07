//! Mounts that one command has to itself. They are in a namespace of its own, and so end with its last process.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_proto::guest::Setup;
use dsec_proto::limits::within;
use dsec_proto::message::MountPoint;
use dsec_proto::{Fault, Result};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use crate::owner::with_known_ids;

const MAX_MOUNTS: usize = 64;

/// The targets that had to be made, and their parents. Dropping it removes those that have stayed empty.
#[derive(Debug, Default)]
pub struct Stubs(Vec<PathBuf>);

impl Stubs {
    pub fn make(mounts: &[MountPoint], defaults: &Setup) -> Result<Self> {
        within("the number of mounts", mounts.len(), 0..=MAX_MOUNTS)?;
        // AppArmor protects them by name, and a mount could hide them.
        if !mounts.is_empty() && defaults.protected_paths.is_some() {
            return Err(Fault::invalid("a sandbox that has protected paths takes no mounts"));
        }
        let mut stubs = Self::default();
        for mount in mounts {
            make_target(mount, &mut stubs.0).map_err(|error| unusable(mount, &error))?;
        }
        Ok(stubs)
    }
}

impl Drop for Stubs {
    fn drop(&mut self) {
        for stub in self.0.iter().rev() {
            let is_empty_file =
                stub.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() == 0);
            let _ = if is_empty_file { fs::remove_file(stub) } else { fs::remove_dir(stub) };
        }
    }
}

/// In the command's own process, before it gives up the agent's rights.
pub fn enter(mounts: &[MountPoint]) -> Result<()> {
    if mounts.is_empty() {
        return Ok(());
    }
    namespace::unshare(Kinds::NEWNS).map_err(Fault::internal)?;
    // A full VM's mounts are shared with the rest of its system.
    Mount::at("/").and_then(|root| root.make_all_private()).map_err(Fault::internal)?;
    let views: Vec<_> = mounts.iter().map(view).collect::<Result<_>>()?;
    let mut mounts: Vec<_> = mounts.iter().zip(views).collect();
    mounts.sort_by_key(|(mount, _)| Path::new(&mount.target).components().count());
    for (mount, view) in mounts {
        // An outer mount may have hidden the stub.
        let target = make_target(mount, &mut Vec::new()).and_then(|()| fs::canonicalize(&mount.target));
        view.attach(target.map_err(|error| unusable(mount, &error))?).map_err(refused)?;
    }
    Ok(())
}

fn view(mount: &MountPoint) -> Result<Mount> {
    let view = match &mount.source {
        Some(source) => {
            // A link in /proc could lead to what only the agent has open.
            let (flags, ordinary) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
            let found = rustix::fs::openat2(CWD, source, flags, Mode::empty(), ordinary);
            let found = found.map_err(|errno| Fault::file(source, &errno.into()))?;
            // With the mounts below it, which may be there to hide something.
            Mount::bind_all(Path::new(&format!("/proc/self/fd/{}", found.as_raw_fd())))
        }
        None => in_memory(mount.size_bytes),
    };
    let view = view.map_err(refused)?;
    if mount.read_only { view.make_read_only().map(|()| view).map_err(refused) } else { Ok(view) }
}

fn in_memory(size_bytes: Option<u64>) -> dsec_linux::Result<Mount> {
    let memory = Filesystem::pseudo("tmpfs")?.set("uid", 0)?.set("gid", 0)?;
    size_bytes.iter().try_fold(memory, |memory, size| memory.set("size", size))?.mount(Attributes::empty())
}

fn make_target(MountPoint { source, target, .. }: &MountPoint, made: &mut Vec<PathBuf>) -> io::Result<()> {
    let (target, is_file) =
        (Path::new(target), source.as_ref().is_some_and(|source| Path::new(source).is_file()));
    if !target.is_absolute() || target.parent().is_none() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it must be an absolute path other than /"));
    }
    let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
    for path in missing.into_iter().rev() {
        with_known_ids(|| {
            if is_file && path == target { File::create_new(path).map(drop) } else { fs::create_dir(path) }
        })?;
        made.push(path.to_owned());
        chown(path, Some(0), Some(0))?;
    }
    Ok(())
}

fn unusable(mount: &MountPoint, error: &io::Error) -> Fault {
    Fault::file(format_args!("the mount's target {:.512}", mount.target), error)
}

fn refused(error: dsec_linux::Error) -> Fault {
    Fault::invalid(error.to_string())
}
