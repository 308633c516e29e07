//! What each sandbox uses, from its cgroups.

use std::sync::Arc;

use dsec_proto::message::{Done, Pair, Usage};
use dsec_proto::{Call, Result};

use crate::config::Settings;
use crate::host::unavailable;
use crate::runtime;
use crate::sandbox::{Sandbox, Sandboxes};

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
            call.send(describe(&sandbox, used)).await?;
        }
    }
    Ok(Done {})
}

pub async fn read_usage(sandboxes: &Sandboxes, settings: &Arc<Settings>, id: &str) -> Result<Usage> {
    let (sandbox, settings) = (sandboxes.find(id)?, settings.clone());
    let name = sandbox.id().to_string();
    let used = runtime::offload(move || settings.containers.usage(&name)).await;
    let used =
        used.map_err(|error| sandbox.context.end_reason().cloned().unwrap_or_else(|| unavailable(error)))?;
    Ok(Usage { disk_bytes: sandbox.disk_used_bytes(), ..describe(&sandbox, used) })
}

fn describe(sandbox: &Sandbox, used: dsec_container::Usage) -> Usage {
    let dsec_container::Usage { cpu, memory_bytes, swap_bytes, pids } = used;
    Usage {
        info: sandbox.info().into(),
        cpu_s: cpu.as_secs_f64(),
        memory_bytes,
        swap_bytes,
        pids,
        disk_bytes: None,
    }
}
