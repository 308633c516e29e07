//! The faults that a sandbox had met by some moment, so that a later look finds the new ones.

use dsec_proto::SandboxId;

use super::Sandbox;
use crate::disk::{self, Disk};
use crate::network;

#[derive(Clone, Debug)]
pub struct Marks {
    pub disk: disk::Mark,
    pub network: network::Mark,
    pub outage_laps: u64,
    peers: Vec<(SandboxId, network::Mark)>,
}

impl Marks {
    /// As of now, or of the Unix time `began` under an earlier engine.
    pub fn note(disk: &Disk, sandbox: &Sandbox, began: Option<f64>) -> Self {
        Self {
            disk: disk.mark(),
            network: sandbox.context.network.mark(began),
            outage_laps: sandbox.clock.read().outage_laps,
            peers: sandbox.peers().iter().map(|peer| (peer.id(), peer.context.network.mark(began))).collect(),
        }
    }

    pub fn with_outages_of(self, other: &Self) -> Self {
        Self { outage_laps: other.outage_laps, ..self }
    }

    pub fn of_peer(&self, id: SandboxId) -> Option<network::Mark> {
        self.peers.iter().find_map(|(peer, mark)| (*peer == id).then_some(*mark))
    }
}
