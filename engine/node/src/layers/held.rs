//! What a sandbox has of its layers.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use dsec_proto::{Code, Fault, Result};

use crate::fetch::Link;

/// Numbers the failed reads of the whole node, so that one look shows that there has been none.
static FAILURES: AtomicU64 = AtomicU64::new(ENGINE_START.0);

/// The number of every failure from before this engine's start.
const EARLIER: Mark = Mark(0);
const ENGINE_START: Mark = Mark(1);

/// A mounted layer. Its holders are its strong references, less the one that its tenure has.
#[derive(Debug)]
pub(super) struct Mounted {
    pub is_lazy: bool,
    /// What it is mounted on.
    pub file: PathBuf,
    pub health: Arc<Health>,
    /// Shows the tenure a holder that came and went between two of its looks.
    pub was_held: AtomicBool,
}

/// How a layer's reads from the store have fared.
#[derive(Debug, Default)]
pub struct Health(Mutex<Reads>);

#[derive(Debug, Default)]
struct Reads {
    /// With its number.
    last_failure: Option<(u64, Fault)>,
    /// The time of the last one under an earlier engine.
    failed_earlier: Option<SystemTime>,
    awaited_chunks: HashSet<usize>,
    waiting_since: Option<Instant>,
    waited_before: Duration,
}

impl Health {
    pub fn note(&self, fault: Fault) {
        let mut reads = self.reads();
        reads.last_failure = Some((FAILURES.fetch_add(1, Ordering::SeqCst), fault));
    }

    pub fn note_earlier(&self, time: SystemTime, fault: Fault) {
        let mut reads = self.reads();
        reads.failed_earlier = Some(time);
        reads.last_failure.get_or_insert((EARLIER.0, fault));
    }

    /// A reader waits for the chunk. Nobody does for a prefetch, so those do not count.
    pub fn missed(&self, chunk: usize) {
        let mut reads = self.reads();
        reads.awaited_chunks.insert(chunk);
        reads.waiting_since.get_or_insert_with(Instant::now);
    }

    pub fn settled(&self, chunks: &Range<usize>) {
        let reads = &mut *self.reads();
        reads.awaited_chunks.retain(|chunk| !chunks.contains(chunk));
        if let Some(since) = reads.waiting_since.take_if(|_| reads.awaited_chunks.is_empty()) {
            reads.waited_before += since.elapsed();
        }
    }

    fn time_waited(&self) -> Duration {
        let reads = self.reads();
        reads.waited_before + reads.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn check_since(&self, mark: Mark) -> Result<()> {
        match &self.reads().last_failure {
            Some((number, fault)) if *number >= mark.0 => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.0.lock().expect("a panic ends the process")
    }
}

/// Keeps layers mounted, and in the store, for as long as it lives.
#[derive(Debug)]
pub struct Held {
    pub(super) layers: Vec<Arc<Mounted>>,
    pub(super) keeper: Rc<Link>,
}

/// A moment in the life of some layers.
#[derive(Clone, Copy, Debug)]
pub struct Mark(u64);

impl Held {
    pub fn is_lazy(&self) -> bool {
        self.layers.iter().any(|layer| layer.is_lazy)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.layers.iter().map(|layer| &*layer.file)
    }

    pub fn mark(&self) -> Mark {
        Mark(FAILURES.load(Ordering::SeqCst))
    }

    /// For a command that an earlier engine started, no sooner than `began_unix_s`.
    pub fn mark_adopted(&self, began_unix_s: f64) -> Mark {
        let began = SystemTime::UNIX_EPOCH + Duration::try_from_secs_f64(began_unix_s).unwrap_or_default();
        let has_failed = self.layers.iter().any(|layer| layer.health.reads().failed_earlier >= Some(began));
        if has_failed { EARLIER } else { ENGINE_START }
    }

    /// For how long in all the layers' readers have waited for the store, in any sandbox.
    pub fn time_fetching(&self) -> Duration {
        self.layers.iter().filter(|layer| layer.is_lazy).map(|layer| layer.health.time_waited()).sum()
    }

    /// Fails if a read of any of the layers has failed since `mark`. The cache holds a failure back from
    /// its reader until it is noted here.
    pub fn check_since(&self, mark: Mark) -> Result<()> {
        if self.is_lazy() && self.keeper.is_broken() {
            return Err(Fault::new(Code::Unavailable, "the node is ending, and no longer serves layers"));
        }
        if FAILURES.load(Ordering::SeqCst) == mark.0 {
            return Ok(());
        }
        self.layers.iter().try_for_each(|layer| layer.health.check_since(mark))
    }
}
