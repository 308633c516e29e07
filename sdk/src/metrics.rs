//! What a node and its sandboxes use.

use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::message::{self, ListUsage, Measure};

use crate::client::pairs;
use crate::info::{by_name, seconds};
use crate::{Client, Result, SandboxInfo};

/// A family of samples, as in Prometheus. `docs/reference/metrics.md` lists them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metric {
    pub name: String,
    pub help: String,
    pub kind: MetricKind,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MetricKind {
    Gauge,
    Counter,
    Histogram,
    /// From a newer node.
    Other,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// `_bucket`, `_sum` or `_count` in a histogram, and otherwise empty.
    pub suffix: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Usage {
    pub sandbox: SandboxInfo,
    /// Since it was created.
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub swap_bytes: u64,
    /// Processes and threads.
    pub pids: u64,
}

impl Client {
    pub async fn metrics(&self) -> Result<Vec<Metric>> {
        self.collect(Measure {}, Metric::from_wire).await
    }

    /// Measures the sandboxes that have all of `labels`, and resumes none.
    pub async fn usage(&self, labels: &[(&str, &str)]) -> Result<Vec<Usage>> {
        self.collect(ListUsage { labels: pairs(labels) }, Usage::from_wire).await
    }
}

impl Metric {
    fn from_wire(message::Metric { name, help, kind, samples }: message::Metric) -> Self {
        let kind = match kind {
            message::MetricKind::Gauge => MetricKind::Gauge,
            message::MetricKind::Counter => MetricKind::Counter,
            message::MetricKind::Histogram => MetricKind::Histogram,
            _ => MetricKind::Other,
        };
        let samples = samples.into_iter().map(|message::Sample { suffix, labels, value }| Sample {
            suffix: suffix.unwrap_or_default(),
            labels: by_name(labels),
            value,
        });
        Self { name, help, kind, samples: samples.collect() }
    }
}

impl Usage {
    fn from_wire(message::Usage { info, cpu_s, memory_bytes, swap_bytes, pids, .. }: message::Usage) -> Self {
        Self { sandbox: SandboxInfo::from_wire(*info), cpu: seconds(cpu_s), memory_bytes, swap_bytes, pids }
    }
}
