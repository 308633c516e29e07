//! A sandbox's life: its commands, a pause when its job is preempted, and its stop.

use std::time::Duration;

use dsec_sched::{Ending, State};

use super::World;
use super::node::Task;
use super::sandbox::{Cue, Stage};
use crate::contention;
use crate::jobs::TIME_TO_LIVE;
use crate::pool::Class;
use crate::scenario::Workload;

/// For each node and workload at each sample. Each stands for its share of the commands since the last.
const DRAWS: u32 = 8;
/// What is left for best-effort commands when the others want every core.
const CRUMBS: f64 = 0.01;

impl World<'_> {
    pub(super) fn begin_life(&mut self, slot: u32) {
        let (workload, clock) = (self.workload(slot), self.clock());
        self.sandboxes[slot].life.started(clock);
        self.note_birth(slot);
        self.count_active(slot, 1);
        if !self.take_memory(slot) {
            return;
        }
        let sandbox = &mut self.sandboxes[slot];
        let (lifetime, pause) = (sandbox.order.lifetime, self.jobs[sandbox.job as usize].pause);
        if !workload.has_script() {
            sandbox.ends = self.now + lifetime;
            self.cue(slot, lifetime, Cue::EndOfLife);
        }
        if let Some((from, _)) =
            pause.filter(|(from, _)| (self.now..self.sandboxes[slot].ends).contains(from))
        {
            self.cue(slot, from - self.now, Cue::Pause);
        }
        if self.simulates_commands() {
            self.keep_measuring(self.sandboxes[slot].node);
            self.think(slot);
        }
    }

    pub(super) fn simulates_commands(&self) -> bool {
        // A sampled workload would not feel a simulated one, nor the other way round.
        self.scenario.simulates_each_command || self.scenario.workloads.iter().any(Workload::has_script)
    }

    fn think(&mut self, slot: u32) {
        let workload = self.workload(slot);
        let Some(command) = self.sandboxes[slot].order.next_command(workload) else {
            return self.stop(slot, Ending::Stopped);
        };
        self.sandboxes[slot].next_cpu = command.cpu;
        self.cue(slot, command.think, Cue::Command);
    }

    pub(super) fn send_command(&mut self, slot: u32) {
        let service = self.scenario.service;
        let more = if self.sandboxes[slot].order.is_at_first_command() { service.first_command } else { 0.0 };
        let (class, overhead) = (self.class_of(slot), self.vary(service.command + more));
        let (clock, sandbox) = (self.clock(), &mut self.sandboxes[slot]);
        if let (State::Paused, Some((_, until))) =
            (sandbox.life.state(), self.jobs[sandbox.job as usize].pause)
        {
            return self.cue(slot, until - self.now, Cue::Command);
        }
        if sandbox.life.next_check(clock).is_none() || sandbox.life.begin_call().is_err() {
            return self.expire(slot);
        }
        sandbox.since = self.now;
        let (node, work) = (sandbox.node, sandbox.next_cpu + overhead);
        self.run_task(node, class, work, Task::Command(self.sandboxes.id(slot)));
    }

    pub(super) fn take_result(&mut self, slot: u32) {
        let (clock, sandbox) = (self.clock(), &mut self.sandboxes[slot]);
        sandbox.life.finish_call(clock);
        let began = sandbox.since;
        self.note_commands(began, self.now - began, 1);
        self.think(slot);
    }

    /// Records the commands of the last `period` on a node, and gives the cores that they kept busy.
    pub(super) fn sample_commands(&mut self, key: usize, period: f64) -> f64 {
        let (scenario, mut cores) = (self.scenario, f64::from(self.scenario.node.cores));
        let (service, work) =
            (scenario.service, |workload: &Workload| workload.command_cpu.mean() + scenario.service.command);
        let rest = |workload: &Workload| {
            (workload.think_time.mean() + service.round_trip + service.command_wait.mean()).max(1e-6)
        };
        if self.nodes[key].alive == 0 || self.simulates_commands() {
            return 0.0;
        }
        for is_sensitive in [true, false] {
            let counts = scenario.workloads.iter().zip(self.nodes[key].active.clone());
            let class: Vec<_> = counts
                .filter(|(workload, count)| workload.latency_sensitive == is_sensitive && *count > 0)
                .collect();
            let sandboxes: u32 = class.iter().map(|(_, count)| count).sum();
            let duty: f64 = class
                .iter()
                .map(|(workload, count)| f64::from(*count) * work(workload) / rest(workload))
                .sum();
            let contention =
                contention::among(sandboxes, duty / f64::from(sandboxes.max(1)), cores.max(CRUMBS));
            cores -= contention.busy_cores;
            for (workload, count) in class {
                let commands =
                    f64::from(count) * period / (rest(workload) + work(workload) * contention.slowdown);
                for _ in 0..DRAWS {
                    let cpu = workload.command_cpu.draw(&mut self.random) + service.command;
                    let weight = (commands / f64::from(DRAWS) + self.random.f64()) as u64;
                    let wait = service.command_wait.draw(&mut self.random);
                    self.note_commands(
                        self.now,
                        cpu * contention.slowdown + service.round_trip + wait,
                        weight,
                    );
                }
            }
        }
        f64::from(scenario.node.cores) - cores
    }

    pub(super) fn pause(&mut self, slot: u32) {
        let (clock, sandbox) = (self.clock(), &mut self.sandboxes[slot]);
        let (from, until) = self.jobs[sandbox.job as usize].pause.expect("its job was preempted");
        sandbox.life.pause(clock, Duration::from_secs_f64(TIME_TO_LIVE));
        sandbox.ends += until - from;
        self.count_active(slot, -1);
        self.swap_out(slot);
        self.cue(slot, (until - self.now).min(TIME_TO_LIVE + 1.0), Cue::Resume);
    }

    pub(super) fn resume(&mut self, slot: u32) {
        let (clock, life) = (self.clock(), &mut self.sandboxes[slot].life);
        if life.next_check(clock).is_none() {
            return self.expire(slot);
        }
        life.resume(clock);
        self.count_active(slot, 1);
        self.take_memory(slot);
    }

    pub(super) fn end_life(&mut self, slot: u32) {
        match self.sandboxes[slot].ends - self.now {
            left if left > 1e-6 => self.cue(slot, left, Cue::EndOfLife),
            _ => self.stop(slot, Ending::Stopped),
        }
    }

    fn expire(&mut self, slot: u32) {
        self.outcome.ended_early.expired += 1;
        self.stop(slot, Ending::Expired);
    }

    pub(super) fn stop(&mut self, slot: u32, ending: Ending) {
        self.end(slot, ending);
        let work = self.vary(self.scenario.service.stop);
        self.run_task(self.sandboxes[slot].node, Class::First, work, Task::Stop(self.sandboxes.id(slot)));
    }

    pub(super) fn end(&mut self, slot: u32, ending: Ending) {
        if self.sandboxes[slot].life.state() == State::Running {
            self.count_active(slot, -1);
        }
        self.sandboxes[slot].life.end(ending);
        self.sandboxes.enter(slot, Stage::Stopping, self.now);
        self.note_death(slot);
    }

    pub(super) fn finish_stop(&mut self, slot: u32) {
        let key = self.sandboxes[slot].node;
        self.run_task(key, Class::First, self.scenario.service.stop_background, Task::Background);
        self.leave_node(slot);
        self.forget(slot);
        self.admit(key);
    }

    fn count_active(&mut self, slot: u32, change: i32) {
        let workload = usize::from(self.sandboxes[slot].workload);
        let count = &mut self.node_of(slot).active[workload];
        *count = count.wrapping_add_signed(change);
    }
}
