//! A sandbox's processes on the host, which are a container's own or a VM's monitor. Either way they are in its cgroups.

use dsec_proto::Result;
use dsec_sched::sandbox::Freed;
use dsec_sched::spec::SandboxSpec;
use dsec_sched::stall::Sample;
use futures_lite::future;
use tracing::warn;

use super::context::Context;
use super::interface::{Interruption, Progress};
use crate::host::{Host, unavailable};
use crate::images::{Parts, Requester};
use crate::layers::Held;
use crate::runtime::offload;
use crate::stopwatch;

/// The image of a create, with its layers mounted.
pub async fn hold_image(
    host: &Host,
    requester: Requester<'_>,
    spec: &SandboxSpec,
    progress: &Progress,
) -> Result<(dsec_image::Image, Held)> {
    progress.set("the image was still being fetched");
    let parts = Parts {
        base: &spec.image,
        workspace: spec.workspace.as_deref(),
        toolkits: spec.toolkits.as_deref().unwrap_or_default(),
        is_disk: spec.boot.is_some(),
    };
    host.hold_image(requester, parts).await
}

/// Allows swap, empties its memory, and forbids swap again. Its services run on.
pub async fn reclaim(host: &Host, context: &Context, interruption: Interruption) -> Result<Freed> {
    let unwanted = future::or(async { _ = interruption.await }, async { _ = context.ended().await });
    let reclaim = host.until(&context.about.name, unwanted, |containers, name, is_wanted| {
        containers.reclaim(name, is_wanted)
    });
    reclaim.await.map(|(before_bytes, after_bytes)| Freed { before_bytes, after_bytes })
}

/// Reads its memory back from swap. It comes before the clock runs again, so that no command's timeout pays for it.
pub async fn prefetch(host: &Host, context: &Context) {
    if dsec_linux::swap::total_bytes() == 0 {
        return;
    }
    let _thread = host.threads.prefetches.acquire().await;
    let (reserve_bytes, ended) =
        (host.settings.memory.queue_below_bytes, async { _ = context.ended().await });
    let read = host.until(&context.about.name, ended, move |containers, name, is_wanted| {
        containers.prefetch(name, reserve_bytes, is_wanted)
    });
    if let Some(fault) = read.await.err().filter(|_| context.end_reason().is_none()) {
        warn!(sandbox = context.about.name, %fault, "cannot read back from swap");
    }
}

/// As the host sees it. The caller knows what it has written, and so fills in `disk_wait`.
pub async fn sample(host: &Host, context: &Context) -> Result<Sample> {
    let (settings, name) = (host.settings.clone(), context.about.name.clone());
    let activity =
        offload(move || settings.containers.cgroups().activity(&name)).await.map_err(unavailable)?;
    Ok(stopwatch::sample(activity, context.layers()))
}

/// Whether a sandbox that has written `own_bytes` does nothing but wait, and for the writes of others.
pub async fn awaits_disk(host: &Host, sample: &Sample, own_bytes: impl Future<Output = Option<u64>>) -> bool {
    let is_held_up = |bytes| host.disk.look().is_ok_and(|space| space.is_held_up_by_others(bytes));
    sample.cores_wanted == 0 && !sample.is_all_asleep() && own_bytes.await.is_some_and(is_held_up)
}
