//! Samples a sandbox or a function call for its [fair clock](dsec_sched::stall), and adds up the node's stalls.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use dsec_linux::cgroup::Activity;
use dsec_proto::sheet::Sheet;
use dsec_proto::{Code, Fault, SandboxId};
use dsec_sched::stall::{Lap, Meter, Sample};

use crate::layers::Held;

/// A call that ends sooner is not sampled at all.
const FIRST_SAMPLE: Duration = Duration::from_millis(50);

const SAMPLES_PER_TIMEOUT: u32 = 200;
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
pub const LONGEST_PERIOD: Duration = Duration::from_millis(200);

/// With thousands of threads, samples come less often, so that each takes at most a fiftieth of a core.
const PERIOD_PER_THREAD: Duration = Duration::from_millis(1);
const FEW_THREADS: u32 = 10;

/// In microseconds, for the whole node under this engine.
static HELD_FOR_CPU: AtomicU64 = AtomicU64::new(0);
static HELD_FOR_STORE: AtomicU64 = AtomicU64::new(0);
static HELD_FOR_DISK: AtomicU64 = AtomicU64::new(0);
static BUSY: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
pub struct Stopwatch {
    meter: Meter,
    /// For the other services of its group.
    peers: HashMap<SandboxId, Meter>,
    start: Duration,
    laps: u32,
    threads: u32,
}

/// The time before the first sample of a call with this timeout.
pub fn first_sample(timeout: Option<Duration>) -> Duration {
    timeout.map_or(FIRST_SAMPLE, |timeout| FIRST_SAMPLE.min(timeout / 2))
}

pub fn sample(Activity { cpu_used, cores_wanted, threads }: Activity, layers: Option<&Held>) -> Sample {
    Sample {
        cpu_used,
        cores_wanted,
        threads,
        store_wait: layers.and_then(Held::longest_wait),
        disk_wait: None,
    }
}

impl Stopwatch {
    pub fn new(cores_limit: f64, start: Duration) -> Self {
        Self { meter: Meter::new(cores_limit, start), peers: HashMap::new(), start, laps: 0, threads: 0 }
    }

    pub fn unjudged(&self, now: Duration) -> Duration {
        self.meter.unjudged(now)
    }

    pub fn lap(&mut self, now: Duration, sample: &Sample) -> Lap {
        (self.laps, self.threads) =
            (self.laps.saturating_add(1), sample.threads.len().try_into().unwrap_or(u32::MAX));
        let lap = self.meter.lap(now, sample);
        for (total, time) in [
            (&HELD_FOR_CPU, lap.held_for_cpu),
            (&HELD_FOR_STORE, lap.held_for_store),
            (&HELD_FOR_DISK, lap.held_for_disk),
            (&BUSY, lap.busy),
        ] {
            total.fetch_add(time.as_micros().try_into().unwrap_or(0), Relaxed);
        }
        lap
    }

    /// Follows [`Self::lap`], for another service of the sandbox's group.
    pub fn lap_of_peer(
        &mut self,
        now: Duration,
        (peer, cores_limit): (SandboxId, f64),
        sample: &Sample,
    ) -> Lap {
        let start = if self.laps == 1 { self.start } else { now };
        let threads: u32 = sample.threads.len().try_into().unwrap_or(u32::MAX);
        self.threads = self.threads.saturating_add(threads.max(FEW_THREADS));
        self.peers.entry(peer).or_insert_with(|| Meter::new(cores_limit, start)).lap(now, sample)
    }

    /// The time to the next sample, for a shortest `timeout` of which `left` is still to be counted.
    pub fn period(&self, now: Duration, timeout: Option<Duration>, left: Option<Duration>) -> Duration {
        let usual = timeout.map_or(LONGEST_PERIOD, |timeout| timeout / SAMPLES_PER_TIMEOUT);
        let age = now.saturating_sub(self.start);
        // It is uneven, or it could fall in step with a program's own timers and always catch it asleep.
        let uneven =
            usual.clamp(SHORTEST_PERIOD, LONGEST_PERIOD).min(age) * (10 + self.laps.wrapping_mul(5) % 7) / 16;
        let affordable = PERIOD_PER_THREAD * self.threads.saturating_sub(FEW_THREADS);
        // Close to a timeout, samples may cost ten times as much.
        let until_due =
            left.map_or(Duration::MAX, |left| left.max(SHORTEST_PERIOD.min(age / 10)).max(affordable / 10));
        uneven.max(affordable).min(until_due)
    }
}

/// Gives the share of their busy time in which calls were held back for a core, since it was last asked.
pub fn cpu_stall_gauge() -> impl FnMut() -> f64 {
    let read = || [&HELD_FOR_CPU, &BUSY].map(|total| total.load(Relaxed));
    let mut before = read();
    move || {
        let (now, last) = (read(), before);
        before = now;
        (now[0] - last[0]) as f64 / (now[1] - last[1]).max(1) as f64
    }
}

pub fn measure(sheet: &mut Sheet) {
    let help =
        "Time in which sandboxes and function calls were held back, which their timeouts did not count.";
    let stalled = sheet.counter("dsec_stalled_seconds_total", help);
    for (cause, total) in [("cpu", &HELD_FOR_CPU), ("store", &HELD_FOR_STORE), ("disk", &HELD_FOR_DISK)] {
        stalled.add(&[("cause", cause)], total.load(Relaxed) as f64 / 1e6);
    }
}

pub fn store_was_away() -> Fault {
    let message =
        "a program waited for the image store for so long that one of its own deadlines may have passed";
    Fault::new(Code::Unavailable, message)
}
