//! The time for which the platform has kept a sandbox's processes still, in pauses and for snapshots.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Notify;

use crate::timer::Timer;

#[derive(Debug)]
pub struct Stillness {
    timer: Timer,
    is_paused: Cell<bool>,
    snapshots: Cell<u32>,
    since: Cell<Option<Duration>>,
    before: Cell<Duration>,
    ended: Notify,
}

impl Stillness {
    pub fn new(timer: Timer) -> Self {
        let (is_paused, snapshots, since, before, ended) = Default::default();
        Self { timer, is_paused, snapshots, since, before, ended }
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.is_paused.set(is_paused);
        self.update();
    }

    /// `snapshot` must be awaited to its end.
    pub async fn during<T>(&self, snapshot: impl Future<Output = T>) -> T {
        self.begin_snapshot();
        let outcome = snapshot.await;
        self.end_snapshot();
        outcome
    }

    pub fn begin_snapshot(&self) {
        self.snapshots.update(|count| count + 1);
        self.update();
    }

    pub fn end_snapshot(&self) {
        self.snapshots.update(|count| count - 1);
        self.update();
    }

    pub fn total(&self) -> Duration {
        self.before.get() + self.since.get().map_or(Duration::ZERO, |since| self.timer.now() - since)
    }

    /// A clock that stands still with the sandbox.
    pub fn running_time(&self) -> Duration {
        self.since.get().unwrap_or_else(|| self.timer.now()) - self.before.get()
    }

    pub fn is_still(&self) -> bool {
        self.since.get().is_some()
    }

    pub async fn until_running(&self) {
        while self.since.get().is_some() {
            self.ended.notified().await;
        }
    }

    /// Waits for `time` to pass on that clock.
    pub async fn sleep(&self, time: Duration) {
        let end = self.running_time() + time;
        while let Some(left) = end.checked_sub(self.running_time()).filter(|left| !left.is_zero()) {
            self.timer.sleep(left).await;
            self.until_running().await;
        }
    }

    fn update(&self) {
        if self.is_paused.get() || self.snapshots.get() > 0 {
            self.since.update(|since| since.or(Some(self.timer.now())));
        } else {
            self.before.set(self.total());
            self.since.set(None);
            self.ended.notify_waiters();
        }
    }
}
