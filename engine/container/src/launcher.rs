//! The launcher: a small process with one thread, one per shard, that makes containers.
//!
//! Forking the engine itself would be slow and unsound. Each container is born as the engine's child, and the engine
//! removes what a failed launch leaves.
//!
//! The half of a container that needs no image or limits can be made ahead, as a *spare*: its namespaces, its `/proc`
//! and `/dev`, and an agent that waits for a root.

use std::cell::OnceCell;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use dsec_linux::channel::Channel;
use dsec_linux::mount::Mount;
use dsec_linux::namespace::{self, Kind, MountNamespace};
use dsec_linux::process::{self, SingleThreaded};
use dsec_linux::program::Program;
use dsec_linux::{Context, Result, credentials, resource_limits};
use dsec_sandbox::rootfs::{self, Devices, Rootfs};
use dsec_sandbox::{ids, init};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

pub use dsec_sandbox::ids::AGENT_USERS;
pub use dsec_sandbox::init::Options as InitOptions;
pub use dsec_sandbox::rootfs::HOSTNAME;

use crate::containers::SCRATCH;
use crate::gpu::{self, DeviceFile, DriverFiles};
use crate::{Containers, Limits, scratch, sockets};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The agent's end of its socket comes with it.
    MakeSpare { user: u32 },
    /// It has no answer.
    DropSpare,
    /// `user` is the agent's, and no other live container's. With no descriptors, this completes the spare. Otherwise
    /// the first is the agent's end of its socket. For a group's service there follow a pidfd of the infra container, and
    /// then one of the container whose network it shares.
    Launch { user: u32, spec: Box<Spec> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub id: String,
    pub role: Role,
    /// The digests of mounted layers, lowest first.
    pub layers: Vec<String>,
    pub limits: Limits,
    pub disk_bytes: u64,
    pub cores: Vec<usize>,
    /// Whether it gets `/dev/node`, where [`Containers::listen_for_worker`] puts a socket.
    pub worker: bool,
    pub extras: Extras,
}

impl Spec {
    pub fn fits_spare(&self) -> bool {
        matches!(self.role, Role::Sandbox) && self.extras.init == init::Options::default()
    }
}

/// How it differs from the usual container.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    pub init: init::Options,
    pub shm_bytes: Option<u64>,
    /// The hard limits that its commands are to have, by name.
    pub resource_limits: Vec<(String, i64)>,
    /// Paths in the infra container. The agent is sent a message for each, with a mount of it if it is there.
    pub volumes: Vec<String>,
    /// Ahead of those, it is sent a folder with the FUSE device.
    pub needs_fuse: bool,
    /// Each path is in a container of its own instead, whose descriptor comes in place of a group's.
    pub has_holders: bool,
    /// Its volume has been made from a checkpoint.
    pub has_volume: bool,
    /// If it has GPUs, or its function calls will.
    pub gpu_driver: Option<DriverFiles>,
    pub gpu_devices: Vec<DeviceFile>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    /// It runs commands.
    Sandbox,
    /// It forks a container for each function call.
    ForkServer,
}

/// The launcher's answer. A launch can fail after it has made a process, which the engine must then reap.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Launched {
    pub pid: Option<i32>,
    pub error: Option<String>,
}

/// Serves the engine on standard input until it hangs up. Its first message is the [`Containers`], and an
/// empty [`Launched`] says that the launcher is ready.
pub fn run(alone: SingleThreaded, agent: &[u8]) -> Result<()> {
    let engine = Channel::from_stdin().step("reach the engine")?;
    let launcher = Launcher::new(alone, engine.receive().step("hear from the engine")?.0, agent)?;
    engine.send(&Launched::default(), &[]).step("answer the engine")?;
    let mut spare = None;
    loop {
        let (request, given) = match engine.receive() {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                return Ok(());
            }
            received => received.step("hear from the engine")?,
        };
        let mut launched = Launched::default();
        let outcome = match &request {
            Request::MakeSpare { user } => {
                let made =
                    launcher.start_init(*user, Role::Sandbox, &Default::default(), &given, &mut launched.pid);
                made.map(|made| spare = Some(made))
            }
            Request::DropSpare => {
                spare = None;
                continue;
            }
            Request::Launch { user, spec } => match spare.take_if(|_| given.is_empty()) {
                Some(spare) => launcher.complete(spare, *user, spec, &[]),
                None => launcher.launch(*user, spec, &given, &mut launched.pid),
            },
        };
        launched.error = outcome.err().map(|error| error.to_string());
        engine.send(&launched, &[]).step("answer the engine")?;
        launcher.return_to_host()?;
        if matches!(request, Request::Launch { spec, .. } if spec.extras.init.shares_network) {
            namespace::enter(launcher.host_network.as_fd(), Kind::NETWORK)?;
        }
    }
}

/// A container's first process, on its way to being an agent that waits for a root.
struct Init {
    pid: Pid,
    mounts: MountNamespace,
    channel: Channel,
    /// On which a sandbox's agent will wait for later engines.
    listener: Option<OwnedFd>,
    devices: Devices,
}

struct Launcher {
    alone: SingleThreaded,
    containers: Containers,
    host_mounts: MountNamespace,
    host_network: File,
    run: File,
    template: MountNamespace,
    /// Each function call copies its fork server's mounts three times, so that has none that it can do without.
    fork_server_template: OnceCell<MountNamespace>,
    agents: File,
    null: File,
    agent: Program,
}

impl Launcher {
    fn new(alone: SingleThreaded, containers: Containers, agent: &[u8]) -> Result<Self> {
        init::reset_inheritance()?;
        rustix::thread::set_name(c"dsec-launcher").step("name the launcher")?;
        credentials::keep_capabilities_across_ids()?;
        std::env::set_current_dir(containers.run()).step("enter the node's folder")?;
        Ok(Self {
            alone,
            host_mounts: MountNamespace::of(rustix::process::getpid())?,
            host_network: File::open("/proc/self/ns/net").step("open the node's network")?,
            run: File::open(".").step("open the node's folder")?,
            template: rootfs::make_template(alone, true)?,
            fork_server_template: OnceCell::new(),
            agents: containers.cgroups.open_agents()?,
            null: File::open("/dev/null").step("open /dev/null")?,
            agent: Program::load(c"dsec-agent", agent)?,
            containers,
        })
    }

    fn launch(&self, user: u32, spec: &Spec, given: &[OwnedFd], pid: &mut Option<i32>) -> Result<()> {
        let init = self.start_init(user, spec.role, &spec.extras.init, given, pid)?;
        self.return_to_host()?;
        self.complete(init, user, spec, given.get(1..).unwrap_or_default())
    }

    fn start_init(
        &self,
        user: u32,
        role: Role,
        options: &init::Options,
        given: &[OwnedFd],
        born: &mut Option<i32>,
    ) -> Result<Init> {
        let (channel, theirs) = Channel::pair().step("make a channel")?;
        let listener = matches!(role, Role::Sandbox).then(|| sockets::new_socket(SocketFlags::empty()));
        let listener = listener.transpose().step("make the agent's socket")?;
        let links = given.first().into_iter().chain([&theirs]).chain(&listener).map(AsFd::as_fd);
        let descriptors = [self.null.as_fd(); 3].into_iter().chain(links);

        let template = self.template_for(role)?;
        let network_owner = given.get(2).filter(|_| options.shares_network);
        network_owner.map_or(Ok(()), |owner| namespace::enter(owner.as_fd(), Kind::NETWORK))?;
        // Init takes its user, and its user namespace its owner, from us.
        credentials::set_ids(user, ids::AGENT_GROUP)?;
        template.enter()?;
        let role = match role {
            Role::Sandbox => init::Role::Sandbox,
            Role::ForkServer => init::Role::ForkServer,
        };
        let descriptors: Vec<_> = descriptors.collect();
        let (pid, started) = init::start(self.alone, &self.agent, role, self.agents.as_fd(), &descriptors)?;
        *born = Some(pid.as_raw_pid());
        self.return_to_host().and(started)?;
        process::move_to_other_cores(pid)?;
        let mounts = MountNamespace::of(pid)?;
        init::release(pid, &channel, options)?;
        Ok(Init { pid, mounts, channel, listener, devices: Devices::make()? })
    }

    /// `holders` are the containers that have its volumes.
    fn complete(&self, init: Init, user: u32, spec: &Spec, holders: &[OwnedFd]) -> Result<()> {
        let (Init { pid, mounts: inside, channel: agent, listener, devices }, extras) = (init, &spec.extras);
        let Extras { volumes, has_holders, resource_limits, .. } = extras;
        let holders = holders.iter().take(if *has_holders { volumes.len() } else { 1 }).cycle();
        listener.map_or(Ok(()), |listener| sockets::bind_for_agent(&listener, &spec.id))?;
        resource_limits.iter().for_each(|(name, hard)| resource_limits::make_room(pid, name, *hard));
        let gpu_driver = extras.gpu_driver.as_ref().map(DriverFiles::mount).transpose()?;
        let cgroups = self.containers.cgroups.create_sandbox(&spec.id, spec.limits, user)?;
        let delegated = cgroups.open_for_agent()?;
        if !spec.extras.has_volume {
            scratch::create_volume(Path::new(SCRATCH), &spec.id, spec.disk_bytes)?;
        }
        // Relative paths keep the host's out of the container's mount table.
        let root = rootfs::mount_overlay(Path::new(""), &spec.layers, &Path::new(SCRATCH).join(&spec.id))?;
        let worker = spec.worker.then(|| sockets::make_worker_folder(Path::new(""), &spec.id));
        let worker = worker.transpose().step("make a worker's folder")?;
        // A fork server's call containers get its `/sys`, and have other limits.
        let shown = matches!(spec.role, Role::Sandbox).then_some(&cgroups);
        let shm_bytes = spec.extras.shm_bytes.unwrap_or(rootfs::shm_bytes(spec.limits.memory_bytes));
        let rootfs = Rootfs::prepare(root, devices, shm_bytes, worker, shown)?;
        let fuse = spec.extras.needs_fuse.then(rootfs::make_fuse_folder).transpose()?;
        init::await_set_up(&agent)?;
        process::confine_to_cores(pid, &spec.cores)?;

        inside.enter()?;
        rootfs.assemble()?;
        gpu_driver.map_or(Ok(()), |driver| show_gpus(&driver, &extras.gpu_devices))?;
        rootfs.hand_over(&agent, &delegated)?;
        fuse.map_or(Ok(()), |fuse| agent.send_descriptors(&[fuse.as_fd()])).step("hand FUSE to the agent")?;
        holders.zip(volumes).try_for_each(|(holder, path)| hand_over_volume(holder, path, &agent))
    }

    fn template_for(&self, role: Role) -> Result<&MountNamespace> {
        match (role, self.fork_server_template.get()) {
            (Role::Sandbox, _) => Ok(&self.template),
            (Role::ForkServer, Some(template)) => Ok(template),
            (Role::ForkServer, None) => {
                let template = rootfs::make_template(self.alone, false)?;
                Ok(self.fork_server_template.get_or_init(|| template))
            }
        }
    }

    fn return_to_host(&self) -> Result<()> {
        credentials::set_ids(0, 0)?;
        self.host_mounts.enter()?;
        rustix::process::fchdir(&self.run).step("enter the node's folder")
    }
}

/// Runs in the container's root.
fn show_gpus(driver: &[(PathBuf, Mount)], devices: &[DeviceFile]) -> Result<()> {
    let dev = File::open("dev").step("open the sandbox's /dev")?;
    rootfs::make_gpu_driver_folder(&dev).and_then(|()| gpu::make_device_files(&dev, devices))?;
    driver.iter().try_for_each(|(place, mount)| mount.attach(place))
}

fn hand_over_volume(holder: &OwnedFd, path: &str, agent: &Channel) -> Result<()> {
    namespace::enter(holder.as_fd(), Kind::MOUNT)?;
    let mount = match Mount::bind_plainly(path) {
        // In a fork, a service may have moved it.
        Err(error)
            if matches!(error.errno(), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV)) =>
        {
            None
        }
        bound => Some(bound?),
    };
    agent.send_descriptors(mount.as_ref().map(AsFd::as_fd).as_slice()).step("hand a volume to the agent")
}
