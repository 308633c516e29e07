//! A sandbox, from its trainer's wish to its removal.
//!
//! ```text
//! Placing ─▶ Fetching ─▶ Queued ─▶ Starting ─▶ Alive ─▶ Stopping
//!    ▲─────────────────────┘ no seat
//! ```

use std::ops::{Index, IndexMut};

use dsec_sched::placement::Search;
use dsec_sched::{Lifecycle, Ticket};

use crate::jobs::Order;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Placing,
    Fetching { layers_left: u8 },
    AwaitingGpus,
    Queued { lacks_memory: bool },
    Starting,
    Alive,
    Stopping,
}

/// What a sandbox is due for.
#[derive(Clone, Copy, Debug)]
pub enum Cue {
    Place,
    Arrive,
    HasGpus,
    LeaveQueue,
    Created,
    Command,
    Result,
    Pause,
    Resume,
    EndOfLife,
}

/// It holds until the sandbox leaves the stage that it was in.
#[derive(Clone, Copy, Debug)]
pub struct Id {
    pub slot: u32,
    epoch: u32,
}

#[derive(Debug)]
pub struct Sandbox {
    pub order: Order,
    pub job: u32,
    pub workload: u8,
    pub gateway: u8,
    pub stage: Stage,
    pub offered: f64,
    /// The start of its stage, or of the command under way.
    pub since: f64,
    pub search: Search,
    /// How long it may wait for a seat.
    pub queue_for: f64,
    pub node: u32,
    /// Among that node's members.
    pub place: u32,
    pub ticket: Option<Ticket>,
    pub gpu_ticket: Option<Ticket>,
    /// The shard whose spare it has.
    pub spare: Option<u32>,
    pub life: Lifecycle,
    /// The work of its next command.
    pub next_cpu: f64,
    pub ends: f64,
    /// What it has in memory, and the part of that which it will not touch again.
    pub resident: f64,
    pub cold: f64,
}

#[derive(Debug, Default)]
pub struct Sandboxes {
    slots: Vec<(u32, Sandbox)>,
    free: Vec<u32>,
}

impl Sandboxes {
    pub fn count(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn add(&mut self, sandbox: Sandbox) -> u32 {
        let Some(slot) = self.free.pop() else {
            self.slots.push((0, sandbox));
            return self.slots.len() as u32 - 1;
        };
        self[slot] = sandbox;
        slot
    }

    pub fn remove(&mut self, slot: u32) {
        self.enter(slot, Stage::Placing, 0.0);
        self.free.push(slot);
    }

    /// Voids all that was due for it, and gives the time that it spent in the last stage.
    pub fn enter(&mut self, slot: u32, stage: Stage, now: f64) -> f64 {
        let (epoch, sandbox) = &mut self.slots[slot as usize];
        (*epoch, sandbox.stage) = (epoch.wrapping_add(1), stage);
        now - std::mem::replace(&mut sandbox.since, now)
    }

    pub fn id(&self, slot: u32) -> Id {
        Id { slot, epoch: self.slots[slot as usize].0 }
    }

    pub fn is_current(&self, id: Id) -> bool {
        self.slots[id.slot as usize].0 == id.epoch
    }
}

impl Index<u32> for Sandboxes {
    type Output = Sandbox;

    fn index(&self, slot: u32) -> &Sandbox {
        &self.slots[slot as usize].1
    }
}

impl IndexMut<u32> for Sandboxes {
    fn index_mut(&mut self, slot: u32) -> &mut Sandbox {
        &mut self.slots[slot as usize].1
    }
}
