//! The wall clock, less the time in which the sandbox was paused.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_lite::future;
use tokio::sync::Notify;

thread_local! {
    static STOPPED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
    /// How far the clock is behind the real one.
    static BEHIND: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

static RESTARTED: Notify = Notify::const_new();

pub fn now() -> Instant {
    STOPPED_AT.get().unwrap_or_else(Instant::now) - BEHIND.get()
}

pub fn is_stopped() -> bool {
    STOPPED_AT.get().is_some()
}

pub fn set_stopped(stopped: bool) {
    if stopped {
        STOPPED_AT.set(STOPPED_AT.get().or(Some(Instant::now())));
    } else if let Some(since) = STOPPED_AT.take() {
        BEHIND.set(BEHIND.get() + since.elapsed());
        RESTARTED.notify_waiters();
    }
}

pub async fn sleep_until(deadline: Instant) {
    while let Some(left) = deadline.checked_duration_since(now()) {
        match STOPPED_AT.get() {
            Some(_) => RESTARTED.notified().await,
            None => tokio::time::sleep(left).await,
        }
    }
}

/// What `work` gives, unless the deadline comes first.
pub async fn before<T>(deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
    let late = async {
        sleep_until(deadline).await;
        None
    };
    future::or(async { Some(work.await) }, late).await
}

/// The wall clock, which only records go by.
pub fn unix_s() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
