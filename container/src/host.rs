//! What the keeper sets up once for all containers.
//!
//! Every mount is in the keeper's own mount namespace, so the kernel undoes them however the node
//! ends. Containers outlive a killed node, and with them its cgroups and its scratch disk. The next node on
//! that root takes those over, or removes them if no container is left.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use dsec_linux::cgroup::{Paths, Subtree, Tree};
use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::namespace::{self, Kinds};
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, Error, Result};
use rustix::mount::MountPropagationFlags;

use crate::record::{self, Record, SCRATCH_IMAGE};
use crate::scratch::{self, MIN_SCRATCH_BYTES};
use crate::site::{AGENTS, CELLS, CONTROLLERS, IDS, LAYERS, LAZY, SCRATCH, SKELETON, WORKERS};
use crate::{Site, ids, rootfs};

/// Below the largest file that ext4 can hold.
const LARGEST_DEFAULT_SCRATCH_BYTES: u64 = 8 << 40;

/// Dropping it kills every container and removes all trace of them, unless it is told to spare them.
#[derive(Debug)]
pub struct Host {
    site: Site,
    /// `None` if they were taken over. The keeper then stays in the cgroup that it started in.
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
            record.cgroups.dismiss_all()?;
            match record.live_scratch(root) {
                Ok(Some((scratch, scratch_bytes))) => {
                    let site = Site { root: root.to_owned(), cgroups: record.cgroups, scratch_bytes };
                    let host = Self { site, cgroups: None, spares_containers: true };
                    host.mount_run(alone)?;
                    return scratch.attach(host.site.run().join(SCRATCH)).map(|()| host);
                }
                Ok(None) => {}
                Err(error) => eprintln!("dsec: the last node's sandboxes are lost: {error}"),
            }
        }
        record::remove_all(root)?;
        let own = Paths::of_this_process()?;
        let scratch_bytes = scratch_bytes.map_or_else(|| default_scratch_bytes(root), Ok)?;
        let site = Site { root: root.to_owned(), cgroups: Tree::beneath(&own, name), scratch_bytes };
        let mut host = Self { site, cgroups: None, spares_containers: false };

        let mut record = Record::new(host.site.cgroups.clone());
        record.write(root)?;
        host.cgroups = Some(Subtree::create(&own, record.cgroups.clone(), ids::AGENT_GROUP)?);
        host.mount_run(alone)?;
        let run = host.site.run();
        let device =
            scratch::create(&root.join(SCRATCH_IMAGE), scratch_bytes, reserve_scratch, &run.join(SCRATCH))?;
        [AGENTS, WORKERS]
            .iter()
            .try_for_each(|folder| fs::create_dir(run.join(folder)))
            .step("furnish the scratch disk")?;
        record.scratch_device = Some(device.path().into());
        record.write(root).map(|()| host)
    }

    pub fn site(&self) -> &Site {
        &self.site
    }

    fn mount_run(&self, alone: SingleThreaded) -> Result<()> {
        namespace::unshare(Kinds::NEWNS)?;
        // The host's later mounts still arrive, such as a store that is mounted again, and ours never leave.
        rustix::mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .step("keep our mounts from the host")?;

        let run = self.site.run();
        fs::create_dir_all(&run).step(format_args!("create {run:?}"))?;
        Filesystem::pseudo("tmpfs")?
            .set("mode", "0700")?
            .mount(Attributes::MOUNT_ATTR_NODEV)?
            .attach(&run)?;
        let controllers = ["cpu", "memory", "pids"].map(|name| Path::new(CONTROLLERS).join(name));
        let mut folders =
            [CELLS, LAYERS, LAZY, SCRATCH, CONTROLLERS].map(PathBuf::from).into_iter().chain(controllers);
        folders.try_for_each(|folder| create_folder(&run.join(folder))).step("create mount points")?;
        write_skeleton(&run.join(SKELETON)).step("write the top layer")?;

        File::create(run.join(IDS)).step("create mount points")?;
        let hold = |pid| {
            namespace::map_ids(pid, ids::ROOT, ids::COUNT)?;
            Mount::bind(Path::new(&format!("/proc/{pid}/ns/user")), Attributes::empty())?
                .attach(run.join(IDS))
        };
        namespace::make(alone, Kinds::NEWUSER, hold, || Ok(()))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if self.spares_containers {
            return;
        }
        drop(self.cgroups.take());
        // The namespace ends with the process anyway. This frees the root to be removed before then.
        let _ = rustix::mount::unmount(self.site.run(), rustix::mount::UnmountFlags::DETACH);
        if let Err(error) = record::remove_all(&self.site.root) {
            eprintln!("dsec: {error}");
        }
    }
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

/// As a layer, these files cost a create nothing, can be edited inside, and make sure that the mount
/// points are real folders whatever the image has there.
fn write_skeleton(skeleton: &Path) -> std::io::Result<()> {
    let (host, address) = (rootfs::HOSTNAME, dsec_linux::net::HOST_ADDRESS);
    let hosts =
        format!("127.0.0.1\tlocalhost\n{address}\t{host}\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    // A sandbox that has no link has no route to it, so its lookups fail at once.
    let resolver = format!("nameserver {}\n", dsec_network::addresses::NAME_SERVER);
    let files = [("etc/hostname", format!("{host}\n")), ("etc/hosts", hosts), ("etc/resolv.conf", resolver)];
    ["", "dev", "etc", "proc", "sys"].iter().try_for_each(|folder| create_folder(&skeleton.join(folder)))?;
    files.iter().try_for_each(|(name, text)| {
        fs::write(skeleton.join(name), text).and_then(|()| give_to_root(&skeleton.join(name), 0o644))
    })
}

fn create_folder(path: &Path) -> std::io::Result<()> {
    fs::create_dir(path).and_then(|()| give_to_root(path, 0o755))
}

/// Containers see these, whatever the umask of whoever started the node.
fn give_to_root(path: &Path, mode: u32) -> std::io::Result<()> {
    chown(path, Some(ids::ROOT), Some(ids::ROOT))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}
