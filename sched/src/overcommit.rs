//! Whether a node has the memory for more work, and whose to take when it has not.
//!
//! Limits are not added up, since most sandboxes use little of theirs. As available memory falls, the node
//! first reclaims from the longest idle, and then lets new work wait. It never stops a command.
//!
//! A node that is far short of CPU slows its admissions, and does not stop them: the commands that crowd it may be
//! waiting for the very sandbox that is to be made.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Ticket;

/// Past this share of their time spent waiting for a core, commands are halfway to the most that a timeout stretches.
const MAX_CPU_STALL: f64 = 0.9;
/// How many are then admitted in each burst window.
const PACED_ADMISSIONS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    /// With less available, idle sandboxes give up theirs.
    pub reclaim_below_bytes: u64,
    /// New work waits if it would leave less.
    pub queue_below_bytes: u64,
    /// Past this share of time spent waiting for memory, cached files no longer count as available.
    pub max_stall: f64,
    /// What newly admitted work is taken to use, until `burst_window` later a reading shows what it does use.
    pub burst_allowance_bytes: u64,
    pub burst_window: Duration,
}

/// The node's memory at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    /// What is free, and the cached files that could be dropped.
    pub available_bytes: u64,
    pub free_bytes: u64,
    /// The share of recent time in which some sandbox waited for memory.
    pub stall: f64,
}

impl Thresholds {
    /// The defaults, for a node of this size.
    pub const fn of_node(total_bytes: u64) -> Self {
        Self {
            reclaim_below_bytes: total_bytes / 10,
            queue_below_bytes: total_bytes / 20,
            max_stall: 0.1,
            burst_allowance_bytes: 16 << 20,
            burst_window: Duration::from_secs(2),
        }
    }

    /// How much to reclaim. Whenever new work waits for more than a burst to settle, it is above 0.
    pub fn shortfall_bytes(&self, reading: Reading) -> u64 {
        let aim = self.reclaim_below_bytes.max(self.queue_below_bytes + self.burst_allowance_bytes);
        aim.saturating_sub(self.usable_bytes(reading))
    }

    /// Stalls mean that cached files are being dropped and read again. With memory free, they only mean that a
    /// sandbox is at its own limit, which holds nobody else up.
    fn usable_bytes(&self, reading: Reading) -> u64 {
        if reading.stall > self.max_stall {
            reading.available_bytes.min(reading.free_bytes)
        } else {
            reading.available_bytes
        }
    }
}

/// The memory that new work may have: what the last reading showed, less what has been promised since.
#[derive(Debug)]
pub struct Headroom {
    thresholds: Thresholds,
    usable_bytes: u64,
    lacks_cpu: bool,
    /// When each was admitted.
    unsettled: BTreeMap<Ticket, Duration>,
}

impl Headroom {
    /// There is none until the first reading.
    pub fn new(thresholds: Thresholds) -> Self {
        Self { thresholds, usable_bytes: 0, lacks_cpu: false, unsettled: BTreeMap::new() }
    }

    /// `taken` is when the reading was.
    pub fn observe(&mut self, reading: Reading, taken: Duration) {
        self.usable_bytes = self.thresholds.usable_bytes(reading);
        self.unsettled.retain(|_, admitted| *admitted + self.thresholds.burst_window > taken);
    }

    /// `stall` is the share of their busy time in which commands have lately been held back for a core.
    pub fn observe_cpu(&mut self, stall: f64) {
        self.lacks_cpu = stall > MAX_CPU_STALL;
    }

    /// Whether one more may be admitted.
    pub fn has_room(&self) -> bool {
        let promised = self.thresholds.burst_allowance_bytes.saturating_mul(self.unsettled.len() as u64 + 1);
        self.usable_bytes >= self.thresholds.queue_below_bytes.saturating_add(promised)
            && !(self.lacks_cpu && self.unsettled.len() >= PACED_ADMISSIONS)
    }

    pub fn admitted(&mut self, ticket: Ticket, now: Duration) {
        self.unsettled.insert(ticket, now);
    }

    pub fn withdraw(&mut self, ticket: Ticket) {
        self.unsettled.remove(&ticket);
    }
}

/// The longest idle that between them hold `shortfall_bytes`, in that order, or all if they hold less.
/// Each comes with how long it has been idle. Only the chosen are asked what they hold.
pub fn choose_to_reclaim<T>(
    mut idle: Vec<(T, Duration)>,
    mut shortfall_bytes: u64,
    mut held_bytes: impl FnMut(&T) -> u64,
) -> Vec<T> {
    idle.sort_by_key(|(_, idle_for)| std::cmp::Reverse(*idle_for));
    let is_needed = |sandbox: &T| {
        let is_needed = shortfall_bytes > 0;
        if is_needed {
            shortfall_bytes = shortfall_bytes.saturating_sub(held_bytes(sandbox));
        }
        is_needed
    };
    idle.into_iter().map(|(sandbox, _)| sandbox).take_while(is_needed).collect()
}
