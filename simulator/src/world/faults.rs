//! Nodes that fail, and come back empty. Gateways go on sending to one until their timeout.

use dsec_sched::Ending;

use super::node::Node;
use super::sandbox::{Cue, Stage};
use super::{Event, World};
use crate::spread::Spread;

impl World<'_> {
    pub(super) fn plan_failure(&mut self) {
        let mean = self.scenario.failure_every;
        if mean > 0.0 && self.now < self.scenario.duration {
            self.events.push(self.now + Spread::Exponential { mean }.draw(&mut self.random), Event::Failure);
        }
    }

    pub(super) fn fail_a_node(&mut self) {
        self.plan_failure();
        let key = self.random.u32(..self.nodes.len() as u32);
        if self.nodes[key as usize].down_since.is_some() {
            return;
        }
        for slot in std::mem::take(&mut self.nodes[key as usize].members) {
            match self.sandboxes[slot].stage {
                Stage::Alive => {
                    self.outcome.ended_early.node_failed += 1;
                    self.end(slot, Ending::Lost);
                    self.forget(slot);
                }
                Stage::Stopping => self.forget(slot),
                _ => self.retry_after_loss(slot, self.now),
            }
        }
        let node = &mut self.nodes[key as usize];
        *node = Node {
            down_since: Some(self.now),
            unpolled: node.unpolled,
            ..Node::new(self.scenario, key, node.life + 1)
        };
        self.outcome.node_failures += 1;
        let timeout = self.scenario.cluster.node_timeout;
        self.events.push(self.now + timeout, Event::Noticed { node: key });
        self.events.push(self.now + self.scenario.repair.max(timeout), Event::Repaired { node: key });
    }

    /// The client repeats the create once the gateway has given up on the node.
    pub(super) fn retry_after_loss(&mut self, slot: u32, failed: f64) {
        self.end_try(slot, false);
        self.sandboxes.enter(slot, Stage::Placing, self.now);
        (self.sandboxes[slot].ticket, self.sandboxes[slot].gpu_ticket) = (None, None);
        self.cue(slot, failed + self.scenario.cluster.node_timeout - self.now + 1e-6, Cue::Place);
    }

    pub(super) fn notice_failure(&mut self, node: u32) {
        self.gateways.iter_mut().for_each(|gateway| gateway.fleet.close(node));
    }

    pub(super) fn repair(&mut self, node: u32) {
        self.nodes[node as usize].down_since = None;
        self.note_change(node);
    }
}
