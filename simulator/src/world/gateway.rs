//! Trainers' creates, and the gateways that place them. Each gateway has a view of its own, as old as its last poll.

use std::time::Duration;

use dsec_proto::message::Backend;
use dsec_sched::Lifecycle;
use dsec_sched::placement::{Fleet, Policy, Report, Room, Search, Try, Wish, Work};
use dsec_sched::quota::Amount;

use super::sandbox::{Cue, Sandbox, Stage};
use super::{Event, World};
use crate::jobs::TIME_TO_LIVE;
use crate::outcome::Refused;
use crate::scenario::{Scenario, Workload};

#[derive(Debug)]
pub struct Gateway {
    pub fleet: Fleet,
    busy_until: f64,
    /// The nodes whose next report will differ from their last. The others need no poll.
    changed: Vec<u32>,
    /// A node, an image, and whether it has come or gone.
    pub image_news: Vec<(u32, u32, bool)>,
}

impl Gateway {
    pub fn new(Scenario { cluster, .. }: &Scenario) -> Self {
        let fleet = Fleet::new(Policy { sample: cluster.sample as usize, burst_above: cluster.burst_above });
        Self { fleet, busy_until: 0.0, changed: Vec::new(), image_news: Vec::new() }
    }
}

const ONE: Amount = dsec_sched::quota::Each([1, 0, 0, 0, 0, 0]);

fn work_of(workload: &Workload) -> Work {
    Work::sandbox(Backend::Container, workload.gpus)
}

impl World<'_> {
    pub(super) fn start_job(&mut self) {
        self.jobs_started += 1;
        if let Some(next) = self.jobs.get(self.jobs_started) {
            self.events.push(next.start, Event::StartJob);
        }
        if self.jobs_started <= self.jobs.len() {
            self.submit(self.jobs_started as u32 - 1);
        }
    }

    /// A job has one client, and so one gateway.
    pub(super) fn submit(&mut self, number: u32) {
        let job = &mut self.jobs[number as usize];
        let (index, workload) = (job.workload, &self.scenario.workloads[job.workload]);
        let order = job.submit(workload);
        job.next_time(workload)
            .into_iter()
            .for_each(|time| self.events.push(time, Event::Submit { job: number }));
        self.note_offer();
        if workload.quota > 0 {
            let (tree, accounts) = &mut self.quotas;
            if accounts.check(tree, &workload.name, ONE).is_err() {
                self.outcome.refused.quota += 1;
                return;
            }
            accounts.add(&workload.name, ONE);
        }
        let gateway = number % self.scenario.cluster.gateways;
        let slot = self.sandboxes.add(Sandbox {
            order,
            job: number,
            workload: index as u8,
            gateway: gateway as u8,
            stage: Stage::Placing,
            offered: self.now,
            since: self.now,
            search: Search::default(),
            queue_for: 0.0,
            node: 0,
            place: 0,
            ticket: None,
            gpu_ticket: None,
            spare: None,
            life: Lifecycle::new(Duration::from_secs_f64(TIME_TO_LIVE)),
            next_cpu: 0.0,
            ends: f64::INFINITY,
            resident: 0.0,
            cold: 0.0,
        });
        self.place(slot);
    }

    pub(super) fn place(&mut self, slot: u32) {
        let (workload, left) = (self.workload(slot), self.time_left(slot));
        if left <= 0.0 {
            return self.refuse(slot, |refused| &mut refused.timeout);
        }
        let sandbox = &mut self.sandboxes[slot];
        let (gateway, (base, workspace)) =
            (&mut self.gateways[usize::from(sandbox.gateway)], sandbox.order.layers);
        let known =
            if self.scenario.mechanisms.prefer_cached { 1 + usize::from(workspace.is_some()) } else { 0 };
        let images = &[base, workspace.unwrap_or(base)][..known];
        let wish = Wish { work: work_of(workload), images, may_burst: workload.may_burst, avoid: &[] };
        let Some(Try { node, queue_for }) =
            sandbox.search.next(&gateway.fleet, wish, Duration::from_secs_f64(left), &mut self.random)
        else {
            return self.refuse(slot, |refused| &mut refused.no_room);
        };
        gateway.fleet.start(node, &wish);
        gateway.busy_until = gateway.busy_until.max(self.now) + self.scenario.service.gateway;
        (sandbox.node, sandbox.queue_for) =
            (node, queue_for.map_or(f64::INFINITY, |time| time.as_secs_f64()));
        let delay = gateway.busy_until - self.now + self.scenario.service.round_trip;
        self.cue(slot, delay, Cue::Arrive);
    }

    pub(super) fn time_left(&self, slot: u32) -> f64 {
        self.sandboxes[slot].offered + self.workload(slot).timeout - self.now
    }

    /// The node's answer reaches the gateway.
    pub(super) fn end_try(&mut self, slot: u32, is_made: bool) {
        let Sandbox { gateway, node, .. } = self.sandboxes[slot];
        let work = work_of(self.workload(slot));
        self.gateways[usize::from(gateway)].fleet.finish(node, work, is_made);
        self.note_change(node);
    }

    pub(super) fn refuse(&mut self, slot: u32, reason: impl FnOnce(&mut Refused) -> &mut u64) {
        *reason(&mut self.outcome.refused) += 1;
        self.forget(slot);
    }

    pub(super) fn forget(&mut self, slot: u32) {
        let workload = self.workload(slot);
        if workload.quota > 0 {
            self.quotas.1.remove(&workload.name, ONE);
        }
        self.sandboxes.remove(slot);
    }

    pub(super) fn note_change(&mut self, node: u32) {
        let (period, unpolled) = (self.scenario.cluster.poll_period, &mut self.nodes[node as usize].unpolled);
        for (number, gateway) in
            (0..).zip(&mut self.gateways).filter(|(number, _)| *unpolled >> number & 1 == 0)
        {
            if gateway.changed.is_empty() {
                let phase = f64::from(number) / f64::from(self.scenario.cluster.gateways);
                let next = (((self.now / period - phase).floor() + 1.0 + phase) * period).max(self.now);
                self.events.push(next, Event::Poll { gateway: number });
            }
            gateway.changed.push(node);
        }
        *unpolled = u64::MAX;
    }

    pub(super) fn poll(&mut self, number: u32) {
        let Gateway { fleet, changed, image_news, .. } = &mut self.gateways[number as usize];
        for key in changed.drain(..) {
            let node = &mut self.nodes[key as usize];
            node.unpolled &= !(1 << number);
            let load = node.admission.load();
            let report = Report {
                permits: Room { size: load.permits, wanted: (load.taken + load.queued) as u32 },
                pending: ((load.taken + load.queued) as u32).saturating_sub(node.alive),
                gpus: node.gpus.load(),
                memory_used: node.memory.used / self.scenario.node.memory,
                is_burst: key >= self.scenario.cluster.nodes,
                ..Report::default()
            };
            if node.down_since.is_none() {
                fleet.observe(key, report, fleet.mark(key));
            }
        }
        image_news.drain(..).for_each(|(node, image, is_warm)| fleet.set_warm(node, image, is_warm));
    }
}
