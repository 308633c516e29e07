//! A guest whose sandbox has the real root, as Docker needs.
//!
//! The agent keeps namespaces for processes, mounts and the network, so that `kill -1` or `umount -a` does not end the
//! sandbox by accident. It has none for users, and no filter. The monitor's jail is then the one wall.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::path::Path;

use dsec_linux::cgroup::Paths;
use dsec_linux::channel::Channel;
use dsec_linux::mount::{Attributes, INERT, Mount};
use dsec_linux::namespace::{self, Kind, Kinds};
use dsec_linux::process::{Fork, Forked, SingleThreaded, close_on_exec};
use dsec_linux::{Context, Result};
use dsec_sandbox::init;
use dsec_sandbox::rootfs::Rootfs;
use rustix::process::{Pid, PidfdFlags, WaitOptions};

/// Where Docker, containerd and Podman keep their layers. They stack those with overlayfs, which cannot write to an
/// overlay.
const DATA_ROOTS: [&str; 3] = ["var/lib/docker", "var/lib/containerd", "var/lib/containers"];

const NAMESPACES: Kinds =
    Kinds::NEWNS.union(Kinds::NEWPID).union(Kinds::NEWNET).union(Kinds::NEWIPC).union(Kinds::NEWUTS);

pub type RunAgent = fn(Vec<OwnedFd>, SingleThreaded) -> dsec_proto::Result<()>;

/// `descriptors` are its three streams, and then those that `run` takes.
pub fn start_agent(
    alone: SingleThreaded,
    cgroup: BorrowedFd,
    descriptors: [BorrowedFd; 6],
    run: RunAgent,
) -> Result<Pid> {
    let agent = |forked: Forked| {
        let [stdin, stdout, stderr, init, launcher, bound] = forked.keep_only(descriptors).ok()?;
        let _ = [stdin, stdout, stderr].map(IntoRawFd::into_raw_fd);
        [&init, &launcher, &bound].into_iter().try_for_each(close_on_exec).ok()?;
        let launcher = Channel::from(OwnedFd::from(launcher));
        init::set_up_privileged(&launcher).ok()?;
        run(vec![init.into(), launcher.into(), bound.into()], alone).ok()
    };
    let how = Fork { namespaces: NAMESPACES, cgroup: Some(cgroup), sibling: false };
    alone.fork(how, |forked| agent(forked).is_none().into()).step("start the agent")
}

/// Runs in the agent. Its commands then see `sandbox` as the root cgroup, so that the containers which they start are
/// under its limits, and are frozen with it.
pub fn enter_cgroup_namespace(alone: SingleThreaded, sandbox: BorrowedFd) -> Result<()> {
    // A namespace's root is where its maker is, and the agent must stay outside.
    let maker = alone
        .hold(Fork { namespaces: Kinds::NEWCGROUP, cgroup: Some(sandbox), sibling: false }, |_| Ok(()))?;
    let process = rustix::process::pidfd_open(maker.pid, PidfdFlags::empty()).step("open a process")?;
    namespace::enter(process.as_fd(), Kind::CONTROL_GROUP)?;
    maker.release()?;
    rustix::process::waitpid(Some(maker.pid), WaitOptions::empty()).map(drop).step("wait for a process")
}

/// What such a sandbox has beside the mounts of any other.
pub struct Mounts {
    cgroups: Mount,
    data_roots: Vec<(&'static str, Mount)>,
}

impl Mounts {
    /// `volume` is on the disk, beside the writable layer.
    pub fn prepare(volume: &Path, cgroups: &Paths) -> Result<Self> {
        let data_root = |place| {
            fs::create_dir_all(volume.join(place)).step("create a data root")?;
            let folder = Mount::bind(&volume.join(place), Attributes::empty())?;
            folder.allow_devices().map(|()| (place, folder))
        };
        Ok(Self {
            cgroups: Mount::bind(&cgroups.unified, INERT)?,
            data_roots: DATA_ROOTS.into_iter().map(data_root).collect::<Result<_>>()?,
        })
    }

    /// As [`Rootfs::assemble`].
    pub fn assemble(&self, rootfs: &Rootfs) -> Result<()> {
        rootfs.root.allow_devices()?;
        rootfs.assemble_unsealed()?;
        self.cgroups.attach("sys/fs/cgroup")?;
        // So that the image's links lead where they do for its commands.
        dsec_linux::mount::enter_root(&rootfs.root)?;
        for (place, folder) in &self.data_roots {
            let entries = fs::create_dir_all(place).and_then(|()| fs::read_dir(place));
            // What an image has there is never hidden.
            if entries.is_ok_and(|mut entries| entries.next().is_none()) {
                folder.attach(fs::canonicalize(place).step("find a data root")?)?;
            }
        }
        Ok(())
    }
}

/// Leaves `most_bytes` free on `disk`, which is `/dev/vda`. Quotas do not bind the real root, but ext4's reserve does.
pub fn limit_disk(disk: &File, most_bytes: u64) -> Result<()> {
    const RESERVE: &str = "/sys/fs/ext4/vda/reserved_clusters";
    let limit = || {
        let space = rustix::fs::fstatvfs(disk)?;
        let reserved: u64 = fs::read_to_string(RESERVE)?.trim().parse().map_err(std::io::Error::other)?;
        fs::write(RESERVE, (reserved + space.f_bavail.saturating_sub(most_bytes / space.f_bsize)).to_string())
    };
    limit().step("limit the disk")
}
