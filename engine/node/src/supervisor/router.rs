//! The router's process. The supervisor holds its socket, and starts it only once an engine has connected there, so a
//! node that has no use for a network runs none. It outlives engines and upgrades, since connections end with it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use dsec_container::Containers;
use dsec_linux::cgroup::Tree;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use dsec_network::control;
use rustix::process::{Pid, WaitStatus};
use serde::de::IgnoredAny;
use tracing::{error, info};

use super::child::{Build, Child, is_readable_within};
use crate::interface::ROUTER;

/// A router that keeps dying is started no more often than this.
const RESTART_PERIOD: Duration = Duration::from_millis(250);

/// The supervisor's side.
pub(super) struct Router {
    listener: OwnedFd,
    process: Option<Child>,
    next_start: Instant,
}

impl Router {
    pub fn bind(containers: &Containers) -> Result<Self> {
        Ok(Self {
            listener: control::listen(&containers.router_socket())?,
            process: None,
            next_start: Instant::now(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    /// What to wait for before calling [`Self::start_if_wanted`]: a descriptor that is readable, or a time.
    pub fn wake_on(&self) -> (Option<BorrowedFd<'_>>, Option<Instant>) {
        match self.process {
            Some(_) => (None, None),
            None if Instant::now() < self.next_start => (None, Some(self.next_start)),
            None => (Some(self.listener.as_fd()), None),
        }
    }

    pub fn start_if_wanted(&mut self, build: &Build, cgroups: &Tree) {
        if !self.wake_on().0.is_some_and(|listener| is_readable_within(listener, Duration::ZERO)) {
            return;
        }
        self.next_start = Instant::now() + RESTART_PERIOD;
        let start = || {
            let process = Child::start(build, ROUTER, cgroups)?;
            process.channel.send(&(), &[self.listener.as_fd()]).step("hand the router its socket")?;
            Ok::<_, Error>(process)
        };
        self.process = start().inspect_err(|error| error!(%error, "cannot start the router")).ok();
    }

    /// Hears that one of the supervisor's children has ended, and says whether it was the router.
    pub fn reaped(&mut self, pid: Pid, status: WaitStatus) -> bool {
        let was_ours = self.process.take_if(|process| process.pid == pid).is_some();
        if was_ours {
            error!(code = status.exit_status(), signal = status.terminating_signal(), "the router died");
        }
        was_ours
    }

    pub fn stop(&mut self) -> Result<()> {
        self.process.take().map_or(Ok(()), Child::stop)
    }
}

/// The router's side.
pub fn run() -> Result<()> {
    rustix::thread::set_name(c"dsec-router").step("name the router")?;
    crate::interface::check()?;
    let received = Channel::from_stdin().and_then(|supervisor| supervisor.receive::<IgnoredAny>());
    let listener = received.step("hear from the supervisor")?.1.pop();
    let listener = listener.ok_or_else(|| Error::new("start the router", "it has too few descriptors"))?;
    let _flush_on_exit = crate::logging::init_lossy();
    info!("routing");
    dsec_network::run(listener)
}
