//! Keeps the node's memory within bounds, as [`dsec_sched::Thresholds`] decides.
//!
//! One shard reads the node's figures, for admission. Only when those show a shortfall does anyone look at
//! sandboxes, so a quiet node costs the same however many it has.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use dsec_container::Containers;
use dsec_proto::SandboxId;
use dsec_sched::{Reading, choose_to_reclaim};
use futures_lite::future;
use futures_util::future::join_all;
use tokio::sync::{Notify, oneshot};
use tracing::{info, warn};

use super::{Mail, Shard};
use crate::runtime::offload;
use crate::sandbox::Sandboxes;
use crate::stopwatch;

const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// While memory is short, or work waits for it.
const TIGHT_PERIOD: Duration = Duration::from_millis(200);

/// The sandboxes of one round, after which the node is measured again.
const MAX_CANDIDATES: usize = 256;

pub async fn reclaim_one(sandboxes: Rc<Sandboxes>, id: SandboxId, answer: oneshot::Sender<u64>) {
    match sandboxes.reclaim(id).await {
        Ok(freed_bytes) => _ = answer.send(freed_bytes),
        Err(fault) if sandboxes.get(id).is_some_and(|it| it.is_alive()) => {
            warn!(sandbox = %id, %fault, "cannot reclaim memory")
        }
        Err(_) => {}
    }
}

/// A task of each shard.
pub async fn watch(shard: Rc<Shard>) {
    let Some(queues) = &shard.queues else { return };
    let (thresholds, is_short, shortfall_bytes) =
        (shard.host.settings.memory.thresholds(), Notify::new(), Cell::new(0));
    let observe = |(reading, taken): (dsec_linux::Result<Reading>, Instant)| match reading {
        Ok(reading) => {
            [&queues.sandboxes, &queues.calls, &queues.gpu_calls]
                .iter()
                .for_each(|queue| queue.observe(reading, taken));
            shortfall_bytes.set(thresholds.shortfall_bytes(reading));
        }
        Err(error) => warn!(%error, "cannot measure the node's memory"),
    };
    let measure = async || {
        let settings = shard.host.settings.clone();
        observe(offload(move || read(&settings.containers)).await);
    };

    // Nothing is admitted before the first reading, so that one does not wait for a thread.
    observe(read(&shard.host.settings.containers));
    let keep_measuring = async {
        let mut cpu_stall = stopwatch::cpu_stall_gauge();
        loop {
            if shortfall_bytes.get() > 0 {
                is_short.notify_one();
            }
            let is_tight = shortfall_bytes.get() > 0 || queues.sandboxes.lacks_memory();
            shard.host.timer.sleep(if is_tight { TIGHT_PERIOD } else { QUIET_PERIOD }).await;
            queues.sandboxes.observe_cpu(cpu_stall());
            measure().await;
        }
    };
    let keep_reclaiming = async {
        loop {
            is_short.notified().await;
            while shortfall_bytes.get() > 0 && reclaim(&shard, shortfall_bytes.get()).await {
                measure().await;
            }
            shard.host.timer.sleep(QUIET_PERIOD).await;
        }
    };
    future::or(keep_measuring, keep_reclaiming).await
}

fn read(containers: &Containers) -> (dsec_linux::Result<Reading>, Instant) {
    // A container runtime turns them on again whenever it updates the node's container.
    let _ = containers.cgroups().forbid_group_kills();
    let taken = Instant::now();
    let reading = containers.measure_memory().map(|memory| Reading {
        available_bytes: memory.available_bytes,
        free_bytes: memory.free_bytes,
        stall: memory.stall,
    });
    (reading, taken)
}

/// One round, over all shards. Returns whether there was anyone to take from.
async fn reclaim(shard: &Shard, shortfall_bytes: u64) -> bool {
    let shards = shard.host.settings.shards;
    let idle = join_all((0..shards).map(|peer| shard.ask(peer, Mail::ListIdle))).await;
    let idle = longest(idle.into_iter().flatten().flatten().collect());
    if idle.is_empty() {
        return false;
    }
    let settings = shard.host.settings.clone();
    let held_bytes = move |id: &SandboxId| {
        settings.containers.usage(&id.to_string()).map_or(0, |usage| usage.memory_bytes)
    };
    let chosen = offload(move || choose_to_reclaim(idle, shortfall_bytes, held_bytes)).await;
    let reclaims = chosen.iter().map(|id| shard.ask(id.shard(shards), |answer| Mail::Reclaim(*id, answer)));
    let freed_mb = join_all(reclaims).await.iter().flatten().sum::<u64>() >> 20;
    if freed_mb > 0 {
        info!(sandboxes = chosen.len(), freed_mb, shortfall_mb = shortfall_bytes >> 20, "reclaimed memory");
    }
    true
}

pub fn longest(mut idle: Vec<(SandboxId, Duration)>) -> Vec<(SandboxId, Duration)> {
    idle.sort_unstable_by_key(|(_, idle_for)| std::cmp::Reverse(*idle_for));
    idle.truncate(MAX_CANDIDATES);
    idle
}
