//! What each sandbox uses, from its cgroups.

use std::sync::Arc;

use dsec_proto::message::{Done, Pair, Usage};
use dsec_proto::{Call, Result};

use crate::config::Settings;
use crate::runtime;
use crate::sandbox::Sandboxes;

/// So many take a few milliseconds, which is as long as other work may have to wait for the blocking thread.
const BATCH: usize = 64;

pub async fn list_usage(
    sandboxes: &Sandboxes,
    settings: &Arc<Settings>,
    call: &Call,
    labels: &[Pair],
) -> Result<Done> {
    let ids: Vec<_> = sandboxes.matching(call, labels).iter().map(|sandbox| sandbox.id()).collect();
    for batch in ids.chunks(BATCH) {
        let (settings, batch) = (settings.clone(), batch.to_vec());
        // One that is being made or removed has no cgroups, and is left out.
        let measure =
            move |id: dsec_proto::SandboxId| Some((id, settings.containers.usage(&id.to_string()).ok()?));
        for (id, used) in runtime::offload(|| batch.into_iter().filter_map(measure).collect::<Vec<_>>()).await
        {
            let Some(sandbox) = sandboxes.get(id) else { continue };
            let dsec_container::Usage { cpu, memory_bytes, swap_bytes, pids } = used;
            let info = sandbox.info().into();
            call.send(Usage { info, cpu_s: cpu.as_secs_f64(), memory_bytes, swap_bytes, pids }).await?;
        }
    }
    Ok(Done {})
}
