//! One snapshot of a running microVM, which its forks are restored from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::Sandbox;
use tracing::warn;

use super::vm;
use crate::backend::vm::{Guest, folder, remove_folder};
use crate::runtime::{self, offload};

/// Its files go when it is dropped. Each fork has links of its own to them.
#[derive(Debug)]
pub struct Snapshot {
    pub folder: PathBuf,
    /// The steps that were under way in it.
    pub running: BTreeSet<u64>,
}

impl Snapshot {
    /// It must be awaited to its end.
    pub async fn take(guest: &Guest) -> Result<Self> {
        let name = format!("fork-{:016x}", getrandom::u64().map_err(Fault::internal)?);
        let (context, to) = (&guest.context, folder(&guest.host.settings).join(name));
        guest.suspend().await?;
        guest.disconnect().await?;
        let running =
            context.state.read().get(context.about.id).into_iter().flat_map(Sandbox::running_steps).collect();
        let snapshot = Self { folder: to.clone(), running };
        let taken = guest.on_thread(move |resources| vm::snapshot(resources, &to)).await;
        guest.connect().await?;
        guest.wake().await?;
        taken?.map(|()| snapshot).map_err(|error| guest.host.failure(error))
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.folder);
        runtime::spawn(async move {
            if let Err(error) = offload(move || remove_folder(&folder)).await {
                warn!(%error, "cannot remove a fork's snapshot");
            }
        });
    }
}
