//! Whether the node's own disk was full while a call ran.
//!
//! A look at the end of the call would not do: by then a test suite has deleted its temporary files,
//! and a pipeline has hidden the failure from the exit code. Deleted blocks stay in use until the file
//! system's next commit, which is seconds away, so a look a few times a second sees them.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};

use crate::timer::Timer;

const PERIOD: Duration = Duration::from_millis(200);

pub struct Disk {
    /// It does not block.
    probe: Box<dyn Fn() -> dsec_linux::Result<bool>>,
    is_full: Cell<bool>,
    times_seen_full: Cell<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Mark(u64);

impl Disk {
    pub fn new(is_full: impl Fn() -> dsec_linux::Result<bool> + 'static) -> Self {
        Self { probe: Box::new(is_full), is_full: Cell::new(false), times_seen_full: Cell::new(0) }
    }

    pub async fn watch(&self, timer: &Timer) {
        loop {
            timer.sleep(PERIOD).await;
            let _ = self.check_now();
        }
    }

    pub fn check_now(&self) -> Result<()> {
        let is_full = (self.probe)().map_err(Fault::internal)?;
        self.is_full.set(is_full);
        self.times_seen_full.update(|times| times + u64::from(is_full));
        self.check_since(self.mark())
    }

    pub fn mark(&self) -> Mark {
        Mark(self.times_seen_full.get())
    }

    pub fn check_since(&self, mark: Mark) -> Result<()> {
        if self.is_full.get() || self.times_seen_full.get() > mark.0 {
            return Err(Fault::new(Code::DiskFull, "the node's disk for sandboxes is full"));
        }
        Ok(())
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Disk").field("is_full", &self.is_full).finish_non_exhaustive()
    }
}
