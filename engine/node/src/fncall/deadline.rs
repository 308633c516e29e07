//! The time that a caller allows for its work to start.

use std::time::Duration;

use dsec_proto::{Call, Code, Fault, Result};

use super::Shard;

#[derive(Debug)]
pub struct Patience<'a> {
    shard: &'a Shard,
    call: &'a Call,
    deadline: Duration,
    pub timeout: Duration,
    /// Begins the fault, and ends in the name of the timeout.
    failure: &'static str,
}

impl<'a> Patience<'a> {
    pub fn new(shard: &'a Shard, call: &'a Call, timeout: Duration, failure: &'static str) -> Self {
        Self { shard, call, deadline: shard.timer.now() + timeout, timeout, failure }
    }

    /// Waits for `step` for as long as the caller does.
    pub async fn wait<T>(&self, step: impl Future<Output = Result<T>>, why_late: &str) -> Result<T> {
        self.shard.timer.before(self.deadline, self.call.unless_failed(step)).await.unwrap_or_else(|| {
            Err(Fault::new(Code::Overloaded, format!("{} of {:?}: {why_late}", self.failure, self.timeout)))
        })
    }

    /// Never zero, so that it is a valid timeout.
    pub fn left(&self) -> Duration {
        self.deadline.saturating_sub(self.shard.timer.now()).max(Duration::from_micros(1))
    }
}
