//! A container for one function call, and the slot that it has its limits from.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Limits;
use dsec_container::fncall::{Shortages, Slot};
use dsec_linux::cgroup::Activity;
use dsec_linux::channel::Channel;
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use tracing::error;

use super::wire::Wire;
use crate::host::Host;
use crate::runtime::{Watched, offload};

/// Making or ending a container takes milliseconds, or seconds with a slow store or a large heap.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Cgroups that containers use one after another. It must be given to [`Self::remove`].
#[derive(Debug)]
pub struct CgroupSlot {
    name: String,
    cgroups: Slot,
    /// Whether the next container would find it as good as new.
    is_sound: bool,
}

#[derive(Debug)]
pub struct CallContainer {
    pub wire: Wire,
    pub slot: CgroupSlot,
}

impl CgroupSlot {
    pub async fn create(host: &Host, limits: Limits) -> Result<Self> {
        let name = format!("slot-{:016x}", getrandom::u64().map_err(Fault::internal)?);
        let settings = host.settings.clone();
        offload(move || match settings.containers.create_slot(&name, limits) {
            Ok(cgroups) => Ok(Self { name, cgroups, is_sound: true }),
            Err(error) => settings.containers.remove_slot(&name).and(Err(error)),
        })
        .await
        .map_err(failed)
    }

    /// Has `fork server` make a container here, and waits until that is ready. On failure the slot is removed.
    pub async fn make_container(
        self,
        host: &Host,
        fork_server: &Channel,
        layers: Arc<[String]>,
    ) -> Result<CallContainer> {
        let (settings, name) = (host.settings.clone(), self.name.clone());
        let make = async {
            let root =
                offload(move || settings.containers.mount_call_root(&name, &layers)).await.map_err(failed)?;
            let (ours, theirs) = UnixStream::pair().map_err(failed)?;
            let handed: Vec<_> =
                [theirs.as_fd(), root.as_fd()].into_iter().chain(self.cgroups.join_files()).collect();
            // It does not block: a pool has fewer containers than the socket has room for messages.
            fork_server.send_descriptors(&handed).map_err(failed)?;
            drop((theirs, root));
            let mut wire = Wire::new(Watched::new(ours));
            Done::try_from(wire.receive().await?).map(|_| wire)
        };
        match host.timer.before(host.timer.now() + TIMEOUT, make).await {
            Some(Ok(wire)) => Ok(CallContainer { wire, slot: self }),
            outcome => {
                self.remove(host).await;
                Err(outcome.and_then(Result::err).unwrap_or_else(|| failed("it took a minute")))
            }
        }
    }

    /// Returns whether what the container holds already fits under the memory limit.
    pub async fn limit(&mut self, limits: Limits) -> Result<bool> {
        if self.cgroups.limits() == limits {
            return Ok(true);
        }
        self.is_sound = false;
        match offload(self.cgroups.change_limits(limits)).await {
            Err(error) if error.errno() == Some(rustix::io::Errno::BUSY) => return Ok(false),
            outcome => outcome.map_err(failed)?,
        }
        self.is_sound = true;
        Ok(true)
    }

    pub async fn activity(&self, host: &Host) -> Result<Activity> {
        let (settings, name) = (host.settings.clone(), self.name.clone());
        offload(move || settings.containers.cgroups().slot_activity(&name)).await.map_err(Fault::internal)
    }

    pub fn shortages(&self) -> Result<Shortages> {
        self.cgroups.shortages().map_err(Fault::internal)
    }

    pub async fn remove(self, host: &Host) {
        let settings = host.settings.clone();
        let remove = move || settings.containers.remove_slot(&self.name);
        if let Err(error) = offload(remove).await {
            error!(%error, "cannot remove the cgroups of function calls");
        }
    }
}

impl CallContainer {
    /// Ends all that is left in it. Gives its slot, unless that is not fit for another.
    pub async fn end(self, host: &Host) -> Option<CgroupSlot> {
        let Self { wire, slot } = self;
        let ended = host.timer.before(host.timer.now() + TIMEOUT, wire.close()).await.is_some();
        // The kernel's count of kills could no longer tell a later call's limit from the host's.
        if ended && slot.is_sound && slot.shortages().is_ok_and(|shortages| shortages.memory.kills == 0) {
            return Some(slot);
        }
        slot.remove(host).await;
        None
    }
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the node could not make a container for a function call: {cause}"))
}
