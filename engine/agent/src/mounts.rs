//! A sandbox's own mounts, and those that one command has to itself. The latter are in a namespace of its own, and so
//! end with its last process.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_proto::guest::Setup;
use dsec_proto::limits::{MAX_MOUNTS, within};
use dsec_proto::message::{MountPoint, Share};
use dsec_proto::{Fault, Result};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::owner::with_known_ids;
use crate::resolve::{self, End};

/// The agent counts on these being as the launcher made them.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev/dsec", "/dev/pts"];

/// The targets that had to be made, and their parents. Dropping it removes those that have stayed empty.
#[derive(Debug, Default)]
pub struct Stubs(Vec<PathBuf>);

impl Stubs {
    pub fn make(mounts: &[MountPoint], defaults: &Setup) -> Result<Self> {
        within("the number of mounts", mounts.len(), 0..=MAX_MOUNTS)?;
        if mounts.iter().any(|mount| mount.holder.is_some() || mount.share != Share::None) {
            return Err(Fault::invalid("a command mounts only its own sandbox's files"));
        }
        // AppArmor protects them by name, and a mount could hide them.
        if !mounts.is_empty() && defaults.protected_paths.is_some() {
            return Err(Fault::invalid("a sandbox that has protected paths takes no mounts"));
        }
        let mut stubs = Self::default();
        for mount in mounts {
            let is_file = mount.source.as_ref().is_some_and(|source| Path::new(source).is_file());
            make_target(mount, is_file, &mut stubs.0).map_err(|error| unusable(mount, &error))?;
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
    attach(mounts, view_of)
}

/// A sandbox's own. Those that are shared only get their targets, and folders in memory inside them wait for
/// [`attach_shared`].
pub fn set_up(all: &[MountPoint], view: impl FnMut(&str) -> Result<Mount>) -> Result<()> {
    attach_inside(None, all, view)
}

/// With the mounts that are inside it. Volumes are there already, and would be hidden.
pub fn attach_shared(point: &MountPoint, mount: Mount, all: &[MountPoint]) -> Result<()> {
    with_known_ids(|| {
        let volumes = inside(Some(point), all).filter(|it| it.source.is_some());
        let mut views = volumes.map(|it| view_of(&it.target)).collect::<Vec<_>>().into_iter();
        let target = make_target(point, point.share == Share::File, &mut Vec::new());
        mount.attach(target.map_err(|error| unusable(point, &error))?).map_err(refused)?;
        attach_inside(Some(point), all, |_| views.next().expect("there is one for each source"))?;
        if point.read_only { mount.make_read_only().map_err(refused) } else { Ok(()) }
    })
}

fn attach_inside(
    shared: Option<&MountPoint>,
    all: &[MountPoint],
    view: impl FnMut(&str) -> Result<Mount>,
) -> Result<()> {
    let (shared, own): (Vec<_>, Vec<_>) = inside(shared, all).partition(|it| it.share != Share::None);
    attach(&own, view)?;
    let make = |mount: &MountPoint| {
        make_target(mount, mount.share == Share::File, &mut Vec::new())
            .map(drop)
            .map_err(|error| unusable(mount, &error))
    };
    shared.iter().try_for_each(make)
}

/// Those that have `shared` as the nearest shared mount above them, and all volumes below it.
fn inside(shared: Option<&MountPoint>, all: &[MountPoint]) -> impl Iterator<Item = MountPoint> {
    let is_inside = move |mount: &&MountPoint| {
        let is_above =
            |other: &&MountPoint| other != mount && Path::new(&mount.target).starts_with(&other.target);
        if mount.source.is_some() {
            return shared.is_none_or(|shared| is_above(&shared));
        }
        let above = all.iter().filter(|other| other.share != Share::None).filter(is_above);
        above.max_by_key(|other| Path::new(&other.target).components().count()) == shared
    };
    all.iter().filter(is_inside).cloned()
}

/// In the caller's namespace. `view` gives the mount of a source.
fn attach(mounts: &[MountPoint], mut view: impl FnMut(&str) -> Result<Mount>) -> Result<()> {
    let with_view = |mount: &'_ MountPoint| match &mount.source {
        Some(source) => view(source),
        None => in_memory(mount).map_err(refused),
    };
    let views: Vec<_> = mounts.iter().map(with_view).collect::<Result<_>>()?;
    let mut mounts: Vec<_> = mounts.iter().zip(views).collect();
    mounts.sort_by_key(|(mount, _)| Path::new(&mount.target).components().count());
    for (mount, view) in &mounts {
        let is_file =
            rustix::fs::fstat(view).is_ok_and(|found| !FileType::from_raw_mode(found.st_mode).is_dir());
        // An outer mount may have hidden a stub.
        let target = make_target(mount, is_file, &mut Vec::new()).map_err(|error| unusable(mount, &error))?;
        view.attach(target).map_err(refused)?;
    }
    // Last, since the targets of inner ones may have had to be made.
    mounts
        .iter()
        .filter(|(mount, _)| mount.read_only)
        .try_for_each(|(_, view)| view.make_read_only())
        .map_err(refused)
}

fn view_of(source: &str) -> Result<Mount> {
    // A link in /proc could lead to what only the agent has open.
    let (flags, ordinary) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
    let found = rustix::fs::openat2(CWD, source, flags, Mode::empty(), ordinary);
    let found = found.map_err(|errno| Fault::file(source, &errno.into()))?;
    // With the mounts below it, which may be there to hide something.
    Mount::bind_all(Path::new(&format!("/proc/self/fd/{}", found.as_raw_fd()))).map_err(refused)
}

/// Without a mode of its own, it has that of the folder that it hides.
fn in_memory(mount: &MountPoint) -> dsec_linux::Result<Mount> {
    let hidden = || Some(real_target(mount).ok()?.metadata().ok()?.mode() & 0o7777);
    let mode = format!("{:o}", mount.mode.or_else(hidden).unwrap_or(0o1777));
    let memory =
        Filesystem::pseudo("tmpfs")?.set("uid", mount.uid)?.set("gid", mount.gid)?.set("mode", mode)?;
    let attributes = if mount.no_exec { INERT } else { Attributes::empty() };
    mount.size_bytes.iter().try_fold(memory, |memory, size| memory.set("size", size))?.mount(attributes)
}

/// With no link in it.
fn real_target(mount: &MountPoint) -> io::Result<PathBuf> {
    let target = Path::new(&mount.target);
    match resolve::follow(target, |name| !RESERVED.iter().any(|reserved| name == Path::new(reserved)))? {
        End::Reached(real) if target.is_absolute() && !Path::new("/dev").starts_with(&real) => Ok(real),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("it must be an absolute path other than / and /dev, and outside {}", RESERVED.join(", ")),
        )),
    }
}

fn make_target(mount: &MountPoint, is_file: bool, made: &mut Vec<PathBuf>) -> io::Result<PathBuf> {
    let target = real_target(mount)?;
    let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
    for path in missing.into_iter().rev() {
        with_known_ids(|| {
            if is_file && path == target { File::create_new(path).map(drop) } else { fs::create_dir(path) }
        })?;
        made.push(path.to_owned());
        chown(path, Some(0), Some(0))?;
    }
    match (is_file, target.is_dir()) {
        (true, true) => Err(Errno::ISDIR.into()),
        (false, false) => Err(Errno::NOTDIR.into()),
        _ => Ok(target),
    }
}

fn unusable(mount: &MountPoint, error: &io::Error) -> Fault {
    Fault::file(format_args!("the mount's target {:.512}", mount.target), error)
}

fn refused(error: dsec_linux::Error) -> Fault {
    Fault::invalid(error.to_string())
}
