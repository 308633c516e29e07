//! What the supervisor sets up once for all containers.
//!
//! Every mount is in the supervisor's own mount namespace, so the kernel undoes them however the node
//! ends. Containers outlive a killed node, and with them its cgroups and its scratch disk. The next node on
//! that root takes those over, or removes them if no container is left.

use std::fs;
use std::path::Path;

use dsec_linux::cgroup::{Paths, Subtree, Tree};
use dsec_linux::mount::{Attributes, Filesystem};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, Error, Result};
use dsec_sandbox::ids::{self, IDS};
use dsec_sandbox::rootfs::{LAYERS, SKELETON};
use dsec_sandbox::skeleton;
use rustix::mount::MountPropagationFlags;

use crate::Containers;
use crate::containers::{AGENTS, CALL_ROOTS, LAZY, SCRATCH, WORKERS};
use crate::record::{self, Record, SCRATCH_IMAGE};
use crate::scratch::{self, MIN_SCRATCH_BYTES};

/// The role of the one process of a node that its sandboxes need, and that outlives the supervisor with them.
pub const CACHE: &str = "cache";

/// Below the largest file that ext4 can hold.
const LARGEST_DEFAULT_SCRATCH_BYTES: u64 = 8 << 40;

/// Dropping it kills every container and removes all trace of them, unless it is told to spare them.
#[derive(Debug)]
pub struct Host {
    containers: Containers,
    /// `None` if they were another process's. The supervisor then stays in the cgroup that it started in.
    cgroups: Option<Subtree>,
    /// Set from the start if containers were taken over, so that a node which fails to start leaves them as they are.
    pub spares_containers: bool,
}

impl Host {
    /// `root` is an absolute path that the caller has to itself, and `name` tells this node's cgroups
    /// from another's. By default the scratch disk may take three fifths of the free space, which leaves the cache and the store room.
    pub fn prepare(
        alone: SingleThreaded,
        root: &Path,
        name: &str,
        scratch_bytes: Option<u64>,
        reserve_scratch: bool,
    ) -> Result<Self> {
        if let Some(record) = Record::read(root)? {
            // The last engine may still be on its way out, with the journal and the node's sockets.
            record.cgroups.kill_roles_except(Some(CACHE))?;
            let cgroups = Subtree::take_back(&Paths::of_this_process()?, &record.cgroups);
            match record.live_scratch(root) {
                Ok(Some((scratch, scratch_bytes))) => {
                    let containers =
                        Containers { root: root.to_owned(), cgroups: record.cgroups, scratch_bytes };
                    let host = Self { containers, cgroups, spares_containers: true };
                    host.mount_run(alone)?;
                    return scratch.attach(host.containers.run().join(SCRATCH)).map(|()| host);
                }
                Ok(None) => {}
                Err(error) => eprintln!("dsec: the last node's sandboxes are lost: {error}"),
            }
        }
        record::remove_all(root)?;
        let own = Paths::of_this_process()?;
        let scratch_bytes = scratch_bytes.map_or_else(|| default_scratch_bytes(root), Ok)?;
        let containers =
            Containers { root: root.to_owned(), cgroups: Tree::beneath(&own, name), scratch_bytes };
        let mut host = Self { containers, cgroups: None, spares_containers: false };

        let mut record = Record::new(host.containers.cgroups.clone());
        record.write(root)?;
        host.cgroups = Some(Subtree::create(&own, record.cgroups.clone(), ids::AGENT_GROUP)?);
        host.mount_run(alone)?;
        let run = host.containers.run();
        let device =
            scratch::create(&root.join(SCRATCH_IMAGE), scratch_bytes, reserve_scratch, &run.join(SCRATCH))?;
        [AGENTS, WORKERS]
            .iter()
            .try_for_each(|folder| fs::create_dir(run.join(folder)))
            .step("set up the scratch disk")?;
        record.scratch_device = Some(device.path().into());
        record.write(root).map(|()| host)
    }

    pub fn containers(&self) -> &Containers {
        &self.containers
    }

    fn mount_run(&self, alone: SingleThreaded) -> Result<()> {
        namespace::unshare(Kinds::NEWNS)?;
        // The host's later mounts still arrive, such as a store that is mounted again, and ours never leave.
        rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .step("keep our mounts from the host")?;

        let run = self.containers.run();
        fs::create_dir_all(&run).step(format_args!("create {run:?}"))?;
        Filesystem::pseudo("tmpfs")?
            .set("mode", "0700")?
            .mount(Attributes::MOUNT_ATTR_NODEV)?
            .attach(&run)?;
        [CALL_ROOTS, LAYERS, LAZY, SCRATCH]
            .iter()
            .try_for_each(|folder| skeleton::create_folder(&run.join(folder)))
            .step("create mount points")?;
        skeleton::write(&run.join(SKELETON)).step("write the top layer")?;

        ids::make_mapping(alone, &run.join(IDS))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        std::mem::forget(self.cgroups.take().filter(|_| self.spares_containers));
        let is_replaced = !self.spares_containers && self.containers.needs_new_scratch();
        let failed_image = is_replaced
            .then(|| fs::File::options().write(true).open(self.containers.root.join(SCRATCH_IMAGE)));
        // The namespace ends only with the process, which may go on to be another node, or to remove the root.
        let _ = rustix::mount::unmount(self.containers.run(), rustix::mount::UnmountFlags::DETACH);
        if !self.spares_containers
            && let Err(error) = record::remove_all(&self.containers.root)
        {
            eprintln!("dsec: {error}");
        }
        // The next disk needs its blocks now, and its loop device lets go of them only later.
        failed_image.into_iter().flatten().for_each(|image| _ = image.set_len(0));
    }
}

/// The size of the scratch disk that a node on `root` would take over.
pub fn live_scratch_bytes(root: &Path) -> Option<u64> {
    Record::read(root).ok().flatten().filter(|record| record.cgroups.has_sandboxes())?;
    root.join(SCRATCH_IMAGE).metadata().ok().map(|image| image.len())
}

fn default_scratch_bytes(root: &Path) -> Result<u64> {
    let usage = rustix::fs::statvfs(root).step(format_args!("measure {root:?}"))?;
    let free_bytes = usage.f_bavail * usage.f_frsize;
    let bytes = (free_bytes / 5 * 3).min(LARGEST_DEFAULT_SCRATCH_BYTES) >> 20 << 20;
    if bytes < MIN_SCRATCH_BYTES {
        let reason = format!("the disk is full: {} MiB are free", free_bytes >> 20);
        return Err(Error::new(format_args!("keep sandboxes in {root:?}"), reason));
    }
    Ok(bytes)
}
