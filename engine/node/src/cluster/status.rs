//! A node's load, as gateways poll it.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use dsec_proto::Result;
use dsec_proto::message::{Backend, NodeStatus, Poll, ProjectUse, cpu_millis};
use dsec_vmm::probe;
use futures_util::future::try_join_all;

use super::IS_DRAINING;
use crate::node::Settings;
use crate::runtime::offload;
use crate::shard::{Shard, loads};

pub async fn of_node(shard: &Shard) -> Result<NodeStatus> {
    let ask = async |peer| shard.mesh.to(peer).ask::<NodeStatus>(Poll::default()).await;
    let parts = try_join_all((0..shard.settings.shards).map(ask)).await?;
    let settings = shard.settings.clone();
    let mut status = offload(move || of_host(&settings)).await;
    let mut projects = Vec::new();
    for part in parts {
        status.seats += part.seats;
        status.seats_taken += part.seats_taken;
        status.queued += part.queued;
        status.turns += part.turns;
        status.turns_wanted += part.turns_wanted;
        status.images.extend(part.images);
        projects.extend(part.projects);
    }
    status.images.sort_unstable();
    status.images.dedup();
    let parts =
        projects.iter().map(|part| (&*part.project, [part.sandboxes, part.cpu_millis, part.memory_mb]));
    Ok(NodeStatus { projects: by_project(parts), ..status })
}

pub fn of_shard(shard: &Shard) -> NodeStatus {
    let sandboxes = shard.sandboxes.all();
    // One that is still starting is counted by the gateway that sent it.
    let alive = sandboxes.iter().filter_map(|sandbox| sandbox.while_alive());
    let parts = alive
        .map(|info| (&*info.project, [1, cpu_millis(info.cpu_cores_limit).into(), info.memory_limit_mb]));
    let mut status = NodeStatus {
        projects: by_project(parts),
        images: shard.recent_images.all(),
        ..NodeStatus::default()
    };
    if let Some([(_, seats), (_, turns)]) = loads(shard) {
        let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
        (status.seats, status.seats_taken, status.queued) =
            (seats.seats, count(seats.taken), count(seats.queued));
        (status.turns, status.turns_wanted) = (turns.seats, count(turns.taken + turns.queued));
    }
    status
}

fn by_project<'a>(parts: impl Iterator<Item = (&'a str, [u64; 3])>) -> Vec<ProjectUse> {
    let mut sums = BTreeMap::<&str, [u64; 3]>::new();
    for (project, part) in parts {
        sums.entry(project).or_default().iter_mut().zip(part).for_each(|(sum, part)| *sum += part);
    }
    let describe = |(project, [sandboxes, cpu_millis, memory_mb]): (&str, [u64; 3])| ProjectUse {
        project: project.into(),
        sandboxes,
        cpu_millis,
        memory_mb,
    };
    sums.into_iter().map(describe).collect()
}

fn of_host(settings: &Settings) -> NodeStatus {
    static BACKENDS: OnceLock<Vec<Backend>> = OnceLock::new();
    let memory = settings.site.measure_memory().ok();
    NodeStatus {
        id: Some(settings.node_id),
        name: Some(rustix::system::uname().nodename().to_string_lossy().into()),
        is_burst: settings.is_burst,
        is_draining: IS_DRAINING.load(Relaxed),
        backends: BACKENDS.get_or_init(|| backends(settings)).clone(),
        memory_bytes: memory.as_ref().map_or(0, |memory| memory.total_bytes),
        memory_available_bytes: memory.map_or(0, |memory| memory.available_bytes),
        default_cpu_cores_limit: settings.defaults.cpu_cores_limit,
        default_memory_limit_mb: settings.defaults.memory_limit_mb.cast_unsigned(),
        ..NodeStatus::default()
    }
}

/// As far as can be known without starting a guest. A create has the last word.
fn backends(settings: &Settings) -> Vec<Backend> {
    let (has_kvm, has_qemu) = (probe::kvm().is_ok(), probe::emulator().is_ok());
    let runs_guests = has_kvm || (has_qemu && settings.microvm.allow_emulation);
    let known = [
        (Backend::Container, true),
        (Backend::MicroVm, runs_guests && settings.microvm.kernel.is_some()),
        (Backend::FullVm, runs_guests && has_qemu),
    ];
    known.into_iter().filter(|(_, runs)| *runs).map(|(backend, _)| backend).collect()
}
