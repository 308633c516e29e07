//! A shard's view of the scratch disk.

use std::cell::Cell;
use std::fmt;

use dsec_container::space::Reading;
use dsec_proto::{Code, Fault, Result};
use dsec_sched::disk::{Level, Space};

/// With less than this on the root's disk, a new sandbox might not be recorded.
const ROOT_FULL_BELOW_BYTES: u64 = 48 << 20;

pub struct Disk {
    size_bytes: u64,
    /// It does not block.
    gauge: Box<dyn Fn() -> dsec_linux::Result<Reading>>,
    times_seen_exhausted: Cell<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Mark(u64);

impl Disk {
    pub fn new(size_bytes: u64, gauge: impl Fn() -> dsec_linux::Result<Reading> + 'static) -> Self {
        Self { size_bytes, gauge: Box::new(gauge), times_seen_exhausted: Cell::new(0) }
    }

    pub fn look(&self) -> Result<Space> {
        self.read().map(|(space, _)| space)
    }

    /// Whether there is room for new work.
    pub fn check_now(&self) -> Result<()> {
        match self.read()? {
            (space, _) if space.level() > Level::Ample => Err(fault(space.level())),
            (_, ..ROOT_FULL_BELOW_BYTES) => {
                Err(Fault::new(Code::DiskFull, "the disk of the node's root is full"))
            }
            _ => Ok(()),
        }
    }

    pub fn mark(&self) -> Mark {
        Mark(self.times_seen_exhausted.get())
    }

    /// Whether no write can have failed, or been lost, since `mark`.
    pub fn check_since(&self, mark: Mark) -> Result<()> {
        let level = self.look()?.level();
        if self.times_seen_exhausted.get() > mark.0 { Err(fault(level)) } else { Ok(()) }
    }

    fn read(&self) -> Result<(Space, u64)> {
        let Reading { capacity_bytes, used_bytes, unwritten_bytes, host_free_bytes, has_failed } =
            (self.gauge)().map_err(Fault::internal)?;
        let space =
            Space { size_bytes: self.size_bytes, capacity_bytes, used_bytes, unwritten_bytes, has_failed };
        self.times_seen_exhausted.update(|times| times + u64::from(space.level() >= Level::Exhausted));
        Ok((space, host_free_bytes))
    }
}

pub fn fault(level: Level) -> Fault {
    let what = if level == Level::Failed { "has failed" } else { "is full" };
    Fault::new(Code::DiskFull, format!("the node's disk for sandboxes {what}"))
}

impl fmt::Debug for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Disk").field("size_bytes", &self.size_bytes).finish_non_exhaustive()
    }
}
