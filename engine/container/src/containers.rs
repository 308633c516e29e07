//! Where a node's containers are.
//!
//! ```text
//! <root>/scratch.img
//! <root>/profiles/<id>         says that the kernel may have an AppArmor profile for this sandbox
//! <root>/run/                  a tmpfs that only the node's own mount namespace has
//!     ids                      a user namespace that stands for the sandboxes' range of ids
//!     skeleton/                the top layer of every container
//!     cells/<slot>/            a call container's writable layer, while its root is being mounted
//!     layers/<digest>/         each layer, mounted once and id-mapped
//!     layers/gpu-<id>/         a container's links to the GPU driver, while its root is being mounted
//!     lazy/                    the cache's FUSE files, on which layers that are not whole are mounted
//!     criu/                    what CRIU has found out about the kernel, and the images of each restore
//!     router                   the socket on which engines reach the router
//!     sentinel/                an overlay that tells of the scratch disk's lost writes
//!     scratch/<sandbox id>/    each container's writable layer
//!     scratch/.agents/<id>     the socket on which a sandbox's agent waits for a new engine
//!     scratch/.checkpoints/    see [`crate::checkpoint`]
//!     scratch/.workers/<id>/   what a worker sees as /dev/node
//! ```

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dsec_linux::cgroup::Tree;
use dsec_linux::loop_device::LoopDevice;
use dsec_linux::mount::{Attributes, Filesystem};
use dsec_linux::{Context, Result};
use dsec_proto::message::ChangedFiles;
use dsec_sandbox::changes;
use dsec_sandbox::ids::IDS;
use dsec_sandbox::rootfs::{self, LAYERS};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::scratch;

pub(crate) const CALL_ROOTS: &str = "cells";
pub(crate) const LAZY: &str = "lazy";
pub(crate) const SCRATCH: &str = "scratch";
pub(crate) const AGENTS: &str = "scratch/.agents";
pub(crate) const WORKERS: &str = "scratch/.workers";

/// A handle on all of a node's containers. The supervisor makes it, and sends it to its children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Containers {
    pub(crate) root: PathBuf,
    pub(crate) cgroups: Tree,
    pub scratch_bytes: u64,
}

impl Containers {
    pub(crate) fn run(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn cgroups(&self) -> &Tree {
        &self.cgroups
    }

    /// Where the sandboxes' own files are.
    pub fn scratch(&self) -> PathBuf {
        self.run().join(SCRATCH)
    }

    /// Where VMs' files are.
    pub fn vms(&self) -> PathBuf {
        self.scratch().join(scratch::VMS)
    }

    /// Such a sandbox has no process, only its snapshot.
    pub fn has_paused_vms(&self) -> bool {
        scratch::has_paused_vms(&self.scratch())
    }

    /// Where the cache's FUSE file system goes.
    pub fn lazy_files(&self) -> PathBuf {
        self.run().join(LAZY)
    }

    pub fn router_socket(&self) -> PathBuf {
        self.run().join("router")
    }

    pub fn is_layer_mounted(&self, digest: &str) -> bool {
        is_mount_point(&self.run().join(LAYERS).join(digest))
    }

    /// Does nothing if the layer is not mounted.
    pub fn unmount_layer(&self, digest: &str) -> Result<()> {
        let mount_point = self.run().join(LAYERS).join(digest);
        match rustix::mount::unmount(&mount_point, UnmountFlags::DETACH) {
            Err(Errno::NOENT) => Ok(()),
            Ok(()) | Err(Errno::INVAL) => fs::remove_dir(&mount_point).step("remove a layer's mount point"),
            Err(errno) => Err(errno).step("unmount a layer"),
        }
    }

    /// `is_lazy` says that FUSE serves the file.
    pub fn mount_layer(&self, digest: &str, file: &Path, is_lazy: bool) -> Result<()> {
        let mount_point = self.run().join(LAYERS).join(digest);
        let mount = |source: &Path| {
            let erofs = || Filesystem::new("erofs")?.set("source", source.display())?.flag("ro");
            // Where the kernel has it, this keeps each page out of FUSE's own page cache and read-ahead.
            let direct = (is_lazy && source == file).then(|| erofs()?.flag("directio")).and_then(Result::ok);
            direct.map_or_else(erofs, Ok)?.mount(Attributes::MOUNT_ATTR_NODEV)
        };
        let layer = match mount(file) {
            // Before Linux 6.12, and on some file systems, EROFS mounts only a device.
            Err(error) if error.errno() == Some(Errno::NOTBLK) => {
                mount(LoopDevice::attach(&File::open(file).step(format_args!("open {file:?}"))?)?.path())
            }
            outcome => outcome,
        }?;
        layer.map_ids(File::open(self.run().join(IDS)).step("open the id mapping")?)?;
        fs::create_dir_all(&mount_point).step("create a layer's mount point")?;
        layer.attach(mount_point)
    }

    /// Removes whatever exists of a container whose agent has been killed or never ran.
    pub fn remove_container(&self, id: &str) -> Result<()> {
        let cgroups = self.cgroups.remove_sandbox(id).and(self.remove_profile(id));
        scratch::remove_volume(&self.run().join(SCRATCH), id).and(self.remove_sockets(id)).and(cgroups)
    }

    /// It does not block. On btrfs an empty folder has no size.
    pub fn is_unchanged(&self, id: &str) -> bool {
        self.scratch().join(id).join("upper").metadata().is_ok_and(|upper| upper.len() == 0)
    }

    /// What differs from a container's `layers`, whose names it may have to fetch.
    pub fn list_changes(&self, id: &str, layers: &[String]) -> std::io::Result<ChangedFiles> {
        let upper = File::open(self.scratch().join(id).join("upper"))?;
        changes::list(upper.into(), || rootfs::mount_view(&self.run(), layers, None))
    }

    /// How much of its disk limit a container has used.
    pub fn disk_used_bytes(&self, id: &str) -> Result<u64> {
        let volume = File::open(self.scratch().join(id));
        volume.and_then(|volume| dsec_linux::btrfs::charged_bytes(&volume)).step("measure a writable layer")
    }
}

pub(crate) fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    device(path).is_some_and(|found| Some(found) != path.parent().and_then(device))
}
