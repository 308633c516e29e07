//! A shard's launcher, and the containers that it starts: for sandboxes, and for the fork servers of function calls.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Containers;
use dsec_container::launcher::{Launched, Spec};
use dsec_linux::channel::Channel;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::sync::Mutex;
use tracing::warn;

use crate::disk::Disk;
use crate::interface;
use crate::runtime::{Watched, offload};
use crate::timer::Timer;

/// A launch takes milliseconds. A launcher that takes this long is replaced.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Launcher {
    containers: Arc<Containers>,
    timer: Timer,
    disk: Rc<Disk>,
    /// Launches wait at the lock, in order.
    process: Mutex<Process>,
}

#[derive(Debug)]
struct Process {
    child: Child,
    channel: Watched<Channel>,
}

/// What may exist of one container. It must be given to [`Launcher::remove`].
#[derive(Debug, Default)]
pub struct Container(Cell<Progress>);

#[derive(Clone, Copy, Debug, Default)]
enum Progress {
    #[default]
    Nothing,
    /// The launcher was asked, and so may have made something.
    Asked,
    /// Its first process is our child until we reap it, so the number cannot come to mean another.
    Child(Pid),
    /// An earlier engine's, which someone else reaps. Its permit tells it from a later process of that number, where a
    /// pidfd would cost a second descriptor for each sandbox.
    Adopted { pid: Pid, permit: u32 },
}

impl Container {
    pub fn adopted(pid: Pid, permit: u32) -> Self {
        Self(Progress::Adopted { pid, permit }.into())
    }

    /// For what is made of it ahead of its launch.
    pub fn expect_remains(&self) {
        self.0.set(Progress::Asked);
    }

    pub fn agent(&self) -> Option<Pid> {
        match self.0.get() {
            Progress::Child(pid) | Progress::Adopted { pid, .. } => Some(pid),
            Progress::Nothing | Progress::Asked => None,
        }
    }
}

impl Launcher {
    pub async fn start(containers: Arc<Containers>, timer: Timer, disk: Rc<Disk>) -> Result<Self> {
        Ok(Self { process: Mutex::new(Process::start(&containers).await?), containers, timer, disk })
    }

    pub fn is_idle(&self) -> bool {
        self.process.try_lock().is_ok()
    }

    /// Gives the socket to the agent at once, and the rest of the launch, which must be awaited for its pid.
    /// `others` are the containers that [`Spec`] names for a service. While it waits for the launcher, it gives way to `unwanted`.
    pub async fn launch(
        &self,
        container: &Container,
        spec: &Spec,
        others: &[OwnedFd],
        unwanted: impl Future<Output = &Fault>,
    ) -> Result<(Watched<UnixStream>, impl Future<Output = Result<Pid>>)> {
        let mut process =
            future::or(async { Err(unwanted.await.clone()) }, async { Ok(self.process.lock().await) })
                .await?;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let descriptors: Vec<_> =
            [theirs.as_fd()].into_iter().chain(others.iter().map(AsFd::as_fd)).collect();
        let ask = |process: &Process| process.channel.get().send(spec, &descriptors).map_err(failed);
        if ask(&process).is_err() {
            process.replace(&self.containers).await?;
            ask(&process)?;
        }
        container.0.set(Progress::Asked);
        Ok((Watched::new(ours), async move { self.hear_outcome(container, &mut process).await }))
    }

    async fn hear_outcome(&self, container: &Container, process: &mut Process) -> Result<Pid> {
        let answer = self.timer.before(self.timer.now() + LAUNCH_TIMEOUT, process.answer()).await;
        let launched = match answer.unwrap_or_else(|| Err(failed("it did not answer"))) {
            Ok(launched) => launched,
            Err(fault) => return process.replace(&self.containers).await.and(Err(fault)),
        };
        let pid = launched.pid.and_then(Pid::from_raw).inspect(|pid| container.0.set(Progress::Child(*pid)));
        let error = match (pid, launched.error) {
            (Some(pid), None) => return Ok(pid),
            (_, error) => error.unwrap_or_default(),
        };
        warn!(error, "a launch failed");
        self.disk
            .check_now()
            .and(Err(Fault::new(Code::Unavailable, format!("the container did not start: {error}"))))
    }

    /// For a container whose first process has ended, and been replaced by a restored one.
    pub async fn replace_agent(&self, container: &Container, pid: Pid, permit: u32) -> Result<()> {
        let Progress::Child(first) = container.0.replace(Progress::Adopted { pid, permit }) else {
            return Ok(());
        };
        offload(move || rustix::process::waitpid(Some(first), WaitOptions::empty()))
            .await
            .map(drop)
            .map_err(Fault::internal)
    }

    /// A pidfd of its first process.
    pub fn open(&self, container: &Container) -> Option<OwnedFd> {
        match container.0.get() {
            Progress::Child(pid) => rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok(),
            Progress::Adopted { pid, permit } => self.containers.open_adopted(pid, permit),
            Progress::Nothing | Progress::Asked => None,
        }
    }

    pub async fn remove(&self, container: &Container, name: String) -> Result<()> {
        let (first, progress) = (self.open(container), container.0.take());
        match progress {
            Progress::Nothing => return Ok(()),
            Progress::Asked => {}
            Progress::Child(pid) => {
                rustix::process::kill_process(pid, Signal::KILL).map_err(Fault::internal)?
            }
            Progress::Adopted { .. } => {
                first.iter().for_each(|it| _ = rustix::process::pidfd_send_signal(it, Signal::KILL))
            }
        }
        if let Some(first) = first {
            // The first process of a namespace ends only after all the others have.
            Watched::new(first).ready_to_read().await.map_err(Fault::internal)?;
        }
        let containers = self.containers.clone();
        offload(move || {
            if let Progress::Child(pid) = progress {
                rustix::process::waitpid(Some(pid), WaitOptions::empty()).map_err(Fault::internal)?;
            }
            containers.remove_container(&name).map_err(Fault::internal)
        })
        .await
    }
}

impl Process {
    async fn start(containers: &Containers) -> Result<Self> {
        let (child, channel) =
            offload(|| interface::start("/proc/self/exe", "launcher")).await.map_err(failed)?;
        let process = Self { child, channel: Watched::new(channel) };
        process.channel.get().send(containers, &[]).map_err(failed)?;
        process.answer().await.map(|_| process)
    }

    async fn answer(&self) -> Result<Launched> {
        self.channel.ready_to_read().await.map_err(failed)?;
        Ok(self.channel.get().receive().map_err(failed)?.0)
    }

    async fn replace(&mut self, containers: &Containers) -> Result<()> {
        warn!(pid = self.child.id(), "replacing a launcher");
        let _ = self.child.kill();
        let mut old = std::mem::replace(self, Self::start(containers).await?).child;
        offload(move || old.wait()).await.map(drop).map_err(failed)
    }
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the launcher failed: {cause}"))
}
