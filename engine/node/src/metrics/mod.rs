//! `Measure` and `ListUsage`. The shard that a client asks gathers from every shard, itself included.
//!
//! The request path only counts. All else is worked out here, when someone asks.

mod counters;
mod host;
mod shard;
mod usage;

use std::rc::Rc;

use dsec_proto::message::{Done, Measure};
use dsec_proto::{Body, Call, Result};

use crate::runtime;
use crate::shard::Shard;

pub use counters::Counters;
pub use dsec_proto::sheet::Sheet;

/// Answers a client.
pub async fn answer(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    // All are asked first, so that they work side by side.
    let mut parts = Vec::new();
    for peer in 0..shard.settings.shards {
        parts.push(shard.mesh.to(peer).call_for(call.project.as_deref(), request.clone()).await?);
    }
    match request {
        Body::Measure(_) => call.unless_failed(sum(shard, call, parts)).await,
        _ => call.unless_failed(usage::pass_on(call, parts)).await,
    }
    .map(Body::from)
}

pub async fn answer_for_shard(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    match request {
        Body::ListUsage(request) => usage::list(shard, call, &request.labels).await,
        other => {
            let Measure {} = other.try_into()?;
            send(call, shard::measure(shard)).await
        }
    }
    .map(Body::from)
}

async fn sum(shard: &Shard, call: &Call, parts: Vec<Call>) -> Result<Done> {
    let settings = shard.settings.clone();
    let mut sheet = runtime::offload(move || host::measure(&settings)).await;
    let help = "When this engine started, in seconds since the Unix epoch.";
    sheet.gauge("dsec_engine_start_time_seconds", help).add(&[], Counters::start_unix_s());
    for part in parts {
        while let Some(metric) = part.next_item().await? {
            sheet.merge(metric);
        }
    }
    send(call, sheet).await
}

async fn send(call: &Call, sheet: Sheet) -> Result<Done> {
    for metric in sheet.into_metrics() {
        call.send(metric).await?;
    }
    Ok(Done {})
}
