//! The agent in its other role: the first process of a container that forks a container for each function call.
//!
//! ```text
//! fork server ─┬─ zygote ───────────── fork ──────────┐     the image's Python, with modules loaded
//!              ├─ call's init ─▶ compiler, program    ▼
//!              └─ call's init ············▶ a copy of the zygote
//! ```
//!
//! A call container has its own pid, mount, network and IPC namespaces and a new writable layer, and its
//! init talks to the engine directly. No call's data passes through the fork server or the zygote.

mod call;
mod folder;
mod frames;
mod mounts;
mod network;
mod segments;
mod step;
mod zygote;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use dsec_linux::channel::Channel;
use dsec_linux::namespace::Kinds;
use dsec_linux::process::{Fork, SingleThreaded};
use dsec_linux::reap::{Reaped, reap};
use dsec_linux::seccomp::Policy;
use dsec_linux::signal::Signals;
use dsec_proto::guest::{Body, Setup};
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use dsec_sandbox::rootfs::GPU_DRIVER;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use crate::user::User;
use frames::Frames;
use network::{Network, Networks};
use zygote::Zygote;

/// What every call container inherits.
#[derive(Debug)]
struct ForkServer {
    alone: SingleThreaded,
    defaults: Setup,
    user: User,
    /// Readable when a child has ended. In a call container, it reports the children there.
    deaths: Signals,
    zygote: Option<Zygote>,
    has_gpu_driver: bool,
}

/// Serves the engine until it hangs up. `descriptors` lead to the engine and to the launcher.
pub fn run(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [engine, launcher] =
        descriptors.try_into().map_err(|_| Fault::internal("expected two descriptors"))?;
    rustix::thread::set_name(c"dsec-nursery").map_err(Fault::internal)?;
    let mut engine = Frames::new(engine);
    let server = ForkServer::set_up(alone, &mut engine, launcher);
    engine.send(server.as_ref().map_or_else(|fault| fault.clone().into(), |_| Body::from(Done {})))?;
    engine.flush()?;
    server?.fork_calls(&OwnedFd::from(engine).into())
}

impl ForkServer {
    fn set_up(alone: SingleThreaded, engine: &mut Frames, launcher: OwnedFd) -> Result<Self> {
        let deaths = Signals::capture(&[Signal::CHILD]).map_err(Fault::internal)?;
        Policy::default().install().map_err(Fault::internal)?;
        let (_, cgroups) = crate::container::take_over(launcher).map_err(Fault::internal)?;
        let defaults = Setup { workdir: Some(folder::PATH.into()), ..engine.receive()?.try_into()? };
        let user = User::find(defaults.user.as_deref())?;
        let zygote = match engine.receive()? {
            Body::Preload(preload) => Zygote::start(alone, &cgroups, &defaults, &user, &preload, engine)?,
            _ => None,
        };
        // Only now, since after this it can no longer use its cgroups.
        mounts::set_up_server(&user).map_err(unavailable)?;
        Ok(Self { alone, defaults, user, deaths, zygote, has_gpu_driver: Path::new(GPU_DRIVER).exists() })
    }

    /// Each message from the engine holds the descriptors for one call, of which the first is its socket.
    fn fork_calls(&self, engine: &Channel) -> Result<()> {
        // A socket stays open until its container is reaped, so its end tells the engine that nothing is left.
        let mut calls = HashMap::<Pid, (OwnedFd, Network)>::new();
        let mut networks = Networks::default();
        loop {
            let mut watched = [PollFd::new(&self.deaths, PollFlags::IN), PollFd::new(engine, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None)).map_err(Fault::internal)?;
            let [has_deaths, has_request] = watched.map(|fd| !fd.revents().is_empty());
            if has_deaths {
                for Reaped { pid, .. } in self.reap() {
                    if self.zygote.as_ref().is_some_and(|zygote| zygote.pid == pid) {
                        return Err(unavailable("the preloaded interpreter ended"));
                    }
                    if let Some((_socket, network)) = calls.remove(&pid) {
                        networks.give_back(network);
                    }
                }
            }
            if has_request {
                let mut handed = engine.receive_descriptors().map_err(Fault::internal)?.into_iter();
                // A socket that is dropped here tells the engine that its call container failed.
                let Some(socket) = handed.next() else { continue };
                let Ok(network) = networks.enter_next() else { continue };
                let namespaces = Kinds::NEWPID | Kinds::NEWNS | Kinds::NEWIPC;
                let forked = self.alone.fork(Fork { namespaces, ..Fork::PLAIN }, |_| {
                    calls.clear();
                    networks = Networks::default();
                    socket.try_clone().map_or(1, |socket| call::serve(self, Frames::new(socket), handed))
                });
                calls.extend(forked.ok().map(|pid| (pid, (socket, network))));
            }
        }
    }

    /// The children that have ended. `deaths` must be readable.
    fn reap(&self) -> impl Iterator<Item = Reaped> {
        let _ = self.deaths.wait();
        std::iter::from_fn(|| reap(WaitOptions::NOHANG).ok().flatten())
    }
}

fn unavailable(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the node could not run the function call: {cause}"))
}
