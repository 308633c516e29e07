//! A sandbox that is idle or paused.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::{Body, Call, Result};
use dsec_sched::Ending;
use tracing::info;

use super::Sandbox;
use crate::shard::Shard;
use crate::timer::Timer;

#[derive(Debug, Default)]
pub struct Rest {}

impl Rest {
    /// In all, under this engine.
    pub fn time_paused(&self, _timer: &Timer) -> Duration {
        Duration::ZERO
    }
}

/// Answers `Pause`, `Resume` and, for this shard's sandboxes, `PauseMatching`.
pub async fn answer(_shard: &Rc<Shard>, _call: &Call, request: Body) -> Result<Body> {
    Err(request.unexpected())
}

/// Comes before every call that needs the workload, with no wait between its end and the call's being counted.
/// It is dropped if the call is cancelled.
pub async fn wake(_shard: &Rc<Shard>, _sandbox: &Rc<Sandbox>) -> Result<()> {
    Ok(())
}

/// Comes after a launch, and before any call.
pub async fn launched(_shard: &Rc<Shard>, _sandbox: &Rc<Sandbox>) -> Result<()> {
    Ok(())
}

/// Comes at adoption, once the sandbox is running and its commands are counted, and before any call.
pub async fn restore(_shard: &Rc<Shard>, _sandbox: &Rc<Sandbox>, _paused_unix_s: Option<f64>) -> Result<()> {
    Ok(())
}

/// Ends the sandbox when its time to live has run out.
pub async fn expire(shard: &Shard, sandbox: &Sandbox) {
    let next_check = || sandbox.life.borrow().next_check(shard.timer.now());
    while let Some(time) = next_check() {
        shard.timer.sleep_until(time).await;
    }
    let ttl_s = sandbox.description.ttl_running_stop_s;
    sandbox.end(
        Ending::Expired,
        format_args!("was stopped after it was idle for its ttl_running_stop of {ttl_s} s"),
    );
    info!(sandbox = %sandbox.id, ttl_s, "expired");
}
