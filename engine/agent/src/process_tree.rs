//! A child of the agent, with all that it starts.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dsec_linux::reap::Spent;
use dsec_linux::{cgroup, thread};
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::sync::SetOnce;

use crate::clock;
use crate::process::{End, KILL_TIMEOUT, Kind, exhausted};
use crate::reaper::Ending;
use crate::runner::Runner;

/// Dropping it gives its cgroup back.
#[derive(Debug)]
pub struct Tree {
    runner: Rc<Runner>,
    pub kind: Kind,
    /// Of its first process.
    pub ending: Ending,
    /// A helper has none.
    pub cgroup: Option<cgroup::Command>,
    killed: SetOnce<Instant>,
    /// Just before that, since a killed process reaps no child.
    peak_rss_bytes: Cell<u64>,
}

impl Tree {
    /// As yet with no process.
    pub fn new(runner: &Rc<Runner>, kind: Kind) -> Result<Self> {
        let cgroups = kind.cgroups(runner)?;
        let spare = || (kind == Kind::Command).then(|| runner.spare_cgroup.take()).flatten();
        let acquire = || spare().map_or_else(|| cgroups.acquire(), Ok);
        Ok(Self {
            runner: runner.clone(),
            kind,
            ending: Ending::default(),
            cgroup: (kind != Kind::Helper).then(acquire).transpose().map_err(exhausted)?,
            killed: SetOnce::new(),
            peak_rss_bytes: Cell::new(0),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.ending.initialized()
    }

    /// `kill_first` is for the first process, which may not be in the cgroup yet.
    pub fn kill(&self, kill_first: impl FnOnce()) -> Result<()> {
        let Some(cgroup) = self.cgroup.as_ref().filter(|_| !self.has_ended()) else { return Ok(()) };
        if self.killed.set(clock::now()).is_ok() {
            self.peak_rss_bytes.set(thread::peak_rss_bytes(cgroup.processes().unwrap_or_default()));
        }
        kill_first();
        cgroup.kill().map_err(Fault::internal)
    }

    /// Kills what one that has ended has left running.
    pub fn kill_remains(&self) {
        if let Some(cgroup) = self.cgroup.as_ref().filter(|cgroup| !cgroup.is_empty().unwrap_or(false)) {
            let _ = (self.killed.set(clock::now()), cgroup.kill());
        }
    }

    pub async fn ended(&self) -> End {
        let reaped = async {
            self.ending.wait().await;
            if self.killed.initialized() {
                self.drained().await;
            }
        };
        // A debugger that is attached hears of the death before we do, and need never pass it on.
        future::or(reaped, self.drained()).await;
        let status = self.ending.get().map(|reaped| reaped.status);
        match status.and_then(|status| status.code()) {
            Some(code) => End::Code(code),
            None => End::Signal(status.and_then(|status| status.signal()).unwrap_or(libc::SIGKILL)),
        }
    }

    /// Waits until none of a killed tree is left to change a file after the result.
    async fn drained(&self) {
        let deadline = *self.killed.wait().await + KILL_TIMEOUT;
        let is_populated =
            || self.cgroup.as_ref().is_some_and(|cgroup| cgroup.is_empty().is_ok_and(|empty| !empty));
        while is_populated() && clock::now() < deadline {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn spent(&self) -> Spent {
        let reaped = self.ending.get().map(|reaped| reaped.spent).unwrap_or_default();
        let killed = self.cgroup.as_ref().filter(|_| self.killed.initialized());
        Spent {
            cpu: killed.and_then(|cgroup| cgroup.cpu_used().ok()).unwrap_or(reaped.cpu),
            max_rss_bytes: reaped.max_rss_bytes.max(self.peak_rss_bytes.get()),
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        if let Some(cgroup) = &self.cgroup
            && let Ok(cgroups) = self.kind.cgroups(&self.runner)
        {
            cgroups.release(cgroup, self.killed.initialized());
        }
    }
}
