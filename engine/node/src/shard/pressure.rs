//! Keeps the node's memory within bounds, as [`dsec_sched::Thresholds`] decides.
//!
//! One shard reads the node's figures, for its desks. Only when those show a shortfall does anyone look at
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

use super::Shard;
use super::desk::DESK_SHARD;
use super::mesh::Mail;
use crate::runtime::{self, offload};
use crate::sandbox::rest;

const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// While memory is short, or work waits for it.
const TIGHT_PERIOD: Duration = Duration::from_millis(200);

/// The sandboxes of one round, after which the node is measured again.
const MAX_CANDIDATES: usize = 256;

#[derive(Debug)]
pub enum Request {
    /// The shard's longest idle, each with how long.
    ListIdle(oneshot::Sender<Vec<(SandboxId, Duration)>>),
    /// The answer is the bytes freed.
    Reclaim(SandboxId, oneshot::Sender<u64>),
}

pub fn take(shard: &Rc<Shard>, request: Request) {
    match request {
        Request::ListIdle(answer) => {
            drop(answer.send(longest(shard.sandboxes.reclaimable(shard.timer.now()))))
        }
        Request::Reclaim(id, answer) => {
            let (shard, Some(sandbox)) = (shard.clone(), shard.sandboxes.get(id)) else { return };
            runtime::spawn(async move {
                match rest::reclaim(&shard, &sandbox).await {
                    Ok(freed_bytes) => _ = answer.send(freed_bytes),
                    Err(fault) => warn!(sandbox = %id, %fault, "cannot reclaim memory"),
                }
            });
        }
    }
}

/// A task of each shard.
pub async fn watch(shard: Rc<Shard>) {
    if shard.index != DESK_SHARD {
        return;
    }
    let (thresholds, is_short, shortfall_bytes) =
        (shard.settings.memory.thresholds(), Notify::new(), Cell::new(0));
    let observe = |(reading, taken): (dsec_linux::Result<Reading>, Instant)| match reading {
        Ok(reading) => {
            [&shard.seats, &shard.turns].iter().for_each(|desk| desk.observe(reading, taken));
            shortfall_bytes.set(thresholds.shortfall_bytes(reading));
        }
        Err(error) => warn!(%error, "cannot measure the node's memory"),
    };
    let measure = async || {
        let settings = shard.settings.clone();
        observe(offload(move || read(&settings.site)).await);
    };

    // Nothing is admitted before the first reading, so that one does not wait for a thread.
    observe(read(&shard.settings.site));
    let keep_measuring = async {
        loop {
            if shortfall_bytes.get() > 0 {
                is_short.notify_one();
            }
            let is_tight = shortfall_bytes.get() > 0 || shard.seats.lacks_memory();
            shard.timer.sleep(if is_tight { TIGHT_PERIOD } else { QUIET_PERIOD }).await;
            measure().await;
        }
    };
    let keep_reclaiming = async {
        loop {
            is_short.notified().await;
            while shortfall_bytes.get() > 0 && reclaim(&shard, shortfall_bytes.get()).await {
                measure().await;
            }
            shard.timer.sleep(QUIET_PERIOD).await;
        }
    };
    future::or(keep_measuring, keep_reclaiming).await
}

fn read(site: &Containers) -> (dsec_linux::Result<Reading>, Instant) {
    let taken = Instant::now();
    let reading = site.measure_memory().map(|memory| Reading {
        available_bytes: memory.available_bytes,
        free_bytes: memory.free_bytes,
        stall: memory.stall,
    });
    (reading, taken)
}

/// One round, over all shards. Returns whether there was anyone to take from.
async fn reclaim(shard: &Shard, shortfall_bytes: u64) -> bool {
    let shards = shard.settings.shards;
    let idle = join_all((0..shards).map(|peer| ask(shard, peer, Request::ListIdle))).await;
    let idle = longest(idle.into_iter().flatten().collect());
    if idle.is_empty() {
        return false;
    }
    let settings = shard.settings.clone();
    let held_bytes =
        move |id: &SandboxId| settings.site.usage(&id.to_string()).map_or(0, |usage| usage.memory_bytes);
    let chosen = offload(move || choose_to_reclaim(idle, shortfall_bytes, held_bytes)).await;
    let reclaims =
        chosen.iter().map(|id| ask(shard, id.shard(shards), |answer| Request::Reclaim(*id, answer)));
    let freed_mb = join_all(reclaims).await.iter().sum::<u64>() >> 20;
    if freed_mb > 0 {
        info!(sandboxes = chosen.len(), freed_mb, shortfall_mb = shortfall_bytes >> 20, "reclaimed memory");
    }
    true
}

async fn ask<T: Default>(shard: &Shard, peer: u16, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> T {
    let (answer, answered) = oneshot::channel();
    shard.mesh.post(peer, Mail::Pressure(request(answer))).await;
    answered.await.unwrap_or_default()
}

fn longest(mut idle: Vec<(SandboxId, Duration)>) -> Vec<(SandboxId, Duration)> {
    idle.sort_unstable_by_key(|(_, idle_for)| std::cmp::Reverse(*idle_for));
    idle.truncate(MAX_CANDIDATES);
    idle
}
