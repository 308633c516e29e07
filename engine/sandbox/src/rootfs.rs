//! A container's file tree. Init mounts what must be mounted from inside its namespaces, and the
//! launcher all the rest.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use dsec_linux::cgroup::Paths;
use dsec_linux::channel::Channel;
use dsec_linux::mount::{Attributes, Filesystem, INERT, Mount, READ_ONLY};
use dsec_linux::namespace::{self, Kinds, MountNamespace};
use dsec_linux::process::SingleThreaded;
use dsec_linux::{Context, Result, credentials, masks, net};
use rustix::fs::{AtFlags, FileType, IFlags, Mode, OFlags, makedev, mkdirat, mknodat, symlinkat};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags};

use crate::{ids, sys};

// Folders in the launcher's working directory.
pub const SKELETON: &str = "skeleton";
pub const LAYERS: &str = "layers";

/// The same everywhere, so that a rollout's output does not depend on which sandbox ran it.
pub const HOSTNAME: &str = "sandbox";

/// Only a container with GPUs has it.
pub const GPU_DRIVER: &str = "/dev/gpu-driver";

/// The host's pseudo-terminals are shared by all, and by default only 3,072 are open to containers.
pub const MAX_TERMINALS: u32 = 64;

const MAX_MACHINE_TERMINALS: u32 = 1024;

/// An empty file in the template's root.
const BLANK: &str = "blank";

/// The last is only a worker's.
const FOLDERS: [&str; 4] = ["dsec", "pts", "shm", "node"];

const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The mount namespace that every container's starts as a copy of. It has a few mounts, however many the node has.
///
/// The kernel lets a user namespace mount `proc` only beside an uncovered one. This one is of an empty
/// namespace, and ends up out of reach beneath the container's root.
///
/// All containers share its `sysfs`, of a network with loopback alone. The kernel searches every `sysfs` there
/// is for each file of a network that ends, which with one for each of 3,200 containers took 34 ms a stop.
pub fn make_template(alone: SingleThreaded, shows_limits: bool) -> Result<MountNamespace> {
    let mut template = None;
    let hierarchies = if shows_limits { sys::other_hierarchies() } else { Vec::new() };
    let keep = |pid| MountNamespace::of(pid).map(|namespace| template = Some(namespace));
    namespace::make(alone, Kinds::NEWNS | Kinds::NEWPID | Kinds::NEWNET, keep, || {
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .step("make mounts private")?;
        let root = Filesystem::pseudo("tmpfs")?.mount(INERT)?;
        root.attach(SKELETON)?;
        rustix::process::fchdir(&root).step("enter the empty root")?;
        std::fs::create_dir("proc")
            .and_then(|()| ["net", BLANK].iter().try_for_each(|name| std::fs::write(name, "")))
            .step("create mount points")?;
        mount_proc()?;
        net::raise_loopback()?;
        sys::make(&hierarchies)?;
        // That network then lasts as long as any container, whatever becomes of the launcher.
        Mount::bind(Path::new("proc/self/ns/net"), Attributes::empty())?.attach("net")?;
        rustix::process::pivot_root(".", ".")
            .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
            .step("leave the host's mounts")?;
        root.make_read_only()
    })?;
    Ok(template.expect("it was kept, or there was an error"))
}

/// Mounts `proc`, of the caller's namespaces, in its working directory.
pub fn mount_proc() -> Result<()> {
    Filesystem::pseudo("proc")?.mount(INERT)?.attach("proc")
}

/// Runs in init, whose working directory is the template's root.
pub fn mount_masked_proc() -> Result<()> {
    let (proc, blank) = (Filesystem::pseudo("proc")?.mount(INERT)?, Path::new(BLANK));
    proc.attach("proc")?;
    masks::cover(Path::new("proc"), blank, Path::new(sys::NOTHING))
}

/// Runs in a restored container's root, and in its pid namespace, which is not the one that `/proc` shows.
pub fn replace_proc() -> Result<()> {
    let (proc, blank) =
        (Filesystem::pseudo("proc")?.mount(INERT)?, Mount::bind(Path::new("proc/cmdline"), READ_ONLY)?);
    rustix::mount::unmount("proc", UnmountFlags::DETACH).step("put away the last /proc")?;
    proc.attach("proc")?;
    blank.attach("proc/cmdline")?;
    masks::cover(Path::new("proc"), Path::new("proc/cmdline"), Path::new(sys::NOTHING))
}

/// Runs in the container's root. Some of these belong to its root user, who could lower `pid_max` until the agent
/// cannot fork.
fn seal_proc() -> Result<()> {
    Mount::bind(Path::new("proc/sys"), READ_ONLY)?.attach("proc/sys")
}

/// The files of a restored agent belong to the container's root too, who could make it the first to be killed for
/// memory.
pub fn seal_restored_proc() -> Result<()> {
    Mount::bind(Path::new("proc/1"), READ_ONLY)?.attach("proc/1").and_then(|()| seal_proc())
}

/// Whether `/dev` has just what every container is given.
pub fn has_plain_dev() -> bool {
    let is_given = |name: &str| {
        FOLDERS.contains(&name)
            || DEVICES.iter().any(|it| it.0 == name)
            || LINKS.iter().any(|it| it.0 == name)
    };
    std::fs::read_dir("/dev")
        .is_ok_and(|names| names.flatten().all(|it| it.file_name().to_str().is_some_and(is_given)))
}

/// The usual size of `/dev/shm`: half, as on a host. It cannot be reclaimed, and a full one must leave room for
/// commands.
pub fn shm_bytes(memory_bytes: u64) -> u64 {
    memory_bytes / 2
}

/// What lies beneath a container's writable layer, topmost first, as paths from the site's `run`.
///
/// Overlayfs refuses a folder that it has already, and a layer's upper copy hides all of a lower one.
pub fn lower_folders(layers: &[String]) -> impl Iterator<Item = PathBuf> {
    let mut seen = HashSet::new();
    let distinct = layers.iter().rev().filter(move |layer| seen.insert(*layer));
    [SKELETON.into()].into_iter().chain(distinct.map(|layer| Path::new(LAYERS).join(layer)))
}

/// Makes the `upper` and `work` folders that overlayfs needs in a new volume.
pub fn prepare_volume(volume: &Path) -> Result<()> {
    let upper = volume.join("upper");
    std::fs::create_dir(&upper)
        .and_then(|()| std::os::unix::fs::chown(&upper, Some(ids::root()), Some(ids::root())))
        .and_then(|()| std::fs::create_dir(volume.join("work")))
        .step("create a writable layer")
}

/// `run` is a path to the site's, which shows in the container's mount table.
pub fn mount_overlay(run: &Path, layers: &[String], volume: &Path) -> Result<Mount> {
    let mut overlay = Filesystem::pseudo("overlay")?;
    for folder in lower_folders(layers) {
        overlay = overlay.set("lowerdir+", run.join(folder).display())?;
    }
    overlay
        .set("upperdir", volume.join("upper").display())?
        .set("workdir", volume.join("work").display())?
        // A folder of the image can be renamed, and all files are on one device, as on a host.
        .set("redirect_dir", "on")?
        .set("xino", "on")?
        // Some distributions turn these on, and they change what the writable layer holds.
        .set("index", "off")?
        .set("metacopy", "off")?
        // Otherwise each stop would flush the dirty pages of every other sandbox.
        .flag("volatile")?
        .mount(Attributes::MOUNT_ATTR_NODEV)
}

/// What a container sees that has written `upper`, or else nothing, as a read-only tree that is attached nowhere. The
/// paths are from `run`.
pub fn mount_view(run: &Path, layers: &[String], upper: Option<PathBuf>) -> std::io::Result<OwnedFd> {
    // The kernel takes only 255 bytes for the path of a layer.
    let run = File::open(run)?;
    let short_run = PathBuf::from(format!("/proc/self/fd/{}", run.as_raw_fd()));
    let merge = || {
        let mut overlay = Filesystem::pseudo("overlay")?;
        for folder in upper.into_iter().chain(lower_folders(layers)) {
            overlay = overlay.set("lowerdir+", short_run.join(folder).display())?;
        }
        // With `xino`, two names of one file have the same inode number and no others do.
        overlay.set("redirect_dir", "follow")?.set("xino", "on")?.set("metacopy", "off")?.mount(INERT)
    };
    merge().map_err(std::io::Error::other)?.as_fd().try_clone_to_owned()
}

/// Whether every container gets `path`, which has no leading slash, from the node and not from its image.
pub fn is_provided(path: &[u8]) -> bool {
    matches!(path, b".dockerenv" | b"etc/hostname" | b"etc/hosts" | b"etc/mtab" | b"etc/resolv.conf")
        || matches!(path.split(|&byte| byte == b'/').next(), Some(b"dev" | b"proc" | b"sys"))
}

/// `/dev` and `/dev/pts`, which are the same for every container.
#[derive(Debug)]
pub struct Devices([Mount; 2]);

impl Devices {
    /// Runs in the launcher, and leaves it with the ids of a container's root.
    pub fn make() -> Result<Self> {
        credentials::set_ids(ids::ROOT, ids::ROOT)?;
        let umask = rustix::process::umask(Mode::empty());
        let dev = make_dev();
        rustix::process::umask(umask);
        Ok(Self([dev?, Filesystem::terminals(ids::TTY_GROUP, MAX_TERMINALS)?]))
    }

    /// All of the machine's, as they come and go.
    pub fn of_machine() -> Result<Self> {
        let dev = Filesystem::pseudo("devtmpfs")?.mount(Attributes::MOUNT_ATTR_NOSUID)?;
        // The kernel has made some, such as `ptmx`.
        let unless_there = |made| if made == Err(Errno::EXIST) { Ok(()) } else { made };
        (FOLDERS[..3].iter().map(|name| mkdirat(&dev, *name, Mode::from_raw_mode(0o755))))
            .chain(LINKS.iter().map(|(name, target)| symlinkat(*target, &dev, *name)))
            .try_for_each(unless_there)
            .step("fill /dev")?;
        Ok(Self([dev, Filesystem::terminals(ids::TTY_GROUP - ids::ROOT, MAX_MACHINE_TERMINALS)?]))
    }
}

#[derive(Debug)]
pub struct Rootfs {
    pub root: Mount,
    /// With their places, parents first.
    mounts: Vec<(&'static str, Mount)>,
}

impl Rootfs {
    /// Runs in the launcher. `worker` is a folder to show as `/dev/node`, and `limits` the cgroups to show in `/sys`.
    pub fn prepare(
        root: Mount,
        Devices([dev, terminals]): Devices,
        shm_bytes: u64,
        worker: Option<PathBuf>,
        limits: Option<&Paths>,
    ) -> Result<Self> {
        // What is made from here on belongs to the container's root.
        credentials::set_ids(ids::root(), ids::root())?;
        let shared_memory = Filesystem::pseudo("tmpfs")?.set("size", shm_bytes)?;
        let shared_memory = shared_memory.set("nr_inodes", shm_bytes.div_ceil(4096) + 1)?;
        if worker.is_some() {
            mkdirat(&dev, FOLDERS[3], Mode::from_raw_mode(0o755)).step("fill /dev")?;
        }
        let mut mounts = vec![
            ("dev", dev),
            ("dev/pts", terminals),
            ("dev/shm", shared_memory.mount(Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NODEV)?),
        ];
        if let Some(folder) = worker {
            mounts.push(("dev/node", Mount::bind(&folder, READ_ONLY)?));
        }
        mounts.extend(limits.map_or(Ok(Vec::new()), view_of)?);
        Ok(Self { root, mounts })
    }

    /// Runs in the container's mount namespace, and ends in the new root. That goes on top of the
    /// template's, which saves the unmount that `pivot_root` needs and its wait for every core.
    pub fn assemble(&self) -> Result<()> {
        self.assemble_unsealed().and_then(|()| seal_proc())
    }

    /// The same, for a root who may change the kernel's settings.
    pub fn assemble_unsealed(&self) -> Result<()> {
        let views = [("proc", Mount::at("proc")?), ("sys", Mount::bind_all(Path::new("sys"))?)];
        self.root.attach("/")?;
        rustix::process::fchdir(&self.root).step("enter the root")?;
        views.iter().chain(&self.mounts).try_for_each(|(place, mount)| mount.attach(place))
    }

    /// Runs in the new root, and lets the agent enter it.
    pub fn hand_over(&self, agent: &Channel, cgroups: &[OwnedFd]) -> Result<()> {
        let null = File::open("dev/null").step("open the sandbox's /dev/null")?;
        let handed = [self.root.as_fd(), null.as_fd()].into_iter().chain(cgroups.iter().map(AsFd::as_fd));
        agent.send_descriptors(&handed.collect::<Vec<_>>()).step("hand the sandbox to its agent")
    }
}

fn make_dev() -> Result<Mount> {
    let dev = Filesystem::pseudo("tmpfs")?.set("mode", "0755")?.set("size", "4m")?.set("nr_inodes", 1024)?;
    let dev = dev.mount(Attributes::MOUNT_ATTR_NOSUID)?;
    FOLDERS[..3]
        .iter()
        .try_for_each(|name| mkdirat(&dev, *name, Mode::from_raw_mode(0o755)))
        .step("fill /dev")?;
    // The agent mounts its sessions' files here, and no command may make that fail.
    rustix::fs::openat(&dev, "dsec", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|place| rustix::fs::ioctl_setflags(place, IFlags::IMMUTABLE))
        .step("fix /dev/dsec in place")?;
    let made = DEVICES.iter().try_for_each(|(name, major, minor)| {
        mknodat(&dev, *name, FileType::CharacterDevice, Mode::from_raw_mode(0o666), makedev(*major, *minor))
    });
    made.and_then(|()| LINKS.iter().try_for_each(|(name, target)| symlinkat(*target, &dev, *name)))
        .step("fill /dev")?;
    Ok(dev)
}

/// A `/dev` for one function call, to which its GPUs can be added later. Only the caller can write in it.
pub fn make_call_dev() -> Result<Mount> {
    let dev = make_dev()?;
    // The caller has other threads, so its umask must stay.
    let set_mode = |name: &str| rustix::fs::chmodat(&dev, name, Mode::from_raw_mode(0o666), AtFlags::empty());
    DEVICES.iter().try_for_each(|(name, ..)| set_mode(name)).step("fill /dev")?;
    make_gpu_driver_folder(&dev).map(|()| dev)
}

pub fn make_gpu_driver_folder(dev: impl AsFd) -> Result<()> {
    mkdirat(dev, GPU_DRIVER.trim_start_matches("/dev/"), Mode::from_raw_mode(0o755)).step("fill /dev")
}

/// The container's own limits, where the JVM, Node.js and others look for them.
fn view_of(cgroups: &Paths) -> Result<Vec<(&'static str, Mount)>> {
    let bind = |cgroup: &Path| Mount::bind(cgroup, READ_ONLY);
    Ok(match &cgroups.legacy {
        None => vec![("sys/fs/cgroup", bind(&cgroups.unified)?)],
        Some(legacy) => vec![
            ("sys/fs/cgroup/cpu", bind(&legacy.cpu)?),
            ("sys/fs/cgroup/memory", bind(&legacy.memory)?),
            ("sys/fs/cgroup/pids", bind(&legacy.pids)?),
        ],
    })
}

/// A folder with the FUSE device in it. The kernel mounts in a user namespace only what was opened there.
pub fn make_fuse_folder() -> Result<Mount> {
    let folder = Filesystem::pseudo("tmpfs")?.mount(Attributes::MOUNT_ATTR_NOSUID)?;
    mknodat(&folder, "fuse", FileType::CharacterDevice, Mode::empty(), makedev(10, 229))
        .and_then(|()| rustix::fs::chmodat(&folder, "fuse", Mode::from_raw_mode(0o666), AtFlags::empty()))
        .step("make a FUSE device")?;
    Ok(folder)
}
