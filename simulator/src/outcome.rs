//! What a run found.

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::scenario::Parameter;
use crate::scenario::units::Unit::{Bandwidth, Bytes, Count, Rate, Share, Time};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Outcome {
    pub seed: u64,
    pub nodes: u32,
    pub burst_nodes: u32,
    pub sandboxes_offered: u64,
    pub sandboxes_created: u64,
    pub created_on_burst_nodes: u64,
    pub refused: Refused,
    pub ended_early: EndedEarly,
    pub peak_concurrency: u64,
    pub mean_concurrency: f64,
    pub peak_creates_per_second: u64,
    pub peak_offered_per_second: u64,
    /// From the first create to the last stop.
    pub completion_s: f64,
    pub create_latency_s: Percentiles,
    pub command_latency_s: Percentiles,
    /// The same, for those that began during the surge or in the five minutes after it.
    pub surge_create_latency_s: Option<Percentiles>,
    pub surge_command_latency_s: Option<Percentiles>,
    /// The sample with the most sandboxes.
    pub at_peak: Sample,
    pub waited_s: Waits,
    pub fetched_bytes: f64,
    pub reclaimed_bytes: f64,
    pub cache_hit_share: f64,
    pub node_failures: u32,
    pub events: u64,
    pub parameters: Vec<Parameter>,
    #[serde(skip)]
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Refused {
    pub timeout: u64,
    pub no_room: u64,
    pub quota: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct EndedEarly {
    pub node_failed: u64,
    pub out_of_memory: u64,
    pub expired: u64,
}

/// Where creates spent their time, in all.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Waits {
    pub gateway: f64,
    pub layers: f64,
    pub seats: f64,
    pub memory: f64,
    pub gpus: f64,
    pub starting: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentiles {
    pub count: u64,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// The cluster at one moment. Rates and latencies are since the last sample.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Sample {
    pub time_s: f64,
    pub sandboxes: f64,
    pub waiting: f64,
    /// In the busiest second.
    pub creates_per_second: f64,
    pub create_p50_s: f64,
    pub create_p99_s: f64,
    pub fewest_on_a_node: f64,
    pub median_on_a_node: f64,
    pub most_on_a_node: f64,
    pub memory_share: f64,
    pub fullest_memory_share: f64,
    pub cpu_share: f64,
    pub store_bytes_per_second: f64,
}

/// In microseconds, to three digits.
#[derive(Clone, Debug)]
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("it is below 6"))
    }
}

impl Latencies {
    pub fn record(&mut self, seconds: f64, count: u64) {
        // It grows to fit, up to centuries.
        let _ = self.0.record_n((seconds * 1e6).round() as u64, count);
    }

    pub fn percentiles(&self) -> Percentiles {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|share| self.0.value_at_quantile(share) as f64 / 1e6);
        Percentiles { count: self.0.len(), mean: self.0.mean() / 1e6, p50, p90, p99, p999, max }
    }
}

impl Percentiles {
    pub fn show(&self) -> String {
        let [p50, p90, p99, max] = [self.p50, self.p90, self.p99, self.max].map(|time| Time.show(time));
        if self.count == 0 { "none".into() } else { format!("p50 {p50}, p90 {p90}, p99 {p99}, max {max}") }
    }
}

impl Outcome {
    /// Of those offered: the refused, and those that a node had no memory for.
    pub fn failed_share(&self) -> f64 {
        let Refused { timeout, no_room, quota } = self.refused;
        (timeout + no_room + quota + self.ended_early.out_of_memory) as f64
            / self.sandboxes_offered.max(1) as f64
    }

    /// Each figure with its name.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let (count, peak) = (|count: u64| Count.show(count as f64), &self.at_peak);
        let (Refused { timeout, no_room, quota }, EndedEarly { node_failed, out_of_memory, expired }) =
            (self.refused, self.ended_early);
        let [fewest, median, most] =
            [peak.fewest_on_a_node, peak.median_on_a_node, peak.most_on_a_node].map(|each| Count.show(each));
        let [memory, fullest, cpu] =
            [peak.memory_share, peak.fullest_memory_share, peak.cpu_share].map(|each| Share.show(each));
        let busiest_store =
            self.samples.iter().map(|sample| sample.store_bytes_per_second).fold(0.0, f64::max);
        let burst = format!("{}, which made {}", self.burst_nodes, count(self.created_on_burst_nodes));
        let rows = [
            ("Nodes", Some(format!("{}, with {} failures", count(self.nodes.into()), self.node_failures))),
            ("Burst nodes", (self.burst_nodes > 0).then_some(burst)),
            (
                "Sandboxes",
                Some(format!(
                    "{} created of {} offered",
                    count(self.sandboxes_created),
                    count(self.sandboxes_offered)
                )),
            ),
            (
                "Refused",
                Some(format!(
                    "{} at the timeout, {} for want of room, {} by quota",
                    count(timeout),
                    count(no_room),
                    count(quota)
                )),
            ),
            (
                "Ended early",
                Some(format!(
                    "{} with their node, {} for want of memory, {} expired",
                    count(node_failed),
                    count(out_of_memory),
                    count(expired)
                )),
            ),
            (
                "At once",
                Some(format!(
                    "{} at the peak, {} on average",
                    count(self.peak_concurrency),
                    Count.show(self.mean_concurrency)
                )),
            ),
            (
                "Busiest second",
                Some(format!(
                    "{} created, {} offered",
                    Rate.show(self.peak_creates_per_second as f64),
                    Rate.show(self.peak_offered_per_second as f64)
                )),
            ),
            ("Create", Some(self.create_latency_s.show())),
            ("Create, in the surge", self.surge_create_latency_s.as_ref().map(Percentiles::show)),
            ("Command", Some(self.command_latency_s.show())),
            ("Command, in the surge", self.surge_command_latency_s.as_ref().map(Percentiles::show)),
            ("On a node at the peak", Some(format!("{fewest} to {most} sandboxes, median {median}"))),
            (
                "Used at the peak",
                Some(format!("{memory} of memory ({fullest} on the fullest node), {cpu} of cores")),
            ),
            (
                "Store",
                Some(format!(
                    "{} fetched, at up to {}; {} of layers were cached",
                    Bytes.show(self.fetched_bytes),
                    Bandwidth.show(busiest_store),
                    Share.show(self.cache_hit_share)
                )),
            ),
            ("Last stop", Some(format!("after {}", Time.show(self.completion_s)))),
        ];
        rows.into_iter().filter_map(|(name, figure)| Some((name, figure?))).collect()
    }
}
