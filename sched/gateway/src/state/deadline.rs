//! The time that a caller allows for new work.

use std::time::Duration;

use dsec_proto::{Call, Code, Fault, Result, project};
use tokio::time::{Instant, timeout_at};

#[derive(Clone, Copy, Debug)]
pub struct Deadline<'a> {
    pub call: &'a Call,
    pub timeout: Duration,
    end: Instant,
}

impl<'a> Deadline<'a> {
    pub fn new(call: &'a Call, timeout: Duration) -> Self {
        Self { call, timeout, end: Instant::now() + timeout }
    }

    pub fn project(&self) -> &str {
        self.call.project.as_deref().unwrap_or(project::DEFAULT)
    }

    pub fn left(&self) -> Duration {
        self.end - Instant::now()
    }

    pub async fn wait<T>(&self, step: impl Future<Output = Result<T>>, why_late: &str) -> Result<T> {
        timeout_at(self.end, self.call.unless_failed(step)).await.unwrap_or_else(|_| Err(self.late(why_late)))
    }

    pub fn late(&self, why: &str) -> Fault {
        Fault::new(Code::Overloaded, format!("no sandbox within the timeout of {:?}: {why}", self.timeout))
    }

    /// What is left, for the node. It is the caller's own figure unless much of that has passed, so that faults name it.
    pub fn for_node_s(&self) -> f64 {
        let has_shrunk = self.timeout - self.left() > (self.timeout / 100).max(Duration::from_millis(10));
        if has_shrunk { self.left().as_secs_f64().max(0.001) } else { self.timeout.as_secs_f64() }
    }
}
