//! Takes from a process all but the descriptors that it has open.

use dsec_linux::namespace::{self, Kinds};
use dsec_linux::{Context, Result, credentials};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::spec::Confinement;

/// Moves into namespaces with no files and no network, as a user with no privileges. For a process with one thread.
pub fn enter(confinement: &Confinement) -> Result<()> {
    namespace::unshare(Kinds::NEWNS)?;
    empty_the_root().step("leave the host's files")?;
    enter_with_files(confinement)
}

/// The same, but it can still read what any user of the host can, as QEMU must for its libraries.
pub fn enter_with_files(confinement: &Confinement) -> Result<()> {
    namespace::unshare(Kinds::NEWNET | Kinds::NEWIPC | Kinds::NEWUTS | Kinds::NEWCGROUP)?;
    drop_privileges(confinement)
}

fn empty_the_root() -> rustix::io::Result<()> {
    // Any folder would do, and every host has this one.
    const PLACE: &str = "/proc";
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("jail", PLACE, "tmpfs", flags, c"mode=0")?;
    rustix::process::chdir(PLACE)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)
}

fn drop_privileges(confinement: &Confinement) -> Result<()> {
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
