//! The time that a sandbox's commands spend frozen, which their timeouts do not allow for.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Mutex;

use crate::timer::Timer;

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

    /// Runs `change` while no freeze is under way, and does not count its time.
    pub async fn between<T>(&self, change: impl Future<Output = T>) -> T {
        let _turn = self.turn.lock().await;
        change.await
    }

    pub fn total(&self, timer: &Timer) -> Duration {
        self.before.get() + self.since.get().map_or(Duration::ZERO, |since| timer.now() - since)
    }
}
