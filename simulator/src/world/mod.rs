//! The state of a simulated cluster, and the loop that moves it on. Each part of the model is a file beside this.

mod checks;
mod commands;
mod faults;
mod gateway;
mod gpus;
mod layers;
mod memory;
mod node;
mod sandbox;
mod statistics;

use std::time::Duration;

use dsec_sched::quota::{Accounts, Each, Tree};
use fastrand::Rng;

use self::gateway::Gateway;
use self::layers::Fetch;
use self::node::Node;
use self::sandbox::{Cue, Id, Sandboxes};
use self::statistics::Statistics;
use crate::events::Events;
use crate::jobs::{self, Job};
use crate::pool::Pool;
use crate::scenario::{Scenario, Workload};
use crate::spread::Spread;
use crate::{Outcome, Result};

#[derive(Clone, Copy, Debug)]
enum Event {
    StartJob,
    Submit {
        job: u32,
    },
    /// Dropped if the sandbox has moved on since.
    Sandbox(Id, Cue),
    Cores {
        node: u32,
    },
    Store,
    Fetched(Fetch),
    Measure {
        node: u32,
    },
    Poll {
        gateway: u32,
    },
    Failure,
    Noticed {
        node: u32,
    },
    Repaired {
        node: u32,
    },
    Sample,
}

struct World<'a> {
    scenario: &'a Scenario,
    now: f64,
    events: Events<Event>,
    random: Rng,
    jobs: Vec<Job>,
    jobs_started: usize,
    sandboxes: Sandboxes,
    gateways: Vec<Gateway>,
    nodes: Vec<Node>,
    store: Pool<Option<Fetch>>,
    quotas: (Tree, Accounts),
    statistics: Statistics,
    outcome: Outcome,
}

/// `progress` is told how many of how many sandboxes have been offered.
pub fn run(scenario: &Scenario, mut progress: impl FnMut(u64, u64)) -> Result<Outcome> {
    let (mut world, (_, end)) = (World::new(scenario)?, jobs::peak_hour(scenario)?);
    let total = world.jobs.iter().map(|job| u64::from(job.size)).sum();
    while (world.outcome.sandboxes_offered < total || world.sandboxes.count() > 0)
        && let Some((time, event)) = world.events.pop().filter(|(time, _)| *time <= end)
    {
        world.check_time(time)?;
        world.now = time;
        world.handle(event);
        if matches!(event, Event::Sample) {
            world.check()?;
            progress(world.outcome.sandboxes_offered, total);
        }
    }
    world.check_at_end(end.is_finite())?;
    Ok(world.conclude())
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario) -> Result<Self> {
        let (cluster, jobs) = (scenario.cluster, jobs::generate(scenario)?);
        let quota = |workload: &Workload| {
            Each([(workload.quota > 0).then_some(workload.quota.into()), None, None, None, None, None])
        };
        let mut world = Self {
            scenario,
            now: jobs.first().map_or(0.0, |job| job.start),
            events: Events::new(),
            random: Rng::with_seed(!scenario.seed ^ scenario.noise << 32),
            jobs,
            jobs_started: 0,
            sandboxes: Sandboxes::default(),
            gateways: (0..cluster.gateways).map(|_| Gateway::new(scenario)).collect(),
            nodes: (0..cluster.nodes + cluster.burst_nodes).map(|key| Node::new(scenario, key, 0)).collect(),
            store: Pool::new(cluster.store_bandwidth / scenario.node.fetch_rate),
            quotas: (
                Tree(scenario.workloads.iter().map(|each| (each.name.clone(), quota(each))).collect()),
                Accounts::default(),
            ),
            statistics: Statistics::default(),
            outcome: Outcome::default(),
        };
        (0..cluster.nodes + cluster.burst_nodes).for_each(|node| world.note_change(node));
        (0..cluster.gateways).for_each(|gateway| world.poll(gateway));
        world.events.push(world.now, Event::StartJob);
        world.begin_sampling();
        world.plan_failure();
        Ok(world)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::StartJob => self.start_job(),
            Event::Submit { job } => self.submit(job),
            Event::Sandbox(id, cue) if self.sandboxes.is_current(id) => self.follow(id.slot, cue),
            Event::Sandbox(..) => {}
            Event::Cores { node } => self.finish_tasks(node),
            Event::Store => self.finish_reads(),
            Event::Fetched(fetch) => self.finish_fetch(fetch),
            Event::Measure { node } => self.measure_again(node),
            Event::Poll { gateway } => self.poll(gateway),
            Event::Failure => self.fail_a_node(),
            Event::Noticed { node } => self.notice_failure(node),
            Event::Repaired { node } => self.repair(node),
            Event::Sample => self.sample(),
        }
    }

    fn follow(&mut self, slot: u32, cue: Cue) {
        match cue {
            Cue::Place => self.place(slot),
            Cue::Arrive => self.arrive(slot),
            Cue::HasGpus => self.queue(slot),
            Cue::LeaveQueue => self.leave_queue(slot),
            Cue::Created => self.hand_over(slot),
            Cue::Command => self.send_command(slot),
            Cue::Result => self.take_result(slot),
            Cue::Pause => self.pause(slot),
            Cue::Resume => self.resume(slot),
            Cue::EndOfLife => self.end_life(slot),
        }
    }

    fn cue(&mut self, slot: u32, delay: f64, cue: Cue) {
        self.events.push(self.now + delay.max(0.0), Event::Sandbox(self.sandboxes.id(slot), cue));
    }

    fn workload(&self, slot: u32) -> &'a Workload {
        &self.scenario.workloads[usize::from(self.sandboxes[slot].workload)]
    }

    /// As `dsec_sched` takes it.
    fn clock(&self) -> Duration {
        Duration::from_nanos((self.now * 1e9) as u64)
    }

    /// A service time with this mean.
    fn vary(&mut self, mean: f64) -> f64 {
        let sigma = self.scenario.service.variation;
        if mean == 0.0 {
            0.0
        } else {
            Spread::LogNormal { median: mean / (1.0 + sigma * sigma / 2.0), sigma }.draw(&mut self.random)
        }
    }
}
