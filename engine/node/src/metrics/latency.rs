//! How long each kind of call takes, and how it ends, on the shard that answered it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::message::Blame;
use dsec_proto::sheet::Sheet;
use dsec_proto::{Body, Result};
use hdrhistogram::Histogram;
use tracing::info;

const SIGNIFICANT_DIGITS: u8 = 2;

const BLAMES: [Blame; 3] = [Blame::Platform, Blame::Workload, Blame::Caller];

/// From a look-up to a test suite.
const BUCKETS_S: [f64; 18] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
    1800.0,
];

#[derive(Debug, Default)]
pub struct Latencies(RefCell<BTreeMap<&'static str, Calls>>);

/// Those of one kind.
#[derive(Debug)]
struct Calls {
    /// For the log: finely, and since its last report.
    recent: Histogram<u32>,
    /// The last is for times above every bound.
    buckets: [u64; BUCKETS_S.len() + 1],
    total: Duration,
    /// In the order of [`BLAMES`].
    faults: [u64; BLAMES.len()],
    by_code: BTreeMap<&'static str, u64>,
}

impl Latencies {
    pub fn record(&self, call: &'static str, time: Duration, outcome: &Result<Body>) {
        let mut kinds = self.0.borrow_mut();
        let calls = kinds.entry(call).or_insert_with(|| Calls {
            recent: Histogram::new(SIGNIFICANT_DIGITS).expect("it is below 6"),
            buckets: Default::default(),
            total: Duration::ZERO,
            faults: Default::default(),
            by_code: BTreeMap::new(),
        });
        // The histogram grows to fit any time that a call can take.
        let _ = calls.recent.record(time.as_micros().try_into().unwrap_or(u64::MAX));
        calls.buckets[BUCKETS_S.partition_point(|bound| *bound < time.as_secs_f64())] += 1;
        calls.total += time;
        // An agent can send any number as a code, and must not make a series for each.
        let code =
            outcome.as_ref().map_or_else(|fault| fault.code.variant_name().unwrap_or("Other"), |_| "OK");
        *calls.by_code.entry(code).or_default() += 1;
        if let Err(fault) = outcome {
            for (count, blame) in calls.faults.iter_mut().zip(BLAMES) {
                *count += u64::from(fault.blamed() == blame);
            }
        }
    }

    /// Logs the calls since the last report.
    pub fn report(&self, shard: u16) {
        for (call, Calls { recent, .. }) in self.0.borrow_mut().iter_mut() {
            if !recent.is_empty() {
                let (p50_us, p99_us) = (recent.value_at_quantile(0.5), recent.value_at_quantile(0.99));
                info!(shard, call, count = recent.len(), p50_us, p99_us, max_us = recent.max(), "latency");
                recent.reset();
            }
        }
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        for (&call, calls) in self.0.borrow().iter() {
            let ended =
                sheet.counter("dsec_calls_total", "Clients' calls that have ended, with OK or a fault.");
            for (code, count) in &calls.by_code {
                ended.add(&[("call", call), ("code", code)], *count as f64);
            }
            let faults = sheet.counter("dsec_faults_total", "Clients' calls that have ended with a fault.");
            for (blame, count) in BLAMES.into_iter().zip(calls.faults).filter(|(_, count)| *count > 0) {
                faults.add(&[("call", call), ("blame", blame.label())], count as f64);
            }
            let times = sheet.histogram("dsec_call_duration_seconds", "From a call's arrival to its end.");
            let bounds = BUCKETS_S.iter().map(f64::to_string).chain(["+Inf".into()]);
            let mut count = 0;
            for (bound, within) in bounds.zip(calls.buckets) {
                count += within;
                times.add_part(Some("_bucket"), &[("call", call), ("le", &bound)], count as f64);
            }
            times.add_part(Some("_sum"), &[("call", call)], calls.total.as_secs_f64());
            times.add_part(Some("_count"), &[("call", call)], count as f64);
        }
    }
}
