//! A container for one function call, and the slot that it has its limits from.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use dsec_container::Limits;
use dsec_container::fncall::{Shortages, Slot};
use dsec_linux::channel::Channel;
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result};
use tracing::error;

use super::wire::Wire;
use crate::runtime::{Watched, offload};
use crate::shard::Shard;

/// Making or ending a cell takes milliseconds, or seconds with a slow store or a large heap.
const PATIENCE: Duration = Duration::from_secs(60);

/// Cgroups that cells use one after another. It must be given to [`Self::remove`].
#[derive(Debug)]
pub struct Place {
    name: String,
    slot: Slot,
    /// Whether the next cell would find it as good as new.
    is_sound: bool,
}

#[derive(Debug)]
pub struct Cell {
    pub wire: Wire,
    pub place: Place,
}

impl Place {
    pub async fn create(shard: &Shard, limits: Limits) -> Result<Self> {
        let name = format!("slot-{:016x}", getrandom::u64().map_err(Fault::internal)?);
        let settings = shard.settings.clone();
        offload(move || match settings.site.create_slot(&name, limits) {
            Ok(slot) => Ok(Self { name, slot, is_sound: true }),
            Err(error) => settings.site.remove_slot(&name).and(Err(error)),
        })
        .await
        .map_err(failed)
    }

    /// Has `nursery` make a cell here, and waits until that is ready. On failure the place is removed.
    pub async fn make_cell(self, shard: &Shard, nursery: &Channel, layers: Arc<[String]>) -> Result<Cell> {
        let (settings, name) = (shard.settings.clone(), self.name.clone());
        let make = async {
            let root =
                offload(move || settings.site.mount_call_root(&name, &layers)).await.map_err(failed)?;
            let (ours, theirs) = UnixStream::pair().map_err(failed)?;
            let handed: Vec<_> =
                [theirs.as_fd(), root.as_fd()].into_iter().chain(self.slot.join_files()).collect();
            // It does not block: a pool has fewer cells than the socket has room for messages.
            nursery.send_descriptors(&handed).map_err(failed)?;
            drop((theirs, root));
            let mut wire = Wire::new(Watched::new(ours));
            Done::try_from(wire.receive().await?).map(|_| wire)
        };
        match shard.timer.before(shard.timer.now() + PATIENCE, make).await {
            Some(Ok(wire)) => Ok(Cell { wire, place: self }),
            outcome => {
                self.remove(shard).await;
                Err(outcome.and_then(Result::err).unwrap_or_else(|| failed("it took a minute")))
            }
        }
    }

    /// Returns whether what the cell holds already fits under the memory limit.
    pub async fn limit(&mut self, limits: Limits) -> Result<bool> {
        if self.slot.limits() == limits {
            return Ok(true);
        }
        self.is_sound = false;
        match offload(self.slot.change_limits(limits)).await {
            Err(error) if error.errno() == Some(rustix::io::Errno::BUSY) => return Ok(false),
            outcome => outcome.map_err(failed)?,
        }
        self.is_sound = true;
        Ok(true)
    }

    pub fn shortages(&self) -> Result<Shortages> {
        self.slot.shortages().map_err(Fault::internal)
    }

    pub async fn remove(self, shard: &Shard) {
        let settings = shard.settings.clone();
        let remove = move || settings.site.remove_slot(&self.name);
        if let Err(error) = offload(remove).await {
            error!(%error, "cannot remove the cgroups of function calls");
        }
    }
}

impl Cell {
    /// Ends all that is left in it. Gives its place, unless that is not fit for another.
    pub async fn end(self, shard: &Shard) -> Option<Place> {
        let Self { wire, place } = self;
        let ended = shard.timer.before(shard.timer.now() + PATIENCE, wire.close()).await.is_some();
        // The kernel's count of kills could no longer tell a later call's limit from the host's.
        if ended && place.is_sound && place.shortages().is_ok_and(|shortages| shortages.memory.kills == 0) {
            return Some(place);
        }
        place.remove(shard).await;
        None
    }
}

fn failed(cause: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unavailable, format!("the node could not make a container for a function call: {cause}"))
}
