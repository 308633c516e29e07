//! Whether a layer's reads from the store have failed, and which of them its readers are waiting for.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use dsec_proto::{Fault, Result};

/// Numbers the failed reads of the whole node, so that one look shows that there has been none.
static FAILURES: AtomicU64 = AtomicU64::new(0);

/// A point in the node's sequence of failed reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark(u64);

impl Mark {
    pub fn now() -> Self {
        Self(FAILURES.load(Ordering::SeqCst))
    }
}

#[derive(Debug)]
pub struct Health {
    /// How long a read had been waiting when this engine started.
    pub inherited_wait: Duration,
    reads: Mutex<Reads>,
}

#[derive(Debug, Default)]
struct Reads {
    /// With its number.
    last_failure: Option<(u64, Fault)>,
    awaited_since: HashMap<usize, Instant>,
}

impl Health {
    pub(super) fn new(inherited_wait: Duration) -> Self {
        Self { inherited_wait, reads: Mutex::default() }
    }

    pub(super) fn note(&self, fault: Fault) {
        let mut reads = self.reads();
        reads.last_failure = Some((FAILURES.fetch_add(1, Ordering::SeqCst), fault));
    }

    /// A reader waits for the chunk. Nobody does for a prefetch, so those do not count.
    pub(super) fn missed(&self, chunk: usize) {
        self.reads().awaited_since.entry(chunk).or_insert_with(Instant::now);
    }

    pub(super) fn settled(&self, chunks: &Range<usize>) {
        self.reads().awaited_since.retain(|chunk, _| !chunks.contains(chunk));
    }

    pub(super) fn awaits(&self, mut chunks: Range<usize>) -> bool {
        let reads = self.reads();
        chunks.any(|chunk| reads.awaited_since.contains_key(&chunk))
    }

    /// The age of the oldest read that waits for the store.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.reads().awaited_since.values().min().map(Instant::elapsed)
    }

    pub fn check_since(&self, mark: Mark) -> Result<()> {
        match &self.reads().last_failure {
            Some((number, fault)) if *number >= mark.0 => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.reads.lock().expect("a panic ends the process")
    }
}
