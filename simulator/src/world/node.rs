//! A create on its node: layers, a seat, the shard, the launcher, and the sandbox's own first steps.

use std::collections::VecDeque;

use dsec_sched::{Admission, Capacity, Ticket, gpus};
use rustc_hash::FxHashMap;

use super::layers::Cache;
use super::memory::Memory;
use super::sandbox::{Cue, Id, Stage};
use super::{Event, World};
use crate::pool::{Class, Pool};
use crate::scenario::{Scenario, Service};

#[derive(Debug)]
pub struct Node {
    /// Counts its failures.
    pub life: u32,
    pub down_since: Option<f64>,
    pub admission: Admission,
    pub queued: FxHashMap<Ticket, u32>,
    pub gpus: gpus::Queue,
    pub awaiting_gpus: FxHashMap<Ticket, u32>,
    /// Every sandbox that it has, in any stage.
    pub members: Vec<u32>,
    /// For each workload, those that are alive and not paused.
    pub active: Vec<u32>,
    pub alive: u32,
    pub cores: Pool<Task>,
    /// The first in each line is being served. A shard's and its launcher's are side by side.
    pub lines: Vec<VecDeque<Id>>,
    /// For each shard, its spares that have been taken and not yet made again.
    pub spares_taken: Vec<u32>,
    pub next_shard: u32,
    pub cache: Cache,
    pub memory: Memory,
    /// A bit for each gateway that has yet to hear of a change.
    pub unpolled: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Task {
    Line(u32),
    Init(Id),
    Command(Id),
    Stop(Id),
    /// For this shard.
    Spare(u32),
    Background,
}

impl Node {
    pub fn new(scenario: &Scenario, key: u32, life: u32) -> Self {
        let kind = scenario.node;
        let gpus = if key < scenario.cluster.gpu_nodes { kind.gpus } else { 0 };
        Self {
            life,
            down_since: None,
            // Which cores a sandbox gets is not modelled.
            admission: Admission::new(Capacity { permits: kind.seats, queue: kind.queue, cores: 1 }),
            queued: FxHashMap::default(),
            gpus: gpus::Queue::new(gpus as usize, kind.max_sharing_a_gpu as usize),
            awaiting_gpus: FxHashMap::default(),
            members: Vec::new(),
            active: vec![0; scenario.workloads.len()],
            alive: 0,
            cores: Pool::new(kind.cores.into()).where_second_keeps(scenario.service.best_effort_share),
            lines: Vec::new(),
            spares_taken: Vec::new(),
            next_shard: 0,
            cache: Cache::default(),
            memory: Memory::new(kind.memory),
            unpolled: 0,
        }
    }
}

impl World<'_> {
    pub(super) fn node_of(&mut self, slot: u32) -> &mut Node {
        &mut self.nodes[self.sandboxes[slot].node as usize]
    }

    pub(super) fn arrive(&mut self, slot: u32) {
        if let Some(since) = self.node_of(slot).down_since {
            return self.retry_after_loss(slot, since);
        }
        self.sandboxes[slot].place = self.node_of(slot).members.len() as u32;
        self.node_of(slot).members.push(slot);
        self.outcome.waited_s.gateway +=
            self.sandboxes.enter(slot, Stage::Fetching { layers_left: 0 }, self.now);
        self.hold_layers(slot);
    }

    /// Once it has its layers.
    pub(super) fn queue(&mut self, slot: u32) {
        let (key, project, left) =
            (self.sandboxes[slot].node, &self.workload(slot).name, self.time_left(slot));
        let lacks_memory = self.node_of(slot).admission.load().taken < self.scenario.node.seats as usize;
        self.note_wait(slot, Stage::Queued { lacks_memory });
        if left <= 0.0 {
            return self.leave_queue(slot);
        }
        if self.workload(slot).gpus > 0 && self.sandboxes[slot].gpu_ticket.is_none() {
            return self.await_gpus(slot);
        }
        let Ok(ticket) = self.node_of(slot).admission.request(project, 1) else {
            return self.turn_away(slot);
        };
        self.node_of(slot).queued.insert(ticket, slot);
        self.sandboxes[slot].ticket = Some(ticket);
        self.admit(key);
        let queue_for = self.sandboxes[slot].queue_for;
        match queue_for {
            _ if !self.node_of(slot).queued.contains_key(&ticket) => {}
            0.0 => self.leave_queue(slot),
            time => {
                self.cue(slot, time.min(left), Cue::LeaveQueue);
                let node = self.node_of(slot);
                node.admission
                    .surplus()
                    .map(|ticket| node.queued[&ticket])
                    .into_iter()
                    .for_each(|last| self.turn_away(last));
            }
        }
    }

    pub(super) fn leave_queue(&mut self, slot: u32) {
        self.withdraw(slot);
        let sandbox = &mut self.sandboxes[slot];
        sandbox.search.had_no_permit(sandbox.node);
        // A wait that was to last until the timeout must not leave a rounding error to go on with.
        if sandbox.queue_for.is_infinite() {
            self.refuse(slot, |refused| &mut refused.timeout)
        } else {
            self.place(slot)
        }
    }

    /// The queue has no place for it.
    fn turn_away(&mut self, slot: u32) {
        self.withdraw(slot);
        let sandbox = &mut self.sandboxes[slot];
        if sandbox.search.was_refused(sandbox.node) {
            self.place(slot)
        } else {
            self.refuse(slot, |refused| &mut refused.no_room)
        }
    }

    fn withdraw(&mut self, slot: u32) {
        self.note_wait(slot, Stage::Placing);
        self.end_try(slot, false);
        self.leave_node(slot);
    }

    pub(super) fn note_wait(&mut self, slot: u32, next: Stage) {
        let (waits, stage) = (&mut self.outcome.waited_s, self.sandboxes[slot].stage);
        let cause = match stage {
            Stage::Fetching { .. } => &mut waits.layers,
            Stage::AwaitingGpus => &mut waits.gpus,
            Stage::Queued { lacks_memory: true } => &mut waits.memory,
            _ => &mut waits.seats,
        };
        *cause += self.sandboxes.enter(slot, next, self.now);
    }

    /// Gives back all that it holds there. The caller then admits the next, if that has freed a seat.
    pub(super) fn leave_node(&mut self, slot: u32) {
        self.release_layers(slot);
        self.release_gpus(slot);
        self.set_memory(slot, 0.0, 0.0);
        let (ticket, place) = (self.sandboxes[slot].ticket.take(), self.sandboxes[slot].place);
        let node = self.node_of(slot);
        if let Some(ticket) = ticket {
            node.queued.remove(&ticket);
            node.admission.withdraw(ticket);
            node.memory.headroom.withdraw(ticket);
        }
        node.members.swap_remove(place as usize);
        if let Some(&moved) = node.members.get(place as usize) {
            self.sandboxes[moved].place = place;
        }
    }

    pub(super) fn admit(&mut self, key: u32) {
        self.note_change(key);
        if !self.nodes[key as usize].admission.can_admit() {
            return;
        }
        self.measure(key);
        loop {
            let (clock, shards, node) =
                (self.clock(), self.scenario.node.shards, &mut self.nodes[key as usize]);
            let Some((ticket, _)) =
                node.memory.headroom.has_room().then(|| node.admission.admit_next()).flatten()
            else {
                break;
            };
            node.memory.headroom.admitted(ticket, clock);
            node.next_shard = (node.next_shard + 1) % shards;
            let (slot, line) =
                (node.queued.remove(&ticket).expect("each ticket has a sandbox"), 2 * node.next_shard);
            self.note_wait(slot, Stage::Starting);
            self.take_spare(slot, line / 2);
            self.join_line(key, line, self.sandboxes.id(slot));
        }
        if self.nodes[key as usize].admission.can_admit() {
            self.measure_soon(key);
        }
    }

    fn take_spare(&mut self, slot: u32, shard: u32) {
        let (spares, place) = (self.scenario.node.spares, shard as usize);
        self.sandboxes[slot].spare = None;
        if self.scenario.service.create_ahead == 0.0 {
            return;
        }
        let taken = &mut self.node_of(slot).spares_taken;
        taken.resize(taken.len().max(place + 1), 0);
        if taken[place] < spares {
            taken[place] += 1;
            self.sandboxes[slot].spare = Some(shard);
        }
    }

    /// Without a spare, a create's launcher and its agent do that work too, each in proportion to its own.
    fn work_of(&self, slot: u32) -> [f64; 2] {
        let Service { launcher, init, create_ahead, .. } = self.scenario.service;
        let more = if self.sandboxes[slot].spare.is_some() { 0.0 } else { create_ahead };
        let share = if init > 0.0 { launcher / (launcher + init) } else { 1.0 };
        [launcher + share * more, init + (1.0 - share) * more]
    }

    fn join_line(&mut self, key: u32, line: u32, id: Id) {
        let lines = &mut self.nodes[key as usize].lines;
        lines.resize_with(lines.len().max(line as usize + 1), VecDeque::new);
        lines[line as usize].push_back(id);
        if lines[line as usize].len() == 1 {
            self.serve_line(key, line);
        }
    }

    fn serve_line(&mut self, key: u32, line: u32) {
        let first = self.nodes[key as usize].lines[line as usize][0];
        let work =
            if line.is_multiple_of(2) { self.scenario.service.shard } else { self.work_of(first.slot)[0] };
        let work = self.vary(work);
        self.run_task(key, Class::First, work, Task::Line(line));
    }

    pub(super) fn run_task(&mut self, node: u32, class: Class, work: f64, task: Task) {
        if work == 0.0 && matches!(task, Task::Background) {
            return;
        }
        let cores = &mut self.nodes[node as usize].cores;
        cores.add(self.now, class, work, task);
        cores.new_alarm().into_iter().for_each(|time| self.events.push(time, Event::Cores { node }));
    }

    pub(super) fn class_of(&self, slot: u32) -> Class {
        if self.workload(slot).latency_sensitive { Class::First } else { Class::Second }
    }

    pub(super) fn finish_tasks(&mut self, node: u32) {
        let service = self.scenario.service;
        while let Some(task) = self.nodes[node as usize].cores.take_finished(self.now) {
            match task {
                Task::Line(line) => self.pass_line(node, line),
                Task::Init(id) | Task::Command(id) | Task::Stop(id) if !self.sandboxes.is_current(id) => {}
                Task::Init(id) => {
                    self.run_task(node, Class::First, service.create_background, Task::Background);
                    if let Some(shard) = self.sandboxes[id.slot].spare {
                        self.run_task(node, Class::First, service.create_ahead, Task::Spare(shard));
                    }
                    let wait = service.create_wait.draw(&mut self.random);
                    self.cue(id.slot, wait, Cue::Created);
                }
                Task::Command(id) => {
                    let wait = service.command_wait.draw(&mut self.random);
                    self.cue(id.slot, wait + service.round_trip, Cue::Result)
                }
                Task::Stop(id) => self.finish_stop(id.slot),
                Task::Spare(shard) => self.nodes[node as usize].spares_taken[shard as usize] -= 1,
                Task::Background => {}
            }
        }
        self.nodes[node as usize]
            .cores
            .new_alarm()
            .into_iter()
            .for_each(|time| self.events.push(time, Event::Cores { node }));
    }

    fn pass_line(&mut self, key: u32, line: u32) {
        let waiting = &mut self.nodes[key as usize].lines[line as usize];
        let id = waiting.pop_front().expect("a task is for the first in its line");
        if !waiting.is_empty() {
            self.serve_line(key, line);
        }
        if line.is_multiple_of(2) {
            return self.join_line(key, line + 1, id);
        }
        // A container's agent counts as the platform, but a guest boots in its sandbox's class.
        let boot = self.workload(id.slot).boot_cpu;
        let class = if boot > 0.0 { self.class_of(id.slot) } else { Class::First };
        let work = self.vary(self.work_of(id.slot)[1] + boot);
        self.run_task(key, class, work, Task::Init(id));
    }

    /// The create is over, and its trainer has the sandbox unless it has stopped waiting.
    pub(super) fn hand_over(&mut self, slot: u32) {
        let (key, is_in_time) = (self.sandboxes[slot].node, self.time_left(slot) > 0.0);
        self.outcome.waited_s.starting += self.sandboxes.enter(slot, Stage::Alive, self.now);
        self.end_try(slot, is_in_time);
        if is_in_time {
            return self.begin_life(slot);
        }
        self.leave_node(slot);
        self.refuse(slot, |refused| &mut refused.timeout);
        self.admit(key);
    }
}
