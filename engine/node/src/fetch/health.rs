//! Whether a layer's reads from the store have failed, and how long its readers have waited for them.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use dsec_proto::{Fault, Result};

/// Numbers the failed reads of the whole node, so that one look shows that there has been none.
static FAILURES: AtomicU64 = AtomicU64::new(Mark::ENGINE_START.0);

/// A point in the node's sequence of failed reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(u64);

impl Mark {
    /// The number of every failure from before this engine's start.
    pub const EARLIER: Self = Self(0);
    pub const ENGINE_START: Self = Self(1);

    pub fn now() -> Self {
        Self(FAILURES.load(Ordering::SeqCst))
    }
}

#[derive(Debug, Default)]
pub struct Health(Mutex<Reads>);

#[derive(Debug, Default)]
struct Reads {
    /// With its number.
    last_failure: Option<(u64, Fault)>,
    failed_earlier: Option<SystemTime>,
    awaited_chunks: HashSet<usize>,
    waiting_since: Option<Instant>,
    waited_before: Duration,
}

impl Health {
    pub(super) fn note(&self, fault: Fault) {
        let mut reads = self.reads();
        reads.last_failure = Some((FAILURES.fetch_add(1, Ordering::SeqCst), fault));
    }

    pub(super) fn note_earlier(&self, time: SystemTime, fault: Fault) {
        let mut reads = self.reads();
        reads.failed_earlier = Some(time);
        reads.last_failure.get_or_insert((Mark::EARLIER.0, fault));
    }

    /// A reader waits for the chunk. Nobody does for a prefetch, so those do not count.
    pub(super) fn missed(&self, chunk: usize) {
        let mut reads = self.reads();
        reads.awaited_chunks.insert(chunk);
        reads.waiting_since.get_or_insert_with(Instant::now);
    }

    pub(super) fn settled(&self, chunks: &Range<usize>) {
        let reads = &mut *self.reads();
        reads.awaited_chunks.retain(|chunk| !chunks.contains(chunk));
        if let Some(since) = reads.waiting_since.take_if(|_| reads.awaited_chunks.is_empty()) {
            reads.waited_before += since.elapsed();
        }
    }

    /// When a read last failed under an earlier engine.
    pub fn failed_earlier(&self) -> Option<SystemTime> {
        self.reads().failed_earlier
    }

    pub fn time_waited(&self) -> Duration {
        let reads = self.reads();
        reads.waited_before + reads.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn check_since(&self, mark: Mark) -> Result<()> {
        match &self.reads().last_failure {
            Some((number, fault)) if *number >= mark.0 => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.0.lock().expect("a panic ends the process")
    }
}
