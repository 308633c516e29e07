//! A snapshot of a running microVM that others start from: a fork's, or a checkpoint's.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::Sandbox;
use tracing::warn;

use super::design::Design;
use super::support::Support;
use super::vm;
use crate::backend::interface::Saved;
use crate::backend::vm::{Guest, folder, remove_folder};
use crate::host::Host;
use crate::runtime::{self, offload, on_own_thread};

/// Each VM has links of its own to its files.
#[derive(Debug)]
pub struct Snapshot {
    pub folder: PathBuf,
    /// The steps that were under way in it.
    pub running: BTreeSet<u64>,
    /// Its VMs start with their commands frozen.
    pub is_checkpoint: bool,
    _hold: Rc<dyn Debug>,
}

/// Its files go when it is dropped.
#[derive(Debug)]
struct Temporary(PathBuf);

impl Snapshot {
    /// For a fork. It must be awaited to its end.
    pub async fn take(guest: &Guest) -> Result<Self> {
        let (context, temporary) = (&guest.context, Temporary::new(&guest.host)?);
        guest.suspend().await?;
        let saved = save(guest, temporary.0.clone(), None).await;
        let running =
            context.state.read().get(context.about.id).into_iter().flat_map(Sandbox::running_steps).collect();
        guest.wake().await?;
        saved.map(|()| Self {
            folder: temporary.0.clone(),
            running,
            is_checkpoint: false,
            _hold: Rc::new(temporary),
        })
    }

    /// Also gives what it can be restored as here. One from the store is copied first, since a VM links to its files.
    pub async fn recall(host: &Host, saved: Saved) -> Result<(Self, Design)> {
        let Saved { id, local, state, running, _hold, .. } = saved;
        let (folder, _hold) = match local {
            Some(local) => (local.state(), _hold),
            None => {
                let temporary = Temporary::new(host)?;
                let to = temporary.0.clone();
                let copied = on_own_thread(move || Ok(vm::gather(&state, &to))).await?;
                copied.map_err(|error| host.failure(error))?;
                (temporary.0.clone(), Rc::new(temporary) as _)
            }
        };
        let (Support { accelerator, kernel }, snapshot) =
            (Support::get(&host.settings).await?, folder.clone());
        let check = move || {
            let design = Design { accelerator, kernel, ..vm::read_design(&snapshot)? };
            dsec_vmm::snapshot::check_for(&snapshot, design.accelerator, &design.kernel, design.shape)
                .map(|()| design)
        };
        let design = offload(check).await.map_err(|error| id.refused(error))?;
        Ok((Self { folder, running, is_checkpoint: true, _hold }, design))
    }
}

/// For a guest that is suspended. With a `design`, the snapshot needs nothing else of the VM.
pub async fn save(guest: &Guest, to: PathBuf, design: Option<Design>) -> Result<()> {
    let save = move |resources: &_| {
        vm::snapshot(resources, &to)?;
        design.iter().try_for_each(|design| vm::write_design(Path::new(&to), design))
    };
    guest.disconnect().await?;
    let saved = guest.on_thread(save).await;
    guest.connect().await?;
    saved?.map_err(|error| guest.host.failure(error))
}

impl Temporary {
    fn new(host: &Host) -> Result<Self> {
        Ok(Self(
            folder(&host.settings).join(format!("fork-{:016x}", getrandom::u64().map_err(Fault::internal)?)),
        ))
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.0);
        runtime::spawn(async move {
            if let Err(error) = offload(move || remove_folder(&folder)).await {
                warn!(%error, "cannot remove a snapshot");
            }
        });
    }
}
