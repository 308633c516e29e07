//! How much of the passing time counts against a sandbox's timeouts, from samples of its threads.
//!
//! | In a span of time, the sandbox | What counts |
//! |---|---|
//! | Has a thread that waits for the image store | Nothing |
//! | Is blocked throughout, and has written too little to be the cause | Nothing |
//! | Has runnable threads | The time in which an idle node would have given it the CPU that it got |
//! | Sleeps, or waits for anything else | All |
//!
//! An idle node gives it a core for each runnable thread, up to its limit. So throttling at that limit, and threads
//! beyond it, are its own doing.

use std::collections::BTreeMap;
use std::time::Duration;

/// A store that takes this long over one read is away, and not merely slow.
pub const OUTAGE: Duration = Duration::from_secs(1);

/// A sample can catch a program in a short burst or a short sleep, and a limit is enforced in periods of 100 ms. So a
/// span that seems to have had more than its due makes up for a later one, by up to this or by so many spans.
const MAX_CREDIT_S: f64 = 0.25;
const MAX_CREDIT_SPANS: f64 = 10.0;

#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// In all, so far.
    pub cpu_used: Duration,
    /// How many cores its runnable threads could keep busy.
    pub cores_wanted: u32,
    /// Each with whether it is blocked in the kernel.
    pub threads: Vec<(i32, bool)>,
    /// The age of the oldest read of its layers that waits for the store, whoever that is for.
    pub store_wait: Option<Duration>,
    /// If it is blocked, and has written too little to be the cause: a figure that grows whenever it gets anywhere.
    pub disk_wait: Option<Duration>,
}

impl Sample {
    pub fn is_all_asleep(&self) -> bool {
        self.cores_wanted == 0 && self.threads.iter().all(|(_, is_blocked)| !is_blocked)
    }
}

/// What a span of time came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lap {
    pub counted: Duration,
    pub held_for_cpu: Duration,
    pub held_for_store: Duration,
    pub held_for_disk: Duration,
    /// The part in which it wanted a core.
    pub busy: Duration,
    pub outage: Outage,
}

impl Lap {
    pub fn held(&self) -> Duration {
        self.held_for_cpu + self.held_for_store + self.held_for_disk
    }

    /// A sandbox may be waiting for any service of its group, so it is held back for as long as that one is.
    #[must_use]
    pub fn beside(self, peer: Self) -> Self {
        let more = peer.held().saturating_sub(self.held()).min(self.counted);
        Self {
            counted: self.counted - more,
            held_for_cpu: self.held_for_cpu + more,
            outage: self.outage.max(peer.outage),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    #[default]
    None,
    /// A thread has been waiting through one.
    Waiting,
    /// Such a thread has ended before the store came back, so something in the sandbox ran out of patience.
    GivenUp,
}

#[derive(Debug)]
pub struct Meter {
    cores_limit: f64,
    /// All time up to this has been in a lap.
    judged_to: Duration,
    /// The last sample's time, and the CPU used by then.
    last: Option<(Duration, Duration)>,
    last_disk_wait: Option<Duration>,
    credit_s: f64,
    /// The threads that have waited for the store in every sample since some time.
    waiting_since: BTreeMap<i32, Duration>,
}

impl Meter {
    /// It needs no sample yet, so a call that ends soon never pays for one.
    pub fn new(cores_limit: f64, start: Duration) -> Self {
        Self {
            cores_limit,
            judged_to: start,
            last: None,
            last_disk_wait: None,
            credit_s: 0.0,
            waiting_since: BTreeMap::new(),
        }
    }

    /// The time that the next lap will judge, if it comes now.
    pub fn unjudged(&self, now: Duration) -> Duration {
        now.saturating_sub(self.judged_to)
    }

    /// The first lap is empty. The time before it is judged with the second, as if it had been the same.
    pub fn lap(&mut self, now: Duration, sample: &Sample) -> Lap {
        let outage = self.follow_waiters(now, sample);
        let disk_wait_before = std::mem::replace(&mut self.last_disk_wait, sample.disk_wait);
        let Some((then, cpu_before)) =
            self.last.replace((now, sample.cpu_used)).filter(|(then, _)| *then < now)
        else {
            return Lap { outage, ..Lap::default() };
        };
        let (span_s, whole) = ((now - then).as_secs_f64(), self.unjudged(now));
        self.judged_to = self.judged_to.max(now);
        if !self.waiting_since.is_empty() {
            return Lap { held_for_store: whole, outage, ..Lap::default() };
        }
        if sample.disk_wait.is_some() && sample.disk_wait == disk_wait_before {
            return Lap { held_for_disk: whole, outage, ..Lap::default() };
        }

        let cores_due = f64::from(sample.cores_wanted.max(1)).min(self.cores_limit);
        let worked_s = sample.cpu_used.saturating_sub(cpu_before).as_secs_f64() / cores_due;
        let is_busy = sample.cores_wanted > 0;
        let owed_s = if is_busy { span_s } else { 0.0 } - worked_s - self.credit_s;
        self.credit_s = (-owed_s).clamp(0.0, MAX_CREDIT_S.max(MAX_CREDIT_SPANS * span_s));
        let held_for_cpu = whole.mul_f64((owed_s / span_s).clamp(0.0, 1.0)).min(whole);
        let busy = if is_busy { whole } else { Duration::ZERO };
        Lap { counted: whole - held_for_cpu, held_for_cpu, busy, outage, ..Lap::default() }
    }

    fn follow_waiters(&mut self, now: Duration, sample: &Sample) -> Outage {
        let before = std::mem::take(&mut self.waiting_since);
        let Some(store_wait) = sample.store_wait else { return Outage::None };
        let threads: BTreeMap<_, _> = sample.threads.iter().copied().collect();
        let blocked = threads.iter().filter(|(_, is_blocked)| **is_blocked);
        self.waiting_since = blocked.map(|(id, _)| (*id, before.get(id).copied().unwrap_or(now))).collect();

        let is_long = |since: &Duration| store_wait >= OUTAGE && now >= *since + OUTAGE;
        if before.iter().any(|(id, since)| is_long(since) && !threads.contains_key(id)) {
            Outage::GivenUp
        } else if self.waiting_since.values().any(is_long) {
            Outage::Waiting
        } else {
            Outage::None
        }
    }
}
