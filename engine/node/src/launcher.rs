//! The container backend, as a shard sees it: a launcher to ask, and a process to end.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Containers;
use dsec_container::launcher::Launched;
use dsec_linux::channel::Channel;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use tokio::sync::Mutex;
use tracing::warn;

use crate::node::Settings;
use crate::runtime::{Watched, offload};
use crate::shard::Shard;

pub use dsec_container::launcher::{Role, Spec};

/// A launch takes milliseconds. A launcher that takes this long is replaced.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Launches wait their turn at the lock, in order.
#[derive(Debug)]
pub struct Launcher(Mutex<Process>);

impl Launcher {
    pub async fn start(site: &Containers) -> Result<Self> {
        Ok(Self(Mutex::new(Process::start(site).await?)))
    }

    pub fn is_idle(&self) -> bool {
        self.0.try_lock().is_ok()
    }
}

#[derive(Debug)]
struct Process {
    child: Child,
    channel: Watched<Channel>,
}

impl Process {
    async fn start(site: &Containers) -> Result<Self> {
        let (child, channel) =
            offload(|| crate::start_process("/proc/self/exe", "launcher")).await.map_err(failed)?;
        let process = Self { child, channel: Watched::new(channel) };
        process.channel.get().send(site, &[]).map_err(failed)?;
        process.answer().await.map(|_| process)
    }

    async fn answer(&self) -> Result<Launched> {
        self.channel.ready_to_read().await.map_err(failed)?;
        Ok(self.channel.get().receive().map_err(failed)?.0)
    }

    async fn replace(&mut self, site: &Containers) -> Result<()> {
        warn!(pid = self.child.id(), "replacing a launcher");
        let _ = self.child.kill();
        let mut old = std::mem::replace(self, Self::start(site).await?).child;
        offload(move || old.wait()).await.map(drop).map_err(failed)
    }
}

#[derive(Debug, Default)]
pub struct Container {
    /// Whether the launcher was asked, and so may have made something.
    asked: bool,
    agent: Option<Agent>,
}

#[derive(Clone, Copy, Debug)]
enum Agent {
    /// Our child until we reap it, so the number cannot come to mean another process.
    Child(Pid),
    /// An earlier engine's, which someone else reaps. Its seat tells it from a later process of that number,
    /// where a pidfd would cost a second descriptor for each sandbox.
    Adopted { pid: Pid, seat: u32 },
}

impl Container {
    pub fn adopted(pid: Pid, seat: u32) -> Self {
        Self { asked: true, agent: Some(Agent::Adopted { pid, seat }) }
    }

    /// Gives the socket to the agent at once, and the rest of the launch, which must be awaited for its pid.
    /// While it waits for its turn, it gives way to `unwanted`.
    pub async fn launch(
        &mut self,
        shard: &Shard,
        spec: &Spec,
        unwanted: impl Future<Output = &Fault>,
    ) -> Result<(Watched<UnixStream>, impl Future<Output = Result<Pid>>)> {
        let site = &shard.settings.site;
        let mut launcher =
            future::or(async { Err(unwanted.await.clone()) }, async { Ok(shard.launcher.0.lock().await) })
                .await?;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let ask = |launcher: &Process| launcher.channel.get().send(spec, &[theirs.as_fd()]).map_err(failed);
        if ask(&launcher).is_err() {
            launcher.replace(site).await?;
            ask(&launcher)?;
        }
        self.asked = true;
        Ok((Watched::new(ours), async move { self.hear_outcome(shard, &mut launcher).await }))
    }

    async fn hear_outcome(&mut self, shard: &Shard, launcher: &mut Process) -> Result<Pid> {
        let site = &shard.settings.site;
        let answer = shard.timer.before(shard.timer.now() + LAUNCH_TIMEOUT, launcher.answer()).await;
        let launched = match answer.unwrap_or_else(|| Err(failed("it did not answer"))) {
            Ok(launched) => launched,
            Err(fault) => return launcher.replace(site).await.and(Err(fault)),
        };
        self.agent = launched.pid.and_then(Pid::from_raw).map(Agent::Child);
        let error = match (self.agent, launched.error) {
            (Some(Agent::Child(pid)), None) => return Ok(pid),
            (_, error) => error.unwrap_or_default(),
        };
        warn!(error, "a launch failed");
        shard
            .disk
            .check_now(site)
            .and(Err(Fault::new(Code::Unavailable, format!("the container did not start: {error}"))))
    }

    pub async fn remove(self, settings: &Arc<Settings>, id: String) -> Result<()> {
        let process = match self.agent {
            Some(Agent::Child(pid)) => {
                rustix::process::kill_process(pid, Signal::KILL).map_err(Fault::internal)?;
                rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()
            }
            Some(Agent::Adopted { pid, seat }) => settings.site.kill_adopted(pid, seat),
            None => None,
        };
        if let Some(process) = process {
            // The first process of a namespace ends only after all the others have.
            Watched::new(process).ready_to_read().await.map_err(Fault::internal)?;
        }
        if !self.asked {
            return Ok(());
        }
        let settings = settings.clone();
        offload(move || {
            if let Some(Agent::Child(agent)) = self.agent {
                rustix::process::waitpid(Some(agent), WaitOptions::empty()).map_err(Fault::internal)?;
            }
            settings.site.remove_container(&id).map_err(Fault::internal)
        })
        .await
    }
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the launcher failed: {cause}"))
}
