//! Takes from a process all but the descriptors that it has open.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::net::NAME_SERVER;
use dsec_linux::{Context, Result, credentials};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::spec::Confinement;

/// Any folder would do, and every host has this one.
const STAGE: &str = "/proc";

/// All that QEMU sees of the host: its programs, libraries and firmware.
const PROGRAMS: [&str; 6] = ["usr", "bin", "lib", "lib64", "etc/ld.so.cache", "etc/alternatives"];

/// Moves into namespaces with no files and no network, as a user with no privileges. For a process with one thread.
pub fn enter(confinement: &Confinement) -> Result<()> {
    isolate()?;
    change_root(&new_root("0")?)?;
    drop_privileges(confinement)
}

/// The first step, for a process with one thread. It keeps the host's files and its privileges.
pub fn isolate() -> Result<()> {
    namespace::unshare(Kinds::NEWNS | Kinds::NEWNET | Kinds::NEWIPC | Kinds::NEWUTS | Kinds::NEWCGROUP)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .step("keep mounts private")
}

/// The rest, for a monitor that runs QEMU. Of the host's devices, that may open `devices` and a few harmless ones.
///
/// A thread that is already running must drop its own privileges.
pub fn enter_with_programs(confinement: &Confinement, devices: &[&str]) -> Result<()> {
    let root = new_root("0755")?;
    let mask = rustix::process::umask(Mode::empty());
    let mut mounts = vec![("proc", Filesystem::pseudo("proc")?.mount(INERT)?)];
    let mut populate = || -> io::Result<()> {
        for folder in ["dev", "etc", "proc"] {
            fs::mkdirat(&root, folder, Mode::from_raw_mode(0o755))?;
        }
        let create =
            |name| fs::openat(&root, name, OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC, 0o644.into());
        writeln!(File::from(create("etc/resolv.conf")?), "nameserver {NAME_SERVER}")?;
        for device in ["/dev/null", "/dev/urandom"].iter().chain(devices) {
            let found = fs::stat(*device)?;
            fs::mknodat(
                &root,
                &device[1..],
                FileType::from_raw_mode(found.st_mode),
                0o666.into(),
                found.st_rdev,
            )?;
        }
        for name in PROGRAMS {
            let Ok(path) = Path::new("/").join(name).canonicalize() else { continue };
            if path.is_dir() { fs::mkdirat(&root, name, 0o755.into()) } else { create(name).map(drop) }?;
            let plain =
                Attributes::MOUNT_ATTR_RDONLY | Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NODEV;
            mounts.push((name, Mount::bind(&path, plain).map_err(io::Error::other)?));
        }
        Ok(())
    };
    populate().step("set up the jail")?;
    rustix::process::umask(mask);
    root.attach(STAGE)?;
    mounts.iter().try_for_each(|(name, mount)| mount.attach_at(&root, name))?;
    pivot(&root)?;
    drop_privileges(confinement)
}

fn new_root(mode: &str) -> Result<Mount> {
    Filesystem::pseudo("tmpfs")?
        .set("mode", mode)?
        .mount(Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NOEXEC)
}

fn change_root(root: &Mount) -> Result<()> {
    root.attach(STAGE).and_then(|()| pivot(root))
}

fn pivot(root: &Mount) -> Result<()> {
    root.make_read_only()?;
    rustix::process::fchdir(root)
        .and_then(|()| rustix::process::pivot_root(".", "."))
        .and_then(|()| mount::unmount(".", UnmountFlags::DETACH))
        .step("leave the host's files")
}

/// Those of the calling thread, and of the threads that it starts.
pub fn drop_privileges(confinement: &Confinement) -> Result<()> {
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(rustix::io::Errno::INVAL) => break, // Past the last that this kernel knows.
            outcome => outcome.step("drop capabilities")?,
        }
    }
    credentials::set_groups(&[])?;
    credentials::set_ids(confinement.uid, confinement.gid)?;
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .and_then(|()| thread::set_no_new_privs(true))
        .step("drop capabilities")
}
