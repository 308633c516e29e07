//! Function calls: code that runs once, in a container that was made in advance and is never used again.
//!
//! ```text
//! fetch the image ─▶ wait for a turn ─▶ take a cell ─▶ send the input ─▶ compile ─▶ run ─▶ fetch files
//! └──────────────────────── the queue's timeout ────────────────────┘
//! ```
//!
//! Turns are the whole node's, so no call waits while another shard is idle. A turn's number chooses the
//! shard, and low numbers are used first, so a light load needs one interpreter for each image.

mod backlog;
mod cell;
mod config;
mod exchange;
pub mod language;
mod plan;
mod pool;
mod wire;

use std::rc::Rc;

use dsec_image::Image;
use dsec_proto::message::{Create, Done, FnCall, Seat};
use dsec_proto::{Body, Call, Result};

use crate::layers::Held;
use crate::shard::{Patience, Shard, project_of, take_turn};
use backlog::Waiting;
use exchange::Exchange;
use plan::Plan;

pub use config::Config;
pub use pool::Pools;

/// As many as one interpreter forks for without becoming their bottleneck.
const TURNS_PER_SHARD: u32 = 8;

/// Answers a client.
pub async fn answer(shard: &Rc<Shard>, call: &Call, request: FnCall) -> Result<Body> {
    let waiting = Waiting::begin(&request)?;
    // The image comes first, so that calls which wait for a slow store or registry hold no turn.
    let (plan, patience, image) = prepare(shard, call, request).await?;
    let (turn, _held) = patience
        .wait(take_turn(shard, project_of(call), plan.limits.cores()), "the node is busy with other calls")
        .await?;
    drop(waiting);

    let owner = turn.number / TURNS_PER_SHARD % u32::from(shard.settings.shards);
    match u16::try_from(owner) {
        Ok(owner) if owner != shard.index => {
            let request = FnCall { queue_timeout_s: Some(patience.left().as_secs_f64()), ..plan.request };
            let onward =
                call.unless_failed(shard.mesh.to(owner).call_for(call.project.as_deref(), request)).await?;
            onward.send(turn).await?;
            call.relay(&onward).await
        }
        _ => run(shard, call, &plan, &patience, image, &turn).await.map(Body::from),
    }
}

/// Answers a shard, which sends the turn that it holds.
pub async fn answer_in_turn(shard: &Rc<Shard>, call: &Call, request: FnCall) -> Result<Done> {
    let turn = call.expect().await?;
    let (plan, patience, image) = prepare(shard, call, request).await?;
    run(shard, call, &plan, &patience, image, &turn).await
}

async fn prepare<'a>(
    shard: &'a Shard,
    call: &'a Call,
    request: FnCall,
) -> Result<(Plan, Patience<'a>, (Image, Held))> {
    let plan = Plan::new(request, shard.settings.fncall.defaults, &shard.pools.languages)?;
    let failure = "the call did not start within its queue_timeout";
    let patience = Patience::new(shard, call, plan.limits.queue_timeout, failure);
    let named = Create { image: plan.request.image.clone(), ..Create::default() };
    let image = patience
        .wait(shard.hold_image(project_of(call), &named), "the image was still being fetched")
        .await?;
    Ok((plan, patience, image))
}

async fn run(
    shard: &Rc<Shard>,
    call: &Call,
    plan: &Plan,
    patience: &Patience<'_>,
    (image, layers): (Image, Held),
    turn: &Seat,
) -> Result<Done> {
    let mut loan = shard.pools.join(shard, &image, layers, &plan.language);
    let limits = plan.limits.of_cgroup(plan.limits.run, &shard.settings);
    patience.wait(loan.take(limits), "its container was still being made").await?;
    let mut exchange = Exchange { shard, call, plan, loan };
    patience.wait(exchange.load(turn), "its input was still on the way").await?;
    let outcome = call.unless_failed(exchange.run()).await;
    exchange.loan.pool.check_layers().and(outcome)
}
