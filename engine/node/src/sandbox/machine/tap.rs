//! A microVM's end of its link. A tap lasts no longer than a monitor, and the router keeps the link meanwhile.

use std::os::fd::AsFd;

use dsec_network::addresses::Slot;
use dsec_proto::Result;
use dsec_proto::message::SetAddresses;

use super::MicroGuest;
use crate::network;

impl MicroGuest<'_> {
    /// For a link that the router has just made. A VM that is saved gets its tap when it is restored.
    pub async fn join(self, slot: Slot) -> Result<()> {
        let _turn = self.guest.sandbox.rest.take_turn().await;
        if self.guest.machine.is_saved() { Ok(()) } else { self.plug_in(slot).await }
    }

    /// For a new monitor, or one that a dead engine may have left without a tap.
    pub(super) async fn replug(self) {
        if let Some(slot) = self.guest.sandbox.network.slot()
            && let Err(fault) = self.plug_in(slot).await
        {
            self.guest.sandbox.network.note_break(fault);
        }
    }

    async fn plug_in(self, slot: Slot) -> Result<()> {
        let tap = network::make_tap(self.guest.shard, self.guest.sandbox).await?;
        let attached = self.blocking(move |vm| vm.attach_tap(tap.as_fd())).await?;
        attached.map_err(|error| self.guest.failure(error))?;
        self.set_addresses(vec![slot.v4().to_string(), slot.v6().to_string()]).await
    }

    pub(super) async fn set_addresses(self, addresses: Vec<String>) -> Result<()> {
        self.guest.tell(SetAddresses { addresses }).await
    }
}
