//! What the sandbox has been refused since the engine was last told.

use std::cell::{Cell, RefCell};
use std::time::SystemTime;

use dsec_linux::cgroup::Delegate;
use dsec_proto::message::{Refusal, RefusalKind};
use dsec_proto::tally::Tally;

const FULL_BELOW_BLOCKS: u64 = 32;

/// Each is a mount, so no command can make its path lead elsewhere.
const SPACES: [(&str, &str); 2] = [("shared_memory", "/dev/shm"), ("disk", "/")];

#[derive(Debug, Default)]
pub struct Refused {
    /// Its root's figures are those of its limit, as in a microVM. A container's are the node's.
    pub has_own_disk: Cell<bool>,
    tally: RefCell<Tally>,
    /// How many of each have been noted.
    memory_kills: Cell<u64>,
    refused_forks: Cell<u64>,
}

impl Refused {
    pub fn note_system_call(&self, name: &str) {
        self.tally.borrow_mut().note(RefusalKind::SystemCall, name, unix_s());
    }

    /// For a restored sandbox, whose cgroups have counted nothing yet.
    pub fn start_over(&self) {
        let _ = (self.tally.take(), self.memory_kills.take(), self.refused_forks.take());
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

fn unix_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
