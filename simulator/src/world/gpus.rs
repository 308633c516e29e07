//! A create's wait for its GPUs, which comes between its layers and its seat.

use dsec_sched::gpus::Holder;

use super::World;
use super::sandbox::{Cue, Stage};

impl World<'_> {
    pub(super) fn await_gpus(&mut self, slot: u32) {
        let (workload, key) = (self.workload(slot), self.sandboxes[slot].node);
        let holder = if workload.shares_gpus { Holder::SharingCall } else { Holder::Sandbox };
        self.note_wait(slot, Stage::AwaitingGpus);
        let ticket = self.node_of(slot).gpus.request(&workload.name, workload.gpus as usize, holder);
        self.node_of(slot).awaiting_gpus.insert(ticket, slot);
        self.sandboxes[slot].gpu_ticket = Some(ticket);
        self.grant_gpus(key);
        if self.node_of(slot).awaiting_gpus.contains_key(&ticket) {
            let patience = self.sandboxes[slot].queue_for.min(self.time_left(slot));
            self.cue(slot, patience, Cue::LeaveQueue);
        }
    }

    pub(super) fn release_gpus(&mut self, slot: u32) {
        let Some(ticket) = self.sandboxes[slot].gpu_ticket.take() else { return };
        self.node_of(slot).awaiting_gpus.remove(&ticket);
        self.node_of(slot).gpus.withdraw(ticket);
        self.grant_gpus(self.sandboxes[slot].node);
    }

    fn grant_gpus(&mut self, key: u32) {
        self.note_change(key);
        while let Some((ticket, _)) = self.nodes[key as usize].gpus.grant_next() {
            let slot =
                self.nodes[key as usize].awaiting_gpus.remove(&ticket).expect("each ticket has a sandbox");
            self.cue(slot, 0.0, Cue::HasGpus);
        }
    }
}
