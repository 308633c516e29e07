//! A node's memory: what sandboxes take, what admission makes of it, and what reclaim gets back.
//!
//! Sizes are whole bytes, so that their sums are exact.

use dsec_sched::{Ending, Headroom, Reading, Thresholds, choose_to_reclaim};

use super::{Event, World};

/// As a real node reads its memory: when all is well, and while work waits for it.
const QUIET_PERIOD: f64 = 1.0;
const TIGHT_PERIOD: f64 = 0.2;

#[derive(Debug)]
pub struct Memory {
    pub used: f64,
    pub cold: f64,
    pub headroom: Headroom,
    thresholds: Thresholds,
    measured: f64,
    reclaimed: f64,
    pub next_reading: Option<f64>,
}

impl Memory {
    pub fn new(size: f64) -> Self {
        let (thresholds, never) = (Thresholds::of_node(size as u64), f64::NEG_INFINITY);
        Self {
            used: 0.0,
            cold: 0.0,
            headroom: Headroom::new(thresholds),
            thresholds,
            measured: never,
            reclaimed: never,
            next_reading: None,
        }
    }
}

impl World<'_> {
    /// At a start or a resume. Returns whether the sandbox has survived it.
    pub(super) fn take_memory(&mut self, slot: u32) -> bool {
        let (workload, mechanisms, clock) = (self.workload(slot), self.scenario.mechanisms, self.clock());
        let (key, own, has_rested) = {
            let sandbox = &self.sandboxes[slot];
            (sandbox.node, sandbox.order.memory, !sandbox.life.time_paused(clock).is_zero())
        };
        let cold = (own * workload.cold_memory).round();
        let hot = own - cold + if mechanisms.memory_sharing { 0.0 } else { workload.shared_memory.round() };
        let cold = if has_rested && mechanisms.reclaim { 0.0 } else { cold };
        self.set_memory(slot, hot + cold, cold);
        self.measure(key);
        let is_over = |world: &Self| world.nodes[key as usize].memory.used > world.scenario.node.memory;
        if is_over(self) {
            self.reclaim(key);
        }
        if !is_over(self) {
            return true;
        }
        self.outcome.ended_early.out_of_memory += 1;
        self.set_memory(slot, 0.0, 0.0);
        self.stop(slot, Ending::Lost);
        false
    }

    pub(super) fn swap_out(&mut self, slot: u32) {
        if self.scenario.mechanisms.reclaim {
            self.outcome.reclaimed_bytes += self.sandboxes[slot].resident;
            self.set_memory(slot, 0.0, 0.0);
        }
    }

    pub(super) fn set_memory(&mut self, slot: u32, resident: f64, cold: f64) {
        let sandbox = &mut self.sandboxes[slot];
        let (key, memory) = (sandbox.node, &mut self.nodes[sandbox.node as usize].memory);
        memory.used += resident - std::mem::replace(&mut sandbox.resident, resident);
        memory.cold += cold - std::mem::replace(&mut sandbox.cold, cold);
        self.note_change(key);
    }

    /// Takes the reading that the node would have taken by now.
    pub(super) fn measure(&mut self, key: u32) {
        if self.now - self.nodes[key as usize].memory.measured >= QUIET_PERIOD {
            self.read(key);
        }
    }

    pub(super) fn measure_soon(&mut self, node: u32) {
        self.measure_in(node, TIGHT_PERIOD);
    }

    /// Simulated commands may crowd the cores, which slows admission from the node's next reading on. So a node that
    /// has any is read as steadily as a real one.
    pub(super) fn keep_measuring(&mut self, node: u32) {
        if self.nodes[node as usize].memory.next_reading.is_none() {
            let phase = self.random.f64();
            self.measure_in(node, phase * QUIET_PERIOD);
        }
    }

    fn measure_in(&mut self, node: u32, delay: f64) {
        let next = &mut self.nodes[node as usize].memory.next_reading;
        if next.is_none() {
            self.events.push(*next.insert(self.now + delay), Event::Measure { node });
        }
    }

    pub(super) fn measure_again(&mut self, key: u32) {
        let node = &mut self.nodes[key as usize];
        // Otherwise it was planned before the node failed.
        if node.memory.next_reading.take_if(|time| *time <= self.now).is_none() {
            return;
        }
        let stall =
            if self.simulates_commands() { self.nodes[key as usize].cores.take_stall(self.now) } else { 0.0 };
        self.nodes[key as usize].memory.headroom.observe_cpu(stall);
        self.read(key);
        self.admit(key);
        if self.simulates_commands() && (stall > 0.0 || self.nodes[key as usize].alive > 0) {
            self.measure_in(key, QUIET_PERIOD);
        }
    }

    fn read(&mut self, key: u32) {
        if self.now - self.nodes[key as usize].memory.reclaimed >= QUIET_PERIOD {
            self.reclaim(key);
        }
        let (reading, clock, memory) =
            (self.reading(key), self.clock(), &mut self.nodes[key as usize].memory);
        memory.headroom.observe(reading, clock);
        memory.measured = self.now;
    }

    fn reading(&self, key: u32) -> Reading {
        let free_bytes = (self.scenario.node.memory - self.nodes[key as usize].memory.used) as u64;
        Reading { available_bytes: free_bytes, free_bytes, stall: 0.0 }
    }

    fn reclaim(&mut self, key: u32) {
        let (node, clock) = (&self.nodes[key as usize], self.clock());
        let shortfall_bytes = node.memory.thresholds.shortfall_bytes(self.reading(key));
        if shortfall_bytes == 0 || node.memory.cold == 0.0 || !self.scenario.mechanisms.reclaim {
            return;
        }
        let holders = node.members.iter().filter(|slot| self.sandboxes[**slot].cold > 0.0);
        let idle = holders
            .filter_map(|slot| Some((*slot, self.sandboxes[*slot].life.reclaimable_for(clock)?)))
            .collect();
        for slot in choose_to_reclaim(idle, shortfall_bytes, |slot| self.sandboxes[*slot].cold as u64) {
            let sandbox = &mut self.sandboxes[slot];
            sandbox.life.note_reclaimed(clock);
            self.outcome.reclaimed_bytes += sandbox.cold;
            let hot = sandbox.resident - sandbox.cold;
            self.set_memory(slot, hot, 0.0);
        }
        self.nodes[key as usize].memory.reclaimed = self.now;
    }
}
