//! What containers use, and how one gives that up while it is paused or idle. All of it blocks.

use std::time::Duration;

use dsec_linux::Result;
use dsec_linux::cgroup::Precedence;

use crate::{Containers, Usage};

pub use dsec_linux::cgroup::Memory;

/// Processes stop within microseconds, unless they are waiting for a disk or a layer.
pub(crate) const FREEZE_TIMEOUT: Duration = Duration::from_millis(250);

impl Containers {
    /// Reads four small files that the kernel makes up.
    pub fn usage(&self, id: &str) -> Result<Usage> {
        self.cgroups.usage(id)
    }

    /// What the whole node has left.
    pub fn measure_memory(&self) -> Result<Memory> {
        self.cgroups.measure_memory()
    }

    /// Puts the caller, and all that it starts, ahead of the containers for the CPU.
    pub fn take_precedence(&self) -> Result<Precedence> {
        self.cgroups.take_precedence()
    }

    /// It must take turns with [`Self::thaw`] and with snapshots.
    pub fn freeze(&self, id: &str) -> Result<()> {
        self.cgroups.freeze_sandbox(id, FREEZE_TIMEOUT).map(dsec_linux::cgroup::Frozen::keep)
    }

    pub fn thaw(&self, id: &str) -> Result<()> {
        self.cgroups.thaw_sandbox(id)
    }

    /// Gives the memory that it held before and after. It may take minutes, and ends soon after it is unwanted.
    pub fn reclaim(&self, id: &str, is_wanted: impl Fn() -> bool) -> Result<(u64, u64)> {
        self.cgroups.reclaim(id, is_wanted)
    }

    /// Reads its memory back from swap, unless that would leave the node with less than `reserve_bytes`.
    /// What stays there comes back as it is touched.
    pub fn prefetch(&self, id: &str, reserve_bytes: u64, is_wanted: impl Fn() -> bool) -> Result<()> {
        if self.usage(id)?.swap_bytes > 0 {
            let has_room =
                || self.measure_memory().is_ok_and(|memory| memory.available_bytes > reserve_bytes);
            self.cgroups.prefetch(id, || is_wanted() && has_room());
        }
        Ok(())
    }

    /// Undoes whatever an engine was killed in the middle of. Gives whether it has anything in swap.
    pub fn settle(&self, id: &str, is_paused: bool) -> Result<bool> {
        self.cgroups.forbid_swap(id)?;
        if is_paused { self.freeze(id) } else { self.thaw(id) }?;
        Ok(dsec_linux::swap::total_bytes() > 0 && self.usage(id)?.swap_bytes > 0)
    }
}
