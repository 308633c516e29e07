//! The time that a caller allows for its call to start.

use std::time::Duration;

use dsec_proto::link::Call;
use dsec_proto::schema::Protocol;
use dsec_proto::{Code, Fault, Result};

use crate::timer::Timer;

#[derive(Debug)]
pub struct Deadline<'a, S: Protocol> {
    timer: &'a Timer,
    call: &'a Call<S>,
    at: Duration,
    timeout: Duration,
}

impl<'a, S: Protocol> Deadline<'a, S> {
    pub fn new(timer: &'a Timer, call: &'a Call<S>, timeout: Duration) -> Self {
        Self { timer, call, at: timer.now() + timeout, timeout }
    }

    /// Waits for `step` for as long as the caller does.
    pub async fn wait<T>(&self, step: impl Future<Output = Result<T>>, why_late: &str) -> Result<T> {
        self.timer.before(self.at, self.call.unless_failed(step)).await.unwrap_or_else(|| {
            let message =
                format!("the call did not start within its queue_timeout of {:?}: {why_late}", self.timeout);
            Err(Fault::new(Code::Overloaded, message))
        })
    }

    /// Never zero, so that it is a valid timeout.
    pub fn left(&self) -> Duration {
        self.at.saturating_sub(self.timer.now()).max(Duration::from_micros(1))
    }
}
