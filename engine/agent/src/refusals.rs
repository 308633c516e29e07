//! What the sandbox has been refused since the engine was last told.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use dsec_linux::cgroup::Delegate;
use dsec_linux::seccomp::Listener;
use dsec_proto::message::{Refusal, RefusalKind};
use dsec_proto::tally::Tally;
use dsec_proto::{Fault, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The agent is outside the sandbox's limits, so it answers no more reported calls than this before it rests.
/// Those that come meanwhile wait, asleep.
const BATCH: usize = 100;
const REST: Duration = Duration::from_millis(100);

const FULL_BELOW_BLOCKS: u64 = 32;

/// Each is a mount, so no command can make its path lead elsewhere.
const SPACES: [(&str, &str); 2] = [("shared_memory", "/dev/shm"), ("disk", "/")];

#[derive(Debug, Default)]
pub struct Refused {
    /// Its root's figures are those of its limit, as in a microVM. A container's are the node's.
    pub has_own_disk: Cell<bool>,
    tally: Rc<RefCell<Tally>>,
    /// How many of each have been noted.
    memory_kills: Cell<u64>,
    refused_forks: Cell<u64>,
}

impl Refused {
    /// Puts the agent, and all that it starts, under the system call filter.
    pub fn filter_system_calls(&self) -> Result<()> {
        let listener = Listener::install().map_err(Fault::internal)?;
        tokio::task::spawn_local(answer(listener, self.tally.clone()));
        Ok(())
    }

    /// Nothing counts the writes that fail for lack of room, so this looks for a cause when a command has failed.
    pub fn look_for_full_spaces(&self) {
        for (name, path) in &SPACES[..=usize::from(self.has_own_disk.get())] {
            if rustix::fs::statvfs(*path)
                .is_ok_and(|space| space.f_bavail < FULL_BELOW_BLOCKS || space.f_ffree == 0)
            {
                self.tally.borrow_mut().note(RefusalKind::Limit, name, unix_s());
            }
        }
    }

    /// `memory_kills` are all that the sandbox's own limit has caused.
    pub fn take(&self, cgroups: &Delegate, memory_kills: u64) -> Vec<Refusal> {
        let mut tally = self.tally.borrow_mut();
        let refused_forks = cgroups.refused_forks().unwrap_or_default();
        for (name, noted, total) in
            [("memory", &self.memory_kills, memory_kills), ("pids", &self.refused_forks, refused_forks)]
        {
            if total > noted.get() {
                tally.add(RefusalKind::Limit, name, total - noted.replace(total), unix_s());
            }
        }
        tally.take()
    }
}

async fn answer(listener: Listener, tally: Rc<RefCell<Tally>>) {
    loop {
        // It is watched only for a batch, or callers that interrupt themselves could wake the agent at will.
        // SAFETY: the descriptor is borrowed, so it stays open and the same.
        if let Ok(watched) = unsafe { AsyncFd::register_with_interest(listener.as_fd(), Interest::READABLE) }
        {
            for _ in 0..BATCH {
                let Ok(mut ready) = watched.readable().await else { break };
                if let Some(name) = listener.refuse_next() {
                    tally.borrow_mut().note(RefusalKind::SystemCall, name, unix_s());
                }
                if !listener.has_caller() {
                    ready.clear_ready();
                }
            }
        }
        tokio::time::sleep(REST).await;
    }
}

fn unix_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
