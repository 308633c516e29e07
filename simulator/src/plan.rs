//! The fewest nodes that meet some targets, and the most load under which a cluster does.

use std::num::NonZero;

use serde::Serialize;

use crate::outcome::{Percentiles, Waits};
use crate::scenario::MAX_NODES;
use crate::scenario::units::Unit::{Share, Time};
use crate::{Error, Outcome, Result, Scenario};

/// The search for the most load ends within this ratio, and goes no further than the second.
const LOAD_PRECISION: f64 = 1.03;
const MAX_LOAD: f64 = 16.0;
/// If so many doublings of a cluster in a row bring it less than a tenth nearer, no size will do.
const FUTILE_DOUBLINGS: u32 = 2;

/// Each holds for the whole run, and for its surge alone.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Targets {
    pub create_p99_s: f64,
    pub command_p99_s: Option<f64>,
    /// Of all creates: those that are refused, or whose node has no memory for them.
    pub refused_share: f64,
}

#[derive(Debug, Serialize)]
pub struct Plan {
    pub nodes: u32,
    /// What gives out with one node fewer.
    pub binding_resource: Option<&'static str>,
    pub nodes_with_a_spare: u32,
    /// How many times the load those hold while one is down.
    pub headroom_with_a_node_down: f64,
    pub targets: Targets,
    pub seeds: u32,
    /// With `nodes`, and the seed that came nearest to missing a target.
    pub worst: Outcome,
}

#[derive(Debug, Serialize)]
pub struct Saturation {
    /// How many times the scenario's load the cluster holds.
    pub load: f64,
    pub peak_concurrency: u64,
    /// Nothing, if it holds the most that is tried.
    pub binding_resource: Option<&'static str>,
}

pub struct Planner<'a> {
    pub targets: Targets,
    pub seeds: u32,
    /// Is told of each trial: its nodes, its load, and whether it met the targets.
    pub progress: &'a dyn Fn(u32, f64, bool),
}

impl std::fmt::Debug for Planner<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.targets.fmt(formatter)
    }
}

impl Planner<'_> {
    /// It takes more nodes to be no worse.
    pub fn plan(&self, scenario: &Scenario) -> Result<Plan> {
        let with_nodes = |nodes| {
            let mut scenario = scenario.clone();
            scenario.cluster.nodes = nodes;
            scenario
        };
        let (mut enough, mut short, mut futile) = (self.trial(scenario, 1.0)?, None::<Outcome>, 0);
        while self.targets.strain(&enough) > 1.0 {
            let is_futile = short.as_ref().is_some_and(|last| !self.targets.has_gained(last, &enough));
            futile = if is_futile { futile + 1 } else { 0 };
            if futile == FUTILE_DOUBLINGS || enough.nodes == MAX_NODES {
                return Err(self.targets.despair(scenario, &enough));
            }
            let larger = self.trial(&with_nodes((2 * enough.nodes).min(MAX_NODES)), 1.0)?;
            short = Some(std::mem::replace(&mut enough, larger));
        }
        while let too_few = short.as_ref().map_or(0, |short| short.nodes)
            && enough.nodes > too_few + 1
        {
            // A cluster that is far too small takes long to simulate, so the first steps down are short.
            let nodes = if short.is_some() { too_few.midpoint(enough.nodes) } else { enough.nodes * 3 / 4 };
            match self.trial(&with_nodes(nodes), 1.0)? {
                outcome if self.targets.strain(&outcome) <= 1.0 => enough = outcome,
                outcome => short = Some(outcome),
            }
        }
        Ok(Plan {
            nodes: enough.nodes,
            binding_resource: short.map(|short| self.targets.culprit(&short)),
            nodes_with_a_spare: enough.nodes + 1,
            headroom_with_a_node_down: self.search_load(&with_nodes(enough.nodes), enough.clone())?.load,
            targets: self.targets,
            seeds: self.seeds,
            worst: enough,
        })
    }

    pub fn saturation(&self, scenario: &Scenario) -> Result<Saturation> {
        self.search_load(scenario, self.trial(scenario, 1.0)?)
    }

    /// `outcome` is that of the scenario as it is.
    fn search_load(&self, scenario: &Scenario, mut outcome: Outcome) -> Result<Saturation> {
        let (mut found, mut load, mut too_much) =
            (Saturation { load: 0.0, peak_concurrency: 0, binding_resource: None }, 1.0, None);
        let mut step = LOAD_PRECISION.powi(4);
        loop {
            if self.targets.strain(&outcome) <= 1.0 {
                (found.load, found.peak_concurrency) = (load, outcome.peak_concurrency);
            } else {
                (too_much, found.binding_resource) = (Some(load), Some(self.targets.culprit(&outcome)));
            }
            load = match too_much {
                None if load >= MAX_LOAD => return Ok(found),
                None => (load * step).min(MAX_LOAD),
                Some(limit) if limit <= (found.load * LOAD_PRECISION).max(1.0 / MAX_LOAD) => {
                    return Ok(found);
                }
                Some(limit) if found.load == 0.0 => limit / step,
                Some(limit) => (limit * found.load).sqrt(),
            };
            step *= step.min(1.5);
            outcome = self.trial(scenario, load)?;
        }
    }

    /// The worst of the seeds, which run side by side. It stops at the first that miss a target.
    fn trial(&self, scenario: &Scenario, load: f64) -> Result<Outcome> {
        let seeds: Vec<_> = (0..self.seeds.max(1)).map(|offset| scenario.seed + u64::from(offset)).collect();
        let mut outcomes = Vec::new();
        for batch in seeds.chunks(std::thread::available_parallelism().map_or(1, NonZero::get)) {
            let run = |seed| crate::run(&Scenario { seed, ..scenario.clone().with_load(load) }, |_, _| ());
            std::thread::scope(|scope| {
                let runs: Vec<_> = batch.iter().map(|seed| scope.spawn(move || run(*seed))).collect();
                runs.into_iter().try_for_each(|run| {
                    run.join().expect("a run does not panic").map(|outcome| outcomes.push(outcome))
                })
            })?;
            if outcomes.iter().any(|outcome| self.targets.strain(outcome) > 1.0) {
                break;
            }
        }
        let worst = outcomes
            .into_iter()
            .max_by(|one, other| self.targets.strain(one).total_cmp(&self.targets.strain(other)));
        let worst = worst.expect("there is at least one seed");
        (self.progress)(scenario.cluster.nodes, load, self.targets.strain(&worst) <= 1.0);
        Ok(worst)
    }
}

impl Targets {
    /// The refusals, the creates' p99 and the commands' p99.
    fn figures(outcome: &Outcome) -> [f64; 3] {
        let worse =
            |all: Percentiles, surge: Option<Percentiles>| all.p99.max(surge.map_or(0.0, |surge| surge.p99));
        [
            outcome.failed_share(),
            worse(outcome.create_latency_s, outcome.surge_create_latency_s),
            worse(outcome.command_latency_s, outcome.surge_command_latency_s),
        ]
    }

    /// Each figure over its target.
    fn strains(&self, outcome: &Outcome) -> [f64; 3] {
        let (figures, targets) = (
            Self::figures(outcome),
            [self.refused_share, self.create_p99_s, self.command_p99_s.unwrap_or(f64::MAX)],
        );
        std::array::from_fn(|index| figures[index] / targets[index].max(1e-12))
    }

    fn strain(&self, outcome: &Outcome) -> f64 {
        self.strains(outcome).into_iter().fold(0.0, f64::max)
    }

    /// A cluster that is far too small refuses nearly all at any size, so there it is the sandboxes that count.
    fn has_gained(&self, before: &Outcome, after: &Outcome) -> bool {
        self.strain(after) < 0.9 * self.strain(before)
            || after.sandboxes_created as f64 > 1.1 * before.sandboxes_created as f64
    }

    fn culprit(&self, outcome: &Outcome) -> &'static str {
        let ([refusals, creates, _], Waits { gateway, layers, seats, memory, gpus, starting }) =
            (self.strains(outcome), outcome.waited_s);
        let (refused, killed) = (outcome.refused, outcome.ended_early.out_of_memory);
        let waits = [
            (gateway, "gateways"),
            (layers, "fetching layers"),
            (seats, "seats"),
            (memory, "memory"),
            (gpus, "GPUs"),
            (starting, "starting sandboxes"),
        ];
        match [refused.quota, killed, refused.no_room, refused.timeout]
            .into_iter()
            .enumerate()
            .max_by_key(|(_, count)| *count)
        {
            _ if refusals.max(creates) <= 1.0 => "cores",
            Some((0, _)) if refusals > 1.0 => "quota",
            Some((1, _)) if refusals > 1.0 => "memory",
            Some((2, _)) if refusals > 1.0 => {
                if memory > seats {
                    "memory"
                } else {
                    "seats"
                }
            }
            _ => {
                waits.into_iter().max_by(|one, other| one.0.total_cmp(&other.0)).map_or("", |(_, name)| name)
            }
        }
    }

    fn despair(&self, scenario: &Scenario, outcome: &Outcome) -> Error {
        let ([refused, create, command], [refusals, creates, _]) =
            (Self::figures(outcome), self.strains(outcome));
        let miss = match () {
            () if refusals > 1.0 => format!(
                "{} of creates fail, against a target of {}",
                Share.show(refused),
                Share.show(self.refused_share)
            ),
            () if creates > 1.0 => format!(
                "a create's p99 is {}, against a target of {}",
                Time.show(create),
                Time.show(self.create_p99_s)
            ),
            () => format!("a command's p99 is {}", Time.show(command)),
        };
        let cause = match self.culprit(outcome) {
            "quota" => "a workload's quota refuses them".into(),
            "cores" => "that is the commands' own work".into(),
            "gateways" => format!("the time goes in the {} gateways", scenario.cluster.gateways),
            "fetching layers" => {
                "the time goes in fetching layers, which the store's bandwidth and a node's fetch_rate bound"
                    .into()
            }
            "starting sandboxes" => "that is what one create takes on an idle node".into(),
            other => format!("one node has too little of {other} for some sandboxes"),
        };
        Error::Unattainable(format!(
            "no cluster size meets the targets: with {} nodes {miss}, and more nodes hardly help, since {cause}",
            outcome.nodes
        ))
    }
}
