//! A container for one function call, and the slot that it has its limits from.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Limits;
use dsec_container::fncall::{Shortages, Slot, make_call_dev};
use dsec_container::gpu::{DeviceFile, make_device_files};
use dsec_linux::cgroup::Activity;
use dsec_linux::channel::Channel;
use dsec_linux::mount::Mount;
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use tracing::error;

use super::wire::Wire;
use crate::gpus::Lease;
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
    /// Its own, if it is for a call with GPUs.
    dev: Option<Mount>,
    /// It has them until its last process has ended.
    pub gpus: Option<Lease>,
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
        is_for_gpus: bool,
    ) -> Result<CallContainer> {
        let (settings, name) = (host.settings.clone(), self.name.clone());
        let make = async {
            let mount = move || {
                let dev = is_for_gpus.then(make_call_dev).transpose()?;
                settings.containers.mount_call_root(&name, &layers).map(|root| (root, dev))
            };
            let (root, dev) = offload(mount).await.map_err(failed)?;
            let (ours, theirs) = UnixStream::pair().map_err(failed)?;
            let handed = [theirs.as_fd(), root.as_fd()].into_iter().chain(dev.as_ref().map(AsFd::as_fd));
            let handed: Vec<_> = handed.chain(self.cgroups.join_files()).collect();
            // It does not block: a pool has fewer containers than the socket has room for messages.
            fork_server.send_descriptors(&handed).map_err(failed)?;
            drop((theirs, root));
            let mut wire = Wire::new(Watched::new(ours));
            Done::try_from(wire.receive().await?).map(|_| (wire, dev))
        };
        match host.timer.before(host.timer.now() + TIMEOUT, make).await {
            Some(Ok((wire, dev))) => Ok(CallContainer { wire, slot: self, dev, gpus: None }),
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
    pub fn give_gpus(&mut self, lease: Lease, files: &[DeviceFile]) -> Result<()> {
        self.gpus = Some(lease);
        make_device_files(self.dev.as_ref().expect("its pool is for calls with GPUs"), files).map_err(failed)
    }

    /// Ends all that is left in it. Gives its slot, unless that is not fit for another.
    pub async fn end(self, host: &Host) -> Option<CgroupSlot> {
        let Self { wire, slot, gpus, .. } = self;
        let ended = match gpus {
            // A process that hangs in the driver still has its GPU.
            Some(_lease) => {
                wire.close().await;
                true
            }
            None => host.timer.before(host.timer.now() + TIMEOUT, wire.close()).await.is_some(),
        };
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
