//! `dsec internal monitor`: how any monitor starts, and what a microVM's does under either accelerator.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;

use dsec_image::disk::{self, Disk};
use dsec_linux::channel::Channel;
use dsec_linux::namespace::Kinds;
use dsec_linux::process::{self, Fork, SingleThreaded};
use dsec_linux::{Context, Error, Result, signal};
use rustix::net::{SocketFlags, SocketType};
use rustix::process::{Resource, Rlimit};

use crate::console::{self, Console};
use crate::control::{Action, Progress, Reply, Request, StartRequest, VERSION};
use crate::folder::{self, Kind, Parts};
use crate::kvm::KvmMachine;
use crate::machine::{Machine, Resources, Source};
use crate::qemu::QemuMachine;
use crate::snapshot::Identity;
use crate::socket::listen;
use crate::spec::{Accelerator, Confinement, Launch};
use crate::{boot, window};

/// Layers, the disk's layers and connections to the agent all count.
const MAX_OPEN_FILES: u64 = 4096;

/// Takes a request on standard input, forks the monitor as a child of whoever gave it, and returns.
pub fn run(alone: SingleThreaded, agent: &[u8]) -> Result<()> {
    let engine = Channel::from_stdin().step("reach the engine")?;
    let (request, _): (StartRequest, _) = engine.receive().step("hear from the engine")?;
    let cgroup = request.confinement().cgroup.as_ref().map(File::open);
    let cgroup = cgroup.transpose().step("open the VM's cgroup")?;
    let how = Fork { namespaces: Kinds::NEWPID, cgroup: cgroup.as_ref().map(AsFd::as_fd), sibling: true };
    let monitor = alone.fork(how, |forked| {
        // A folder's descriptor would lead out of the jail.
        let kept = forked.keep_only([io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]);
        let [engine, _out, _ending] =
            kept.step("close descriptors").unwrap_or_else(|error| console::end(error));
        let engine = Channel::from(OwnedFd::from(engine));
        let Err(error) = apply_confinement(request.confinement()).and_then(|()| match request {
            StartRequest::Micro { launch, parts } => run_vm(&engine, launch, parts, agent),
            StartRequest::Full(launch) => crate::full::run_vm(&engine, launch),
        });
        console::end(error)
    });
    let pid = monitor.step("create the monitor's process")?.as_raw_pid();
    engine.send(&Progress::Forked { pid }, &[]).step("answer the engine")
}

fn run_vm(engine: &Channel, launch: Launch, parts: Parts, agent: &[u8]) -> Result<Infallible> {
    let control = listen(&launch.folder.join(folder::CONTROL), SocketType::SEQPACKET)?;
    let top = folder::next_generation(&launch.folder)?;
    let resources = open_resources(&launch, &parts, top, agent)?;
    let machine = start_machine(resources)?;
    let mut monitor = Monitor { machine, identity: Identity::of(&launch), parts, top, is_frozen: false };
    drop(launch);
    engine.send(&Progress::Running, &[]).step("answer the engine")?;
    loop {
        let accepted = rustix::io::retry_on_intr(|| rustix::net::accept_with(&control, SocketFlags::CLOEXEC));
        monitor.serve(&accepted.step("accept a connection")?.into())?;
    }
}

fn start_machine(resources: Resources) -> Result<Box<dyn Machine>> {
    Ok(match resources.launch.accelerator {
        Accelerator::Kvm => Box::new(KvmMachine::start(resources)?),
        Accelerator::Emulated => Box::new(QemuMachine::start(resources)?),
    })
}

/// Takes on the VM's limits, and sheds what came from the engine.
fn apply_confinement(confinement: &Confinement) -> Result<()> {
    for cgroup in &confinement.legacy_cgroups {
        fs::write(cgroup.join("tasks"), "0").step(format_args!("join the cgroup {cgroup:?}"))?;
    }
    if !confinement.cores.is_empty() {
        process::confine_to_cores(rustix::process::getpid(), &confinement.cores)?;
    }
    signal::unblock_all();
    rustix::process::setsid().step("leave the engine's session")?;
    rustix::thread::set_name(c"dsec-monitor").step("name the monitor")?;
    // If the host runs out of memory, a VM goes before the engine does.
    fs::write("/proc/self/oom_score_adj", "500").step("set the out-of-memory score")?;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES);
    [(Resource::Nofile, most), (Resource::Core, 0)]
        .into_iter()
        .try_for_each(|(resource, limit)| {
            rustix::process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })
        })
        .step("set resource limits")
}

fn open_resources<'a>(launch: &'a Launch, parts: &Parts, top: u32, agent: &[u8]) -> Result<Resources<'a>> {
    let (folder, kernel) = (&launch.folder, &launch.kernel.path);
    let open_all = |kind: Kind, generations: &[u32]| -> Result<Vec<_>> {
        generations.iter().map(|generation| kind.open(folder, *generation)).collect()
    };
    let source = match parts.state {
        Some(state) => Source::Restore {
            state: Kind::State.open(folder, state)?,
            memory: open_all(Kind::Memory, &parts.memory)?,
        },
        None => Source::Boot {
            kernel: File::open(kernel).step(format_args!("open the kernel {kernel:?}"))?,
            initramfs: boot::initramfs(agent).step("make the initramfs")?,
        },
    };
    let agent_listener = UnixListener::from(listen(&launch.agent_socket, SocketType::STREAM)?);
    agent_listener.set_nonblocking(true).step("make the agent's socket")?;
    Ok(Resources {
        launch,
        source,
        layers: window::open(&launch.layers, launch.shape.window_bytes)?,
        disk: Disk::open(open_all(Kind::Disk, &parts.disk)?, Kind::Disk.create(folder, top)?)
            .map_err(|error| Error::new("open the disk", error.to_string()))?,
        agent_listener,
        console: Console::create(folder)?,
    })
}

struct Monitor {
    machine: Box<dyn Machine>,
    identity: Identity,
    parts: Parts,
    /// The generation of the disk's top.
    top: u32,
    is_frozen: bool,
}

impl Monitor {
    /// Connections are served one at a time. However one ends, the VM runs afterwards.
    fn serve(&mut self, engine: &Channel) -> Result<()> {
        loop {
            let outcome = match engine.receive() {
                Ok((request, fds)) => self.act(request, fds),
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    Err(error).step("understand a request")
                }
                Err(_) => break,
            };
            let reply = outcome.unwrap_or_else(|error| Reply::Failed { reason: error.to_string() });
            if engine.send(&reply, &[]).is_err() {
                break;
            }
        }
        if std::mem::take(&mut self.is_frozen) { self.machine.thaw() } else { Ok(()) }
    }

    fn act(&mut self, Request { version, action }: Request, fds: Vec<OwnedFd>) -> Result<Reply> {
        let unfit = |reason: &str| Error::new("understand a request", reason);
        let miscounted = |_| unfit("it has the wrong number of descriptors");
        match action {
            _ if version != VERSION => Err(unfit(&format!("it is of version {version}, not {VERSION}"))),
            Action::Freeze if !self.is_frozen => {
                self.machine.freeze()?;
                self.is_frozen = true;
                let needs_merge = self.parts.disk.len() == disk::MAX_LAYERS;
                Ok(Reply::Frozen { identity: self.identity.clone(), needs_merge })
            }
            Action::Merge { generation } if self.is_frozen => {
                let [merged] = fds.try_into().map_err(miscounted)?;
                let kept = self.change_disk(|disk| disk.merge(merged.into()))?;
                self.parts.disk.splice(kept.., [generation]);
                Ok(Reply::Done)
            }
            Action::Save { generation } if self.is_frozen => {
                self.save(generation, <[_; 3]>::try_from(fds).map_err(miscounted)?.map(File::from))
            }
            Action::AttachTap => {
                let [tap] = fds.try_into().map_err(miscounted)?;
                self.machine.attach_tap(tap).map(|()| Reply::Done)
            }
            Action::Freeze | Action::Merge { .. } | Action::Save { .. } => Err(unfit("it is out of request")),
        }
    }

    fn save(&mut self, generation: u32, [memory, state, next_top]: [File; 3]) -> Result<Reply> {
        self.change_disk(|disk| disk.seal(next_top))?;
        self.parts.disk.push(std::mem::replace(&mut self.top, generation));
        // An engine that failed here may be gone, and cannot tell how far this came. So the space is freed here.
        let written = [&memory, &state].map(File::try_clone);
        let kept = self.machine.save(memory, state).inspect_err(|_| {
            written.iter().flatten().for_each(|file| drop(file.set_len(0)));
        })?;
        let parts = &mut self.parts;
        parts.memory = kept.iter().map(|at| parts.memory[*at]).chain([generation]).collect();
        parts.state = Some(generation);
        Ok(Reply::Saved { parts: parts.clone() })
    }

    fn change_disk<T>(&mut self, change: impl FnOnce(&mut Disk) -> Result<T, disk::Error>) -> Result<T> {
        let (mut change, mut outcome) = (Some(change), None);
        self.machine.with_disk(&mut |disk| outcome = change.take().map(|change| change(disk)));
        outcome.expect("the disk was lent").map_err(|error| Error::new("save the disk", error.to_string()))
    }
}
