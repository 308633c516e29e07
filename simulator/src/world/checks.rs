//! What must hold at every moment. Those that walk a node's sandboxes take the nodes in turn.

use dsec_sched::State;
use dsec_sched::quota::Resource;

use super::World;
use super::node::Node;
use super::sandbox::Stage;
use crate::outcome::Refused;
use crate::{Error, Result};

impl World<'_> {
    pub(super) fn check_time(&self, next: f64) -> Result<()> {
        self.require(next >= self.now, "time never runs backwards")
    }

    pub(super) fn check(&self) -> Result<()> {
        for node in &self.nodes {
            let load = node.admission.load();
            self.require(load.taken <= load.permits as usize, "a node has no more sandboxes than seats")?;
            self.require(
                load.queued <= self.scenario.node.queue as usize && load.queued == node.queued.len(),
                "a queue is within its limit",
            )?;
            self.require(
                !node.admission.can_admit() || node.memory.next_reading.is_some(),
                "nobody waits beside a free seat, but for memory",
            )?;
            self.require(
                node.down_since.is_none() || node.members.is_empty(),
                "a node that is down has no sandboxes",
            )?;
        }
        let is_within =
            |name, quota| quota == 0 || self.quotas.1.used(name)[Resource::Sandboxes] <= u64::from(quota);
        self.require(
            self.scenario.workloads.iter().all(|each| is_within(&each.name, each.quota)),
            "no quota is passed",
        )?;
        let alive: u64 = self.nodes.iter().map(|node| u64::from(node.alive)).sum();
        self.require(alive == self.statistics.alive, "each live sandbox is on one node")?;
        self.check_members(&self.nodes[self.statistics.samples_taken % self.nodes.len()])
    }

    /// A run that was cut short still has sandboxes.
    pub(super) fn check_at_end(&self, was_cut_short: bool) -> Result<()> {
        self.check()?;
        self.nodes.iter().try_for_each(|node| self.check_members(node))?;
        if was_cut_short {
            return Ok(());
        }
        let (Refused { timeout, no_room, quota }, outcome) = (self.outcome.refused, &self.outcome);
        self.require(
            outcome.sandboxes_offered == outcome.sandboxes_created + timeout + no_room + quota,
            "each create has one answer",
        )?;
        self.require(
            self.nodes.iter().all(|node| node.members.is_empty() && node.memory.used == 0.0),
            "all is given back",
        )?;
        self.require(self.quotas.1.all_used().count() == 0, "all quota is given back")
    }

    fn check_members(&self, node: &Node) -> Result<()> {
        let members = || node.members.iter().map(|slot| &self.sandboxes[*slot]);
        let seated =
            members().filter(|each| matches!(each.stage, Stage::Starting | Stage::Alive | Stage::Stopping));
        self.require(seated.count() == node.admission.load().taken, "each seat has one sandbox")?;
        let running = members().filter(|each| each.life.state() == State::Running).count();
        self.require(
            running == node.active.iter().sum::<u32>() as usize,
            "only running sandboxes have commands",
        )?;
        let resident: f64 = members().map(|each| each.resident).sum();
        self.require(
            resident <= node.memory.used && resident <= self.scenario.node.memory,
            "sandboxes fit in their node's memory",
        )
    }

    fn require(&self, holds: bool, invariant: &'static str) -> Result<()> {
        if holds {
            Ok(())
        } else {
            Err(Error::Violation { seed: self.scenario.seed, time_s: self.now, invariant })
        }
    }
}
