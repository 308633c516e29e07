//! Calls on sandboxes that exist.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Done, Pair, Status, Stopped};
use dsec_proto::{Body, Call, Code, Result};
use dsec_sched::Ending;
use futures_lite::future;

use super::Sandbox;
use super::delays::Delays;
use crate::shard::Shard;

/// How long after a command's timeout its agent may stay silent before the sandbox counts as lost.
const AGENT_GRACE: Duration = Duration::from_secs(120);

pub async fn list(shard: &Shard, call: &Call, labels: &[Pair]) -> Result<Done> {
    for sandbox in shard.sandboxes.matching(labels).iter().filter(|sandbox| !sandbox.epitaph.initialized()) {
        call.send(sandbox.info()).await?;
    }
    Ok(Done {})
}

/// Answers once all of them are removed, those that were already on their way too.
pub async fn stop(sandboxes: Vec<Rc<Sandbox>>) -> Stopped {
    let count = sandboxes.iter().map(|sandbox| u32::from(sandbox.end(Ending::Stopped, "was stopped"))).sum();
    for sandbox in sandboxes {
        sandbox.removed.wait().await;
    }
    Stopped { count }
}

/// Passes a call on to the agent. The sandbox is not idle meanwhile.
pub async fn forward(shard: &Shard, sandbox: &Sandbox, call: &Call, request: Body) -> Result<Body> {
    // These are how a caller makes room in a sandbox that is at its limit of calls.
    if matches!(request, Body::Signal(_) | Body::Resize(_) | Body::CloseSession(_)) {
        return relay(shard, sandbox, call, request).await;
    }
    let _busy = sandbox.begin_call(&shard.timer).await?;
    let (layers, disk) = (sandbox.layers.mark(), shard.disk.mark());
    let outcome = relay(shard, sandbox, call, request).await;
    let outcome = sandbox.layers.check_since(layers).and(outcome);

    // What ran while the node's disk was full may have failed for that, and must not be scored.
    let check_disk = || shard.disk.check_now(&shard.settings.site).and(shard.disk.check_since(disk));
    match &outcome {
        Ok(Body::Exit(exit)) if exit.exit_code == 0 => {
            shard.disk.check_since(disk).or_else(|_| check_disk()).and(outcome)
        }
        Ok(Body::Exit(_)) => check_disk().and(outcome),
        Err(fault) if fault.code == Code::File => check_disk().and(outcome),
        Err(_) => sandbox.epitaph.get().cloned().map_or(outcome, Err),
        Ok(_) => outcome,
    }
}

async fn relay(shard: &Shard, sandbox: &Sandbox, call: &Call, request: Body) -> Result<Body> {
    let timeout = if let Body::Exec(exec) = &request { exec.timeout()? } else { None };
    let delays_before = timeout.map(|_| Delays::so_far(sandbox, &shard.timer));
    let onward = call.unless_failed(sandbox.agent.call(request)).await?;
    let watchdog = async {
        if let Some(timeout) = timeout {
            shard.timer.sleep(timeout + AGENT_GRACE).await;
            // A caller that is slow to take the output is no fault of the agent's.
            if !onward.was_answered() {
                sandbox.end(Ending::Lost, "was lost: its agent did not end a command at its timeout");
            }
        }
        future::pending().await
    };
    let answer = future::or(call.relay(&onward), watchdog).await?;
    if let (Body::Exit(exit), Some(timeout), Some(before)) = (&answer, timeout, delays_before)
        && exit.status == Status::TimedOut
    {
        Delays::so_far(sandbox, &shard.timer).check_timeout(before, timeout)?;
    }
    Ok(answer)
}
