//! Metrics as they are gathered, and summed over shards and nodes.

use std::collections::{BTreeMap, HashMap};

use crate::message::{Metric, MetricKind, Pair, Sample};

#[derive(Debug, Default)]
pub struct Sheet(BTreeMap<String, Family>);

/// One metric. Its samples stay in the order of their first appearance, as a histogram's must.
#[derive(Debug)]
pub struct Family {
    metric: Metric,
    /// By suffix and labels' values.
    places: HashMap<Vec<String>, usize>,
}

impl Sheet {
    pub fn gauge(&mut self, name: &str, help: &str) -> &mut Family {
        self.family(name, help, MetricKind::Gauge)
    }

    pub fn counter(&mut self, name: &str, help: &str) -> &mut Family {
        self.family(name, help, MetricKind::Counter)
    }

    pub fn histogram(&mut self, name: &str, help: &str) -> &mut Family {
        self.family(name, help, MetricKind::Histogram)
    }

    pub fn merge(&mut self, Metric { name, help, kind, samples }: Metric) {
        let family = self.family(&name, &help, kind);
        samples.into_iter().for_each(|sample| family.merge(sample));
    }

    pub fn into_metrics(self) -> impl Iterator<Item = Metric> {
        self.0.into_values().map(|family| family.metric)
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricKind) -> &mut Family {
        self.0.entry(name.into()).or_insert_with(|| Family {
            metric: Metric { name: name.into(), help: help.into(), kind, samples: Vec::new() },
            places: HashMap::new(),
        })
    }
}

impl Family {
    pub fn add(&mut self, labels: &[(&str, &str)], value: f64) {
        self.add_part(None, labels, value);
    }

    pub fn add_part(&mut self, suffix: Option<&str>, labels: &[(&str, &str)], value: f64) {
        let labels = labels.iter().map(|(name, value)| Pair::new(*name, *value)).collect();
        self.merge(Sample { suffix: suffix.map(str::to_owned), labels, value });
    }

    fn merge(&mut self, sample: Sample) {
        let key =
            sample.suffix.iter().chain(sample.labels.iter().map(|label| &label.value)).cloned().collect();
        let samples = &mut self.metric.samples;
        let place = *self.places.entry(key).or_insert(samples.len());
        match samples.get_mut(place) {
            Some(sum) => sum.value += sample.value,
            None => samples.push(sample),
        }
    }
}
