//! From an initramfs that holds only `/init` to an agent that waits for its engine.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use dsec_linux::cgroup::{Paths, Subtree, Tree};
use dsec_linux::channel::Channel;
use dsec_linux::mount::{Attributes, Filesystem};
use dsec_linux::namespace::{self, Kinds, MountNamespace};
use dsec_linux::process::SingleThreaded;
use dsec_linux::program::Program;
use dsec_linux::{Context, Result, credentials, machine};
use dsec_proto::guest::{AGENT_PORT, PRIVILEGED_OPTION, SERIAL_OPTION};
use dsec_sandbox::ids::{self, IDS};
use dsec_sandbox::init::{self, Role};
use dsec_sandbox::rootfs::{self, LAYERS, SKELETON};
use dsec_sandbox::skeleton;
use rustix::process::{Pid, Resource, Rlimit};

use super::{disks, privileged, reclaim, serial};

pub const AGENT_USER: u32 = ids::AGENT_USERS.start;

const MOUNTS: [(&str, &str); 4] =
    [("devtmpfs", "dev"), ("proc", "proc"), ("sysfs", "sys"), ("cgroup2", "sys/fs/cgroup")];

/// The kernel derives most of these from the size of memory, where the sandbox's own limits are to be the only ones.
const SETTINGS: [(&str, &str); 5] = [
    // A program that asks for too much then runs out of memory when it uses it, as on a large host.
    ("vm/overcommit_memory", "1"),
    ("kernel/threads-max", "4194304"),
    ("kernel/pid_max", "4194304"),
    ("fs/file-max", "4194304"),
    // A list of all processes would hold up each such kill for as long as the console takes to print it.
    ("vm/oom_dump_tasks", "0"),
];

/// What init keeps of its boot.
pub struct Booted {
    pub cgroups: Tree,
    pub agent: Pid,
    /// The agent's requests.
    pub init_calls: Channel,
    /// To give the agent its root.
    pub launcher: Channel,
    home: MountNamespace,
}

impl Booted {
    pub fn boot(alone: SingleThreaded) -> Result<Self> {
        let has_option = |option| std::env::args_os().any(|argument| argument == option);
        if has_option(PRIVILEGED_OPTION) {
            machine::claim();
        }
        let program = Program::open("/init")?;
        mount_root()?;
        SETTINGS.iter().try_for_each(|(name, value)| set(&format!("/proc/sys/{name}"), value))?;
        reclaim::report_free_memory()?;
        let listener = match has_option(SERIAL_OPTION) {
            true => serial::start_bridge(alone)?,
            false => machine::bind_vsock(AGENT_PORT)?,
        };

        let own = Paths::of_this_process()?;
        let subtree = Subtree::create(&own, Tree::beneath(&own, "dsec"), ids::AGENT_GROUP)?;
        let cgroups = std::mem::ManuallyDrop::new(subtree).tree().clone();
        skeleton::write(Path::new(SKELETON)).step("write the top layer")?;
        ids::make_mapping(alone, Path::new(IDS))?;

        let (init_calls, for_init_calls) = Channel::pair().step("make a channel")?;
        let (launcher, for_launcher) = Channel::pair().step("make a channel")?;
        let home = MountNamespace::of(Pid::INIT)?;
        let agent = start_agent(alone, &program, &cgroups, &home, [for_init_calls, for_launcher, listener])?;
        if !machine::is_claimed() {
            init::release(agent, &launcher, &init::Options::default())?;
        }
        init::await_set_up(&launcher)?;
        Ok(Self { cgroups, agent, init_calls, launcher, home })
    }

    pub fn return_to_init(&self) -> Result<()> {
        return_to_init(&self.home)
    }
}

/// Init works in the root of this. It cannot stay on the initramfs, which `pivot_root` refuses.
fn mount_root() -> Result<()> {
    // The first process shares its root with the kernel's threads, and so could not enter another namespace.
    namespace::unshare(Kinds::FS)?;
    let root = Filesystem::pseudo("tmpfs")?.set("mode", "0755")?.mount(Attributes::empty())?;
    root.attach("/")?;
    dsec_linux::mount::enter_root(&root)?;
    rustix::process::umask(0o022.into());
    for (kind, place) in MOUNTS {
        fs::create_dir_all(place).step("create mount points")?;
        Filesystem::pseudo(kind)?.mount(Attributes::empty())?.attach(place)?;
    }
    [LAYERS, disks::DISK, disks::MERGED].iter().try_for_each(fs::create_dir).step("create mount points")
}

fn start_agent(
    alone: SingleThreaded,
    program: &Program,
    cgroups: &Tree,
    home: &MountNamespace,
    links: [OwnedFd; 3],
) -> Result<Pid> {
    [(Resource::Nofile, Some(1 << 20)), (Resource::Nproc, None), (Resource::Sigpending, Some(1 << 16))]
        .into_iter()
        .try_for_each(|(resource, most)| {
            rustix::process::setrlimit(resource, Rlimit { current: most, maximum: most })
        })
        .step("raise resource limits")?;
    init::reset_inheritance()?;
    let (null, console) = (File::open("/dev/null").step("open /dev/null")?, std::io::stderr());
    let (agents, [init_calls, launcher, listener]) =
        (cgroups.open_agents()?, links.each_ref().map(AsFd::as_fd));
    let descriptors = [null.as_fd(), null.as_fd(), console.as_fd(), init_calls, launcher, listener];
    if machine::is_claimed() {
        return privileged::start_agent(alone, agents.as_fd(), descriptors, super::run_agent);
    }

    credentials::keep_capabilities_across_ids()?;
    let template = rootfs::make_template(alone, true)?;
    credentials::set_ids(AGENT_USER, ids::AGENT_GROUP)?;
    template.enter()?;
    let (pid, started) = init::start(alone, program, Role::Guest, agents.as_fd(), &descriptors)?;
    return_to_init(home).and(started).map(|()| pid)
}

fn return_to_init(home: &MountNamespace) -> Result<()> {
    credentials::set_ids(0, 0).and_then(|()| home.enter())
}

pub fn set(path: &str, value: &str) -> Result<()> {
    fs::write(path, value).step(format_args!("write {value} to {path}"))
}
