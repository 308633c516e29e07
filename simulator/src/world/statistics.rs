//! What is counted as the run goes, and the samples for its plots.

use super::{Event, World};
use crate::outcome::{Latencies, Outcome, Sample};

/// About how many samples cover the time in which jobs arrive.
const SAMPLES: f64 = 1440.0;
/// After each so many, they come half as often.
const MAX_SAMPLES: usize = 4096;
/// What counts as the surge goes on for this long after its last job.
const SURGE_TAIL: f64 = 300.0;

#[derive(Debug, Default)]
pub struct Statistics {
    pub alive: u64,
    pub layers_wanted: u64,
    pub layers_missed: u64,
    pub samples_taken: usize,
    start: f64,
    period: f64,
    /// The integral of `alive`, and the time that it is up to.
    sandbox_seconds: (f64, f64),
    offers: Meter,
    births: Meter,
    creates: [Latencies; 2],
    commands: [Latencies; 2],
    recent_creates: Vec<f64>,
    /// Of the cores and of the store, at the last sample.
    work_done: [f64; 2],
}

/// Counts by the second.
#[derive(Debug, Default)]
struct Meter {
    second: u64,
    count: u64,
    most_lately: u64,
    most: u64,
}

impl Meter {
    fn note(&mut self, now: f64) {
        self.count =
            if std::mem::replace(&mut self.second, now as u64) == now as u64 { self.count + 1 } else { 1 };
        (self.most_lately, self.most) = (self.most_lately.max(self.count), self.most.max(self.count));
    }
}

impl World<'_> {
    pub(super) fn begin_sampling(&mut self) {
        let span = self.jobs.last().map_or(0.0, |job| job.start) - self.now;
        let statistics = &mut self.statistics;
        (statistics.start, statistics.period) = (self.now, (span / SAMPLES).max(0.05));
        statistics.sandbox_seconds.1 = self.now;
        self.events.push(self.now + statistics.period, Event::Sample);
    }

    pub(super) fn note_offer(&mut self) {
        self.outcome.sandboxes_offered += 1;
        self.statistics.offers.note(self.now);
    }

    pub(super) fn note_birth(&mut self, slot: u32) {
        let (offered, node) = (self.sandboxes[slot].offered, self.sandboxes[slot].node);
        self.count_alive(slot, 1);
        self.outcome.sandboxes_created += 1;
        self.outcome.created_on_burst_nodes += u64::from(node >= self.scenario.cluster.nodes);
        self.outcome.peak_concurrency = self.outcome.peak_concurrency.max(self.statistics.alive);
        self.statistics.births.note(self.now);
        self.statistics.recent_creates.push(self.now - offered);
        let kinds = self.kinds_at(offered);
        self.statistics.creates[..kinds].iter_mut().for_each(|times| times.record(self.now - offered, 1));
    }

    pub(super) fn note_death(&mut self, slot: u32) {
        self.count_alive(slot, -1);
    }

    pub(super) fn note_commands(&mut self, began: f64, latency: f64, count: u64) {
        let kinds = self.kinds_at(began);
        self.statistics.commands[..kinds].iter_mut().for_each(|times| times.record(latency, count));
    }

    /// Whether a latency counts for the whole run alone, or for the surge too.
    fn kinds_at(&self, time: f64) -> usize {
        1 + usize::from(
            self.scenario
                .surge
                .is_some_and(|surge| (0.0..=surge.length + SURGE_TAIL).contains(&(time - surge.start))),
        )
    }

    fn count_alive(&mut self, slot: u32, change: i32) {
        self.integrate();
        self.statistics.alive = self.statistics.alive.wrapping_add_signed(change.into());
        let node = self.node_of(slot);
        node.alive = node.alive.wrapping_add_signed(change);
    }

    fn integrate(&mut self) {
        let (sum, until) = &mut self.statistics.sandbox_seconds;
        *sum += self.statistics.alive as f64 * (self.now - std::mem::replace(until, self.now));
    }

    pub(super) fn sample(&mut self) {
        let (scenario, period, now) = (self.scenario, self.statistics.period, self.now);
        let sampled_cores: f64 = (0..self.nodes.len()).map(|key| self.sample_commands(key, period)).sum();
        let work_done =
            [self.nodes.iter_mut().map(|node| node.cores.work_done(now)).sum(), self.store.work_done(now)];
        let before = std::mem::replace(&mut self.statistics.work_done, work_done);
        let [cores, store] = [0, 1].map(|index| (work_done[index] - before[index]).max(0.0) / period);
        let regular = &self.nodes[..scenario.cluster.nodes as usize];
        let memory = || regular.iter().map(|node| node.memory.used / scenario.node.memory);
        let mut counts: Vec<_> = regular.iter().map(|node| f64::from(node.alive)).collect();
        let mut creates = std::mem::take(&mut self.statistics.recent_creates);
        let sample = Sample {
            time_s: now,
            sandboxes: self.statistics.alive as f64,
            waiting: self.nodes.iter().map(|node| node.queued.len() as f64).sum(),
            creates_per_second: std::mem::take(&mut self.statistics.births.most_lately) as f64,
            create_p50_s: quantile(&mut creates, 0.5),
            create_p99_s: quantile(&mut creates, 0.99),
            fewest_on_a_node: quantile(&mut counts, 0.0),
            median_on_a_node: quantile(&mut counts, 0.5),
            most_on_a_node: quantile(&mut counts, 1.0),
            memory_share: memory().sum::<f64>() / regular.len() as f64,
            fullest_memory_share: memory().fold(0.0, f64::max),
            cpu_share: ((cores + sampled_cores) / (self.nodes.len() as f64 * f64::from(scenario.node.cores)))
                .min(1.0),
            store_bytes_per_second: store * scenario.node.fetch_rate,
        };
        self.keep(sample);
        self.statistics.samples_taken += 1;
        if self.statistics.samples_taken.is_multiple_of(MAX_SAMPLES) {
            self.statistics.period *= 2.0;
        }
        self.events.push(now + self.statistics.period, Event::Sample);
    }

    /// Leaves out the long tail in which the last few sandboxes end.
    fn keep(&mut self, sample: Sample) {
        if sample.sandboxes >= self.outcome.at_peak.sandboxes {
            self.outcome.at_peak = sample;
        }
        if self.jobs_started < self.jobs.len()
            || self.sandboxes.count() as u64 > self.outcome.peak_concurrency / 100
        {
            self.outcome.samples.push(sample);
        }
    }

    pub(super) fn conclude(mut self) -> Outcome {
        self.integrate();
        let Statistics { creates, commands, start, layers_wanted, layers_missed, .. } = &self.statistics;
        let (scenario, elapsed) = (self.scenario, self.now - start);
        // Over the time in which load is offered, unless all comes at once.
        let span =
            if scenario.is_peak_hour || scenario.duration == 0.0 { elapsed } else { scenario.duration };
        Outcome {
            seed: scenario.seed,
            nodes: scenario.cluster.nodes,
            burst_nodes: scenario.cluster.burst_nodes,
            mean_concurrency: self.statistics.sandbox_seconds.0 / span.max(1e-9),
            peak_creates_per_second: self.statistics.births.most,
            peak_offered_per_second: self.statistics.offers.most,
            completion_s: elapsed,
            create_latency_s: creates[0].percentiles(),
            command_latency_s: commands[0].percentiles(),
            surge_create_latency_s: scenario.surge.map(|_| creates[1].percentiles()),
            surge_command_latency_s: scenario.surge.map(|_| commands[1].percentiles()),
            cache_hit_share: 1.0 - *layers_missed as f64 / (*layers_wanted).max(1) as f64,
            events: self.events.scheduled,
            parameters: scenario.parameters.clone(),
            ..self.outcome
        }
    }
}

/// Not a number, if there are no values.
fn quantile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    *values.select_nth_unstable_by((last as f64 * share).round() as usize, f64::total_cmp).1
}
