//! Whether a command reached its timeout because work of a higher class had every core.

use std::cell::Cell;
use std::time::Duration;

use dsec_linux::cgroup::CpuTimes;
use dsec_proto::{Code, Fault, Result};

use super::Sandbox;

/// The kernel averages waiting over the cores, so it counts only a part for a process that moves between them.
const WAITING_SHARE: f64 = 0.2;

/// Any busy host keeps a process waiting for a while.
const ORDINARY_WAITING: Duration = Duration::from_millis(500);

/// Of a core. Endless loops that merely crowd each other get more, and their timeouts must stay results.
const STARVED_SHARE: f64 = 0.02;

/// Holds the first of two measurements, and when it was taken.
#[derive(Debug, Default)]
pub struct Starvation(Cell<Option<(Duration, CpuTimes)>>);

impl Starvation {
    /// It reads two files, so it is for a command that has run for a while.
    pub fn begin(&self, sandbox: &Sandbox) {
        self.0.set(measure(sandbox));
    }

    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(((start, before), (end, after))) = self.0.get().zip(measure(sandbox)) else {
            return Ok(());
        };
        let time = end - start;
        let (used, waited) =
            (after.used.saturating_sub(before.used), after.waited.saturating_sub(before.waited));
        // The kernel also counts the time that a sandbox's own limit holds it back as waiting.
        let starved_share = STARVED_SHARE.min(sandbox.context.about.spec.cpu_cores_limit / 4.0);
        if waited > time.mul_f64(WAITING_SHARE).max(ORDINARY_WAITING) && used < time.mul_f64(starved_share) {
            let message =
                format!("the command reached its timeout, but had no core to run on for {waited:.0?}");
            return Err(Fault::new(Code::Unavailable, message));
        }
        Ok(())
    }
}

fn measure(sandbox: &Sandbox) -> Option<(Duration, CpuTimes)> {
    Some((sandbox.context.timer().now(), sandbox.instance.cpu_times()?))
}
