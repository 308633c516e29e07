//! How long each kind of call takes on a shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use tracing::info;

const SIGNIFICANT_DIGITS: u8 = 2;

#[derive(Debug, Default)]
pub struct Latencies(RefCell<BTreeMap<&'static str, Histogram<u32>>>);

impl Latencies {
    pub fn record(
        &self,
        call: &'static str,
        time: Duration,
        _outcome: &dsec_proto::Result<dsec_proto::Body>,
    ) {
        let mut histograms = self.0.borrow_mut();
        let histogram = histograms
            .entry(call)
            .or_insert_with(|| Histogram::new(SIGNIFICANT_DIGITS).expect("it is below 6"));
        // The histogram grows to fit any time that a call can take.
        let _ = histogram.record(time.as_micros().try_into().unwrap_or(u64::MAX));
    }

    /// Logs the calls since the last report.
    pub fn report(&self, shard: u16) {
        for (call, times) in self.0.take() {
            let (p50_us, p99_us) = (times.value_at_quantile(0.5), times.value_at_quantile(0.99));
            info!(shard, call, count = times.len(), p50_us, p99_us, max_us = times.max(), "latency");
        }
    }
}
