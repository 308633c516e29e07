//! Collects every process that ends in the sandbox, and tells those who wait for one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dsec_linux::reap::{Reaped, Spent, reap};
use dsec_linux::signal::Signals;
use dsec_linux::spawn::Spawn;
use dsec_proto::{Fault, Result};
use rustix::process::{Pid, Signal, WaitOptions};
use tokio::sync::SetOnce;

use crate::pipe::Pipe;
use crate::process::{KILL_TIMEOUT, Kind};

/// Processes that are killed one by one can fork faster than that.
const SPARE_HELPERS_FOR: Duration = Duration::from_secs(2);

/// A spawn takes under a millisecond, unless the store stalls or the workload has stopped it.
const SPAWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Set at the moment that a process is reaped. Until then its pid cannot be reused.
pub type Ending = Rc<SetOnce<Reaped>>;

#[derive(Debug)]
pub struct Reaper {
    signals: Pipe,
    watched: RefCell<HashMap<Pid, (Kind, Ending)>>,
    /// Each until its memory can be freed. Its ending moves to `watched` once its pid is known.
    spawns: RefCell<Vec<(Rc<Spawn>, Option<Ending>)>>,
}

impl Reaper {
    pub fn new() -> Result<Self> {
        let signals = Signals::capture(&[Signal::CHILD]).map_err(Fault::internal)?;
        let signals = Pipe::new(signals.into()).map_err(Fault::internal)?;
        Ok(Self { signals, watched: RefCell::default(), spawns: RefCell::default() })
    }

    /// Call it straight after the fork, with no `await` between.
    pub fn watch(&self, child: Pid, kind: Kind, ending: Ending) {
        self.watched.borrow_mut().insert(child, (kind, ending));
    }

    /// The same for a command. If it gets no process, its ending is a failure.
    pub fn watch_spawn(&self, spawn: Rc<Spawn>, ending: Ending) {
        self.note_births();
        self.spawns.borrow_mut().push((spawn, Some(ending)));
    }

    /// Those whose threads are still there.
    pub fn spawns_under_way(&self) -> Vec<Rc<Spawn>> {
        self.spawns
            .borrow()
            .iter()
            .map(|(spawn, _)| spawn)
            .filter(|spawn| !spawn.is_over())
            .cloned()
            .collect()
    }

    /// Returns once those are over, or are held up.
    pub async fn await_spawns(&self) {
        let (start, spawns) = (Instant::now(), self.spawns_under_way());
        while !spawns.iter().all(|spawn| spawn.is_over()) && start.elapsed() < SPAWN_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn note_births(&self) {
        self.spawns.borrow_mut().retain_mut(|(spawn, ending)| {
            if let Some(child) = spawn.child()
                && let Some(ending) = ending.take()
            {
                let status = ExitStatus::from_raw(libc::SIGKILL);
                match child {
                    Ok(pid) => self.watch(pid, Kind::Command, ending),
                    Err(_) => _ = ending.set(Reaped { pid: Pid::INIT, status, spent: Spent::default() }),
                }
            }
            ending.is_some() || !spawn.is_over()
        });
    }

    /// Whether any process is left that is neither the agent nor a helper.
    pub fn has_processes(&self) -> bool {
        others().any(|pid| !self.is_helper(pid))
    }

    pub fn has_helpers(&self) -> bool {
        self.watched.borrow().values().any(|(kind, _)| *kind == Kind::Helper)
    }

    fn is_helper(&self, pid: Pid) -> bool {
        matches!(self.watched.borrow().get(&pid), Some((Kind::Helper, _)))
    }

    /// Returns once they have gone, so that none changes a file or holds a port afterwards.
    pub async fn kill_all_but_helpers(&self) {
        let start = Instant::now();
        while start.elapsed() < KILL_TIMEOUT {
            let (helpers, others): (Vec<_>, Vec<_>) = others().partition(|pid| self.is_helper(*pid));
            if helpers.is_empty() || start.elapsed() > SPARE_HELPERS_FOR {
                // SAFETY: the call takes numbers. It reaches every process of this namespace but the caller.
                if unsafe { libc::kill(-1, libc::SIGKILL) } != 0 {
                    return;
                }
            } else if others.is_empty() {
                return;
            }
            others.into_iter().for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub async fn run(&self) -> Result<()> {
        loop {
            self.signals
                .read_at_most(2 * size_of::<libc::signalfd_siginfo>())
                .await
                .map_err(Fault::internal)?;
            self.note_births();
            while let Ok(Some(reaped @ Reaped { pid, status, .. })) =
                reap(WaitOptions::NOHANG | WaitOptions::UNTRACED)
            {
                self.note_births();
                let mut watched = self.watched.borrow_mut();
                if status.stopped_signal().is_some() {
                    // A file call has no timeout, so a helper that a command has stopped would hang it for ever.
                    if let Some((Kind::Helper, _)) = watched.get(&pid) {
                        let _ = rustix::process::kill_process(pid, Signal::KILL);
                    }
                } else if let Some((_, ending)) = watched.remove(&pid) {
                    ending.set(reaped).map_err(Fault::internal)?;
                }
            }
        }
    }
}

/// Every process of the sandbox but the agent.
fn others() -> impl Iterator<Item = Pid> {
    let names = std::fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?)).filter(|pid| !pid.is_init())
}
