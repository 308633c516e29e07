//! What a sandbox uses. The node keeps no history of that, so the only sample is one that is taken now.

use std::time::Duration;

use dsec_proto::message::{ReadUsage, Usage};
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::describe;
use crate::e2b::context::Caller;
use crate::e2b::error::Result;
use crate::e2b::instance::Instance;
use crate::e2b::json::{self, micros, timestamp};
use crate::e2b::query::Query;
use crate::http::reply::Reply;

/// Over which the use of the CPU is measured.
const SAMPLE_TIME: Duration = Duration::from_millis(100);

pub async fn sample(caller: &Caller<'_>, id: &str, mut query: Query) -> Result<Reply> {
    let span_unix_s = query.take("start")?.unwrap_or(0)..=query.take("end")?.unwrap_or(u64::MAX);
    query.finish()?;
    let (now, instance) = (json::now(), Instance::find(&caller.client, id).await?);
    let mut samples = Vec::new();
    if span_unix_s.contains(&now.as_secs()) && !instance.is_paused() {
        samples.push(measure(&instance, now).await?);
    }
    json::reply(caller.context.budgets, StatusCode::OK, &samples)
}

async fn measure(instance: &Instance, now: Duration) -> Result<Value> {
    let read = || instance.client.ask::<Usage>(ReadUsage { sandbox: instance.id().into() });
    let (start, before) = (Instant::now(), read().await?);
    sleep(SAMPLE_TIME).await;
    let (Usage { info, cpu_s, memory_bytes, disk_bytes, .. }, elapsed) = (read().await?, start.elapsed());
    let cpu_share = (cpu_s - before.cpu_s) / elapsed.as_secs_f64() / info.cpu_cores_limit;
    Ok(json!({
        "timestamp": timestamp(micros(now.as_secs_f64())),
        "timestampUnix": now.as_secs(),
        "cpuCount": describe::cpu_count(instance),
        "cpuUsedPct": 100.0 * cpu_share.clamp(0.0, 1.0),
        "memUsed": memory_bytes,
        "memTotal": info.memory_limit_mb << 20,
        // The node counts cached files as used, and not apart.
        "memCache": 0,
        "diskUsed": disk_bytes.unwrap_or(0),
        "diskTotal": info.disk_limit_mb << 20,
    }))
}
