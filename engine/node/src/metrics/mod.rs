//! `Measure` and `ListUsage`. The shard that a client asks gathers from every shard, itself included.
//!
//! The request path only counts. All else is worked out here, and in each part's own `measure`, when someone asks.

mod host;
mod latency;
mod usage;

use std::sync::Arc;

use dsec_proto::message::Done;
use dsec_proto::sheet::Sheet;
use dsec_proto::{Call, Result};

use crate::config::Settings;
use crate::fetch::Fetched;
use crate::state::START_UNIX_S;
use crate::{runtime, stopwatch};

pub use latency::Latencies;
pub use usage::{list_usage, read_usage};

/// Sends `call` the host's metrics, and the sums of those that the shards' `parts` bring.
pub async fn sum(settings: &Arc<Settings>, call: &Call, parts: Vec<Call>) -> Result<Done> {
    let settings = settings.clone();
    let mut sheet = runtime::offload(move || host::measure(&settings)).await;
    let help = "When this engine started, in seconds since the Unix epoch.";
    sheet.gauge("dsec_engine_start_time_seconds", help).add(&[], *START_UNIX_S);
    stopwatch::measure(&mut sheet);
    for part in parts {
        while let Some(metric) = part.next_item().await? {
            sheet.merge(metric);
        }
    }
    send(call, sheet).await
}

pub async fn send(call: &Call, sheet: Sheet) -> Result<Done> {
    for metric in sheet.into_metrics() {
        call.send(metric).await?;
    }
    Ok(Done {})
}

pub fn fetched(fetched: Fetched, sheet: &mut Sheet) {
    sheet
        .counter("dsec_fetched_bytes_total", "Compressed chunks of layers read from the store.")
        .add(&[], fetched.bytes as f64);
    let chunks = sheet.counter("dsec_fetched_chunks_total", "Chunks of layers read from the store.");
    chunks.add(&[("reason", "demand")], fetched.needed_chunks as f64);
    chunks.add(&[("reason", "prefetch")], fetched.prefetched_chunks as f64);
}
