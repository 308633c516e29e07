//! What only the host's root can make of a call container: its cgroups and its root file system.
//! A fork server does the rest.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::{Context, Result};
use dsec_sandbox::rootfs;
use rustix::mount::UnmountFlags;

use crate::containers::CALL_ROOTS;
use crate::{Containers, Limits};

pub use dsec_linux::cgroup::{Shortages, Slot};
pub use dsec_sandbox::rootfs::make_call_dev;

impl Containers {
    pub fn create_slot(&self, name: &str, limits: Limits) -> Result<Slot> {
        fs::create_dir(self.run().join(CALL_ROOTS).join(name)).step("create a mount point")?;
        self.cgroups.create_slot(name, limits)
    }

    /// Removes whatever exists of it, once its last call container has ended.
    pub fn remove_slot(&self, name: &str) -> Result<()> {
        let _ = fs::remove_dir(self.run().join(CALL_ROOTS).join(name));
        self.cgroups.remove_slot(name)
    }

    /// The layers under a writable one in memory, which goes when the last process leaves the mount.
    pub fn mount_call_root(&self, slot: &str, layers: &[String]) -> Result<Mount> {
        // A way to the node's folder that says nothing of the host.
        let folder = File::open(self.run()).step("open the node's folder")?;
        let run = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        let volume = run.join(CALL_ROOTS).join(slot);
        // Linux 6.12 takes no layer that is attached nowhere.
        Filesystem::pseudo("tmpfs")?.mount(Attributes::empty())?.attach(&volume)?;
        let root =
            rootfs::prepare_volume(&volume).and_then(|()| rootfs::mount_overlay(&run, layers, &volume));
        rustix::mount::unmount(&volume, UnmountFlags::DETACH).step("detach a writable layer").and(root)
    }
}
