//! Keeps the scratch disk backed by the host and above its floor, as [`dsec_sched::disk`] decides.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use dsec_container::space::{Backing, own_bytes};
use dsec_proto::{Code, Fault, SandboxId};
use dsec_sched::disk::{Holding, Level, headroom_bytes};
use tracing::warn;

use super::{Mail, Shard};
use crate::config::Settings;
use crate::runtime::offload;

const BACKING_PERIOD: Duration = Duration::from_millis(200);

/// Before any sandbox can write. A disk that is reserved whole needs no more.
pub fn back(settings: &Settings) -> dsec_linux::Result<Backing> {
    let size_bytes = settings.containers.scratch_bytes;
    let headroom = if settings.reserve_scratch { size_bytes } else { headroom_bytes(size_bytes) };
    let mut backing = Backing::new(settings.containers.gauge()?, headroom);
    backing.adjust().map(|()| backing)
}

/// A task of one shard.
pub async fn keep_backed(shard: Rc<Shard>, mut backing: Backing) {
    let mut was_sound = true;
    loop {
        shard.host.timer.sleep(BACKING_PERIOD).await;
        let outcome;
        (outcome, backing) = offload(move || (backing.adjust(), backing)).await;
        if let (Err(error), true) = (&outcome, was_sound) {
            warn!(%error, "cannot hold space for the scratch disk");
        }
        was_sound = outcome.is_ok();
    }
}

/// A task of one shard. Sandboxes are measured only while space is low.
pub async fn keep_floor(shard: Rc<Shard>) {
    let settings = shard.host.settings.clone();
    let _turn = offload(move || settings.containers.take_turn_watching()).await;
    let (mut held_before, mut evicted, mut is_first) = (HashMap::new(), HashSet::new(), true);
    loop {
        let space = shard.host.disk.look().ok();
        if let Some(mut space) = space.filter(|space| matches!(space.level(), Level::Low | Level::Exhausted))
        {
            let settings = shard.host.settings.clone();
            let (mut held, shared_bytes) = offload(move || measure(&settings)).await;
            space.capacity_bytes = space.capacity_bytes.saturating_sub(shared_bytes);
            held.retain(|id, _| !evicted.contains(id));
            let holding = |(id, &bytes): (&SandboxId, &u64)| Holding {
                holder: *id,
                bytes,
                is_growing: held_before.get(id).is_some_and(|before| bytes > *before),
            };
            let share_mb = space.share_bytes(held.len()) >> 20;
            for Holding { holder, bytes, .. } in space.choose_to_evict(held.iter().map(holding).collect()) {
                let message = format!(
                    "the node's disk for sandboxes is full, and this one held {} MiB where its share was {share_mb}",
                    bytes >> 20
                );
                let mail = Mail::Evict(holder, Fault::new(Code::DiskFull, message));
                shard.post(holder.shard(shard.host.settings.shards), mail).await;
                evicted.insert(holder);
            }
            held_before = held;
        } else {
            (held_before, evicted) = Default::default();
        }
        // They were frozen if space ran low while there was no engine.
        if std::mem::take(&mut is_first)
            && let Err(error) = shard.host.settings.containers.cgroups().set_all_frozen(false)
        {
            warn!(%error, "cannot thaw the sandboxes");
        }
        shard.host.timer.sleep(space.map_or(BACKING_PERIOD, |space| space.period())).await;
    }
}

/// Also gives what VMs' templates take, which is nobody's.
fn measure(settings: &Settings) -> (HashMap<SandboxId, u64>, u64) {
    let list = |folder: PathBuf| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().to_string_lossy().parse::<SandboxId>().ok(), entry.path()))
    };
    let (containers, mut held, mut shared_bytes) = (&settings.containers, HashMap::new(), 0);
    for id in list(containers.scratch()).filter_map(|(id, _)| id) {
        held.extend(containers.disk_used_bytes(&id.to_string()).map(|bytes| (id, bytes)));
    }
    for (id, folder) in list(containers.vms()) {
        match id {
            Some(id) => _ = held.insert(id, own_bytes(&folder)),
            None => shared_bytes += own_bytes(&folder),
        }
    }
    (held, shared_bytes)
}
