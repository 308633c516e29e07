//! A node's load, as gateways poll it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use dsec_proto::message::{Backend, NodeStatus, Poll, ProjectUse};
use dsec_proto::{Body, Result};
use dsec_sched::quota::Amount;
use futures_util::future::try_join_all;

use crate::admission::Queues;
use crate::backend::KINDS;
use crate::config::Settings;
use crate::draining::is_draining;
use crate::host::Host;
use crate::mesh::Mesh;
use crate::runtime::offload;
use crate::sandbox::Sandboxes;

pub async fn of_node(settings: &Arc<Settings>, relay: &Mesh<Body>) -> Result<NodeStatus> {
    let ask = async |peer| relay.to(peer).ask::<NodeStatus>(Poll::default()).await;
    let parts = try_join_all((0..settings.shards).map(ask)).await?;
    let settings = settings.clone();
    let mut status = offload(move || of_host(&settings)).await;
    let mut projects = Vec::new();
    for part in parts {
        status.permits += part.permits;
        status.permits_taken += part.permits_taken;
        status.queued += part.queued;
        status.has_moved_sandboxes |= part.has_moved_sandboxes;
        status.call_permits += part.call_permits;
        status.call_permits_wanted += part.call_permits_wanted;
        status.gpus += part.gpus;
        status.gpus_failed += part.gpus_failed;
        status.gpus_wanted += part.gpus_wanted;
        status.images.extend(part.images);
        projects.extend(part.projects);
    }
    status.images.sort_unstable();
    status.images.dedup();
    let parts = projects.iter().map(|part| (&*part.project, Amount::from(part)));
    Ok(NodeStatus { projects: by_project(parts), ..status })
}

pub fn of_shard(sandboxes: &Sandboxes, host: &Host, queues: Option<&Queues>) -> NodeStatus {
    let has_moved_sandboxes = sandboxes.state.read().has_moved_sandboxes();
    let mut sandboxes = sandboxes.all();
    sandboxes.retain(|sandbox| !sandbox.is_infra());
    // One that is still starting is counted by the gateway that sent it.
    let alive = sandboxes.iter().filter(|sandbox| sandbox.is_alive()).map(|sandbox| &sandbox.context.about);
    let parts = alive
        .map(|it| (&*it.project, Amount::of(it.spec.cpu_millis(), it.spec.memory_limit_mb, it.spec.gpus)));
    let mut status = NodeStatus {
        projects: by_project(parts),
        images: host.recent_images.all(),
        has_moved_sandboxes,
        ..NodeStatus::default()
    };
    if let Some(queues) = queues {
        let (sandboxes, calls, gpus) = (queues.sandboxes.load(), queues.calls.load(), host.gpus.load());
        let count = |count: usize| count.try_into().unwrap_or(u32::MAX);
        (status.permits, status.permits_taken, status.queued) =
            (sandboxes.permits, count(sandboxes.taken), count(sandboxes.queued));
        (status.call_permits, status.call_permits_wanted) =
            (calls.permits, count(calls.taken + calls.queued));
        let wanted = gpus.wanted.saturating_add(count(queues.gpu_calls.load().queued));
        (status.gpus, status.gpus_failed, status.gpus_wanted) = (gpus.gpus, gpus.failed, wanted);
    }
    status
}

fn by_project<'a>(parts: impl Iterator<Item = (&'a str, Amount)>) -> Vec<ProjectUse> {
    let mut sums = BTreeMap::<&str, Amount>::new();
    for (project, part) in parts {
        let sum = sums.entry(project).or_default();
        *sum = [*sum, part].into_iter().sum();
    }
    sums.into_iter().map(|(project, sum)| sum.used_by(project)).collect()
}

fn of_host(settings: &Settings) -> NodeStatus {
    static BACKENDS: OnceLock<Vec<Backend>> = OnceLock::new();
    let memory = settings.containers.measure_memory().ok();
    NodeStatus {
        id: Some(settings.node_id),
        name: Some(rustix::system::uname().nodename().to_string_lossy().into()),
        is_burst: settings.is_burst,
        is_draining: is_draining(),
        backends: BACKENDS.get_or_init(|| backends(settings)).clone(),
        memory_bytes: memory.as_ref().map_or(0, |memory| memory.total_bytes),
        memory_available_bytes: memory.map_or(0, |memory| memory.available_bytes),
        default_cpu_cores_limit: settings.defaults.cpu_cores_limit,
        default_memory_limit_mb: settings.defaults.memory_limit_mb.cast_unsigned(),
        ..NodeStatus::default()
    }
}

fn backends(settings: &Settings) -> Vec<Backend> {
    KINDS.iter().filter(|kind| (kind.is_available)(settings)).map(|kind| kind.id).collect()
}
