//! Calls on sandboxes that exist.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Done, Pair, Stopped};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::Ending;
use futures_util::future::join_all;

use super::machine::FullGuest;
use super::verdict::Circumstances;
use super::{Sandbox, refusals};
use crate::shard::Shard;

const HANDOVER_PATIENCE: Duration = Duration::from_secs(5);

pub async fn list(shard: &Shard, call: &Call, labels: &[Pair]) -> Result<Done> {
    for sandbox in
        shard.sandboxes.matching(call, labels).iter().filter(|sandbox| !sandbox.epitaph.initialized())
    {
        call.send(sandbox.info()).await?;
    }
    Ok(Done {})
}

/// Answers once all of them are removed, those that were already on their way too.
pub async fn stop(shard: &Rc<Shard>, sandboxes: Vec<Rc<Sandbox>>) -> Stopped {
    // Just after a restart, an agent may have the only record of results that its client has had.
    let deadline = shard.timer.now() + HANDOVER_PATIENCE;
    for sandbox in sandboxes.iter().filter(|sandbox| shard.ledger.book().page(sandbox.id).is_some()) {
        let handover = async {
            let _ = sandbox.until_ready(shard).await;
            shard.flights.all_handed_over(shard, sandbox.id).await;
        };
        shard.timer.before(deadline, handover).await;
    }
    join_all(sandboxes.iter().map(|sandbox| refusals::collect(shard, sandbox))).await;
    let count = sandboxes.iter().map(|sandbox| u32::from(sandbox.end(Ending::Stopped, "was stopped"))).sum();
    for sandbox in sandboxes {
        sandbox.removed.wait().await;
    }
    Stopped { count }
}

/// Passes a call that is no command on to the agent, or to a full VM's monitor. The sandbox is not idle meanwhile.
pub async fn forward(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, call: &Call, request: Body) -> Result<Body> {
    let monitor = FullGuest::of(shard, sandbox).and_then(|guest| guest.link_for(&request));
    if monitor.is_none() && request.is_for_peripherals() {
        return Err(Fault::new(Code::Unsupported, "only a full VM has a screen, a keyboard and a console"));
    }
    // These are how a caller makes room in a sandbox that is at its limit of calls.
    let _busy = if matches!(request, Body::Signal(_) | Body::Resize(_) | Body::CloseSession(_)) {
        call.unless_failed(sandbox.wake(shard)).await.map(|()| None)?
    } else {
        Some(call.unless_failed(sandbox.begin_call(shard)).await?)
    };
    let circumstances = Circumstances::note(shard, sandbox, None);
    let link = monitor.cloned().unwrap_or_else(|| sandbox.agent());
    let relay = async { call.relay(&call.unless_failed(link.call(request)).await?).await };
    circumstances.judge(shard, sandbox, relay.await)
}
