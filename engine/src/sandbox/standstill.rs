//! The time that a sandbox's commands spend frozen, which their timeouts do not allow for.

use std::cell::Cell;
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};
use tokio::sync::Mutex;

use crate::timer::Timer;

/// A command that lost less than this share of its time loses as much to any busy neighbour.
const NEGLIGIBLE_SHARE: f64 = 0.01;

#[derive(Debug, Default)]
pub struct Standstill {
    /// Freezes take turns, or the first to finish would thaw the sandbox under the other.
    turn: Mutex<()>,
    since: Cell<Option<Duration>>,
    before: Cell<Duration>,
}

impl Standstill {
    /// Runs `freeze`, which must be awaited to its end.
    pub async fn during<T>(&self, timer: &Timer, freeze: impl Future<Output = T>) -> T {
        let _turn = self.turn.lock().await;
        self.since.set(Some(timer.now()));
        let outcome = freeze.await;
        self.before.set(self.total(timer));
        self.since.set(None);
        outcome
    }

    pub fn total(&self, timer: &Timer) -> Duration {
        self.before.get() + self.since.get().map_or(Duration::ZERO, |since| timer.now() - since)
    }
}

/// Fails if a command that timed out may have done so because it was frozen.
pub fn check_timeout(timeout: Duration, frozen: Duration) -> Result<()> {
    if frozen <= timeout.mul_f64(NEGLIGIBLE_SHARE) {
        return Ok(());
    }
    let why = format!(
        "the command reached its timeout of {timeout:?}, but pack_diff had frozen it for {frozen:.0?}"
    );
    Err(Fault::new(Code::Unavailable, why))
}
