//! How far a connection's client has fallen behind. When something that all clients share runs short, this decides who
//! is dropped.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::Instant;

use super::limits::PACE_BYTES_PER_S;

tokio::task_local! {
    /// That of the connection which this task serves.
    pub(super) static CURRENT: Client;
}

#[derive(Clone, Debug, Default)]
pub struct Client(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    clock: Mutex<Clock>,
    dropped: SetOnce<()>,
}

/// It runs while the server waits for the client, and each byte that moves sets it back. So a trickle does not stop it.
#[derive(Debug, Default)]
struct Clock {
    lag: Duration,
    waits: usize,
    running_since: Option<Instant>,
}

/// The server waits for the client until this is dropped.
#[derive(Debug)]
pub struct Wait(Client);

impl Client {
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    pub async fn wait_for<T>(&self, step: impl Future<Output = T>) -> T {
        let _wait = self.wait();
        step.await
    }

    pub(super) fn wait(&self) -> Wait {
        let mut clock = self.clock();
        clock.waits += 1;
        clock.running_since.get_or_insert_with(Instant::now);
        Wait(self.clone())
    }

    /// Zero unless the server is waiting for it now.
    pub(super) fn lag(&self) -> Duration {
        let clock = self.clock();
        if clock.waits > 0 { clock.lag } else { Duration::ZERO }
    }

    pub(super) fn note_moved(&self, bytes: usize) {
        let mut clock = self.clock();
        clock.lag = clock.lag.saturating_sub(Duration::from_secs_f64(bytes as f64 / PACE_BYTES_PER_S));
    }

    pub(super) fn reset_lag(&self) {
        self.clock().lag = Duration::ZERO;
    }

    /// The same for all clones, and for no other client while one of those lives.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn drop_connection(&self) {
        let _ = self.0.dropped.set(());
    }

    pub(super) async fn dropped(&self) {
        self.0.dropped.wait().await;
    }

    /// Up to date.
    fn clock(&self) -> MutexGuard<'_, Clock> {
        let mut clock = self.0.clock.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(since) = clock.running_since {
            let now = Instant::now();
            (clock.lag, clock.running_since) = (clock.lag + (now - since), Some(now));
        }
        clock
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut clock = self.0.clock();
        clock.waits -= 1;
        if clock.waits == 0 {
            clock.running_since = None;
        }
    }
}
