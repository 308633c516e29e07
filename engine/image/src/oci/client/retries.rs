//! When a request is tried again. A registry's wish for a pause holds for every pull of the process.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::Failure;

/// In a row, with no new byte between them.
const MAX_TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// How long a request waits in all for a rate limit.
const MAX_THROTTLED: Duration = Duration::from_mins(2);

/// The requests that one rate limit is taken to cover. Docker Hub, for one, counts manifests and no blobs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RateLimit {
    pub host: String,
    pub has_credentials: bool,
    pub is_for_blobs: bool,
}

fn paused_until() -> MutexGuard<'static, BTreeMap<RateLimit, Instant>> {
    static PAUSES: Mutex<BTreeMap<RateLimit, Instant>> = Mutex::new(BTreeMap::new());
    PAUSES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The tries of one document or blob.
pub struct Retries {
    limit: RateLimit,
    /// Waiting for a rate limit moves it, but not past `last_deadline`.
    deadline: Instant,
    last_deadline: Instant,
    failures: u32,
    throttles: u32,
    throttled: Duration,
}

impl Retries {
    pub fn new(limit: RateLimit, timeout: Duration) -> Self {
        let deadline = Instant::now() + timeout;
        let last_deadline = deadline + MAX_THROTTLED;
        Self { limit, deadline, last_deadline, failures: 0, throttles: 0, throttled: Duration::ZERO }
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// `attempt` gets the deadline.
    pub fn run<T>(&mut self, mut attempt: impl FnMut(Instant) -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            self.wait_for_limit()?;
            match attempt(self.deadline) {
                Err(failure) => self.absorb(failure)?,
                done => return done,
            }
        }
    }

    /// Gives the failure back, unless another try is due.
    pub fn absorb(&mut self, failure: Failure) -> Result<(), Failure> {
        match failure {
            Failure::Transient(_) if self.failures + 1 < MAX_TRIES => {
                thread::sleep(with_jitter(backoff(self.failures)));
                self.failures += 1;
            }
            Failure::Throttled(wait) => {
                let (now, mut pauses) = (Instant::now(), paused_until());
                pauses.retain(|_, until| *until > now);
                let until = pauses.entry(self.limit.clone()).or_insert(now);
                *until = (*until).max(now + wait.unwrap_or_default().max(backoff(self.throttles)));
                self.throttles += 1;
            }
            failure => return Err(failure),
        }
        Ok(())
    }

    pub fn note_progress(&mut self) {
        (self.failures, self.throttles, self.throttled) = (0, 0, Duration::ZERO);
    }

    fn wait_for_limit(&mut self) -> Result<(), Failure> {
        let left = |limit: &RateLimit| paused_until().get(limit)?.checked_duration_since(Instant::now());
        while let Some(wait) = left(&self.limit) {
            if self.throttled + wait > MAX_THROTTLED || Instant::now() + wait > self.last_deadline {
                return Err(Failure::Throttled(Some(wait)));
            }
            let wait = with_jitter(wait);
            thread::sleep(wait);
            self.throttled += wait;
            self.deadline = self.last_deadline.min(self.deadline + wait);
        }
        Ok(())
    }
}

fn backoff(earlier: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(earlier)).min(MAX_PAUSE)
}

/// So that the nodes of a cluster do not all come back at once.
fn with_jitter(pause: Duration) -> Duration {
    pause.mul_f64(1.0 + fastrand::f64() / 4.0)
}
