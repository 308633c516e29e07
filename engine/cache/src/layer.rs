//! An open layer: its file, and the reads that wait for chunks of it.
//!
//! Every notice about a chunk is sent under the layer's lock, so the shard hears of events in their order.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use dsec_image::Digest;
use dsec_image::store::MAX_PROFILE_CHUNKS;
use fuser::{Errno, ReplyData};
use tracing::warn;

use crate::POISONED;
use crate::file::{CacheFile, Contents};
use crate::message::{Failure, Inherited, Notice};
use crate::outbox::Outbox;
use crate::queue::Read;

#[derive(Debug)]
pub struct Layer {
    pub digest: Digest,
    /// Its inode and its name under FUSE. Never used again, so the kernel may cache both for ever.
    pub number: u64,
    pub size_bytes: u64,
    /// For the slow part of filling, which holds no lock.
    pub contents: Arc<Contents>,
    state: RwLock<State>,
    /// For each chunk, microseconds from `epoch` to its last read or its arrival. The lowest bit says
    /// that it has been read.
    uses: Vec<AtomicU64>,
    epoch: Instant,
    /// How many more first reads the shard wants to hear of.
    unrecorded: AtomicUsize,
    /// The bytes that the whole cache takes.
    total_bytes: Arc<AtomicU64>,
}

#[derive(Debug)]
pub struct State {
    pub file: CacheFile,
    pub shard: Outbox,
    /// What an `Open` still waits for.
    pub opening: Option<BTreeSet<usize>>,
    /// It is wanted whole, so no chunk may be evicted.
    pub is_resident: bool,
    /// It has been offered for mounting, which settles `is_resident`.
    pub is_announced: bool,
    /// How long a read had waited under the last build of this process.
    pub earlier_wait: Duration,
    is_closed: bool,
    /// The kernel's limit on FUSE requests bounds these.
    waiting: Vec<Waiter>,
    /// One group for each `Failing` that the shard has not noted yet.
    held_failures: VecDeque<Vec<Waiter>>,
}

#[derive(Debug)]
struct Waiter {
    bytes: Range<u64>,
    chunks: Range<usize>,
    /// The thread that asked, and when.
    reader: u32,
    since: Instant,
    reply: ReplyData,
}

/// Write access to a layer, which keeps the cache's total in step with what is done to the file.
pub struct Edit<'a> {
    state: RwLockWriteGuard<'a, State>,
    bytes_before: u64,
    total_bytes: &'a AtomicU64,
}

impl Layer {
    pub fn new(
        digest: Digest,
        number: u64,
        file: CacheFile,
        shard: Outbox,
        epoch: Instant,
        total_bytes: Arc<AtomicU64>,
    ) -> Self {
        total_bytes.fetch_add(file.stored_bytes(), Relaxed);
        Self {
            digest,
            number,
            size_bytes: file.index().size_bytes(),
            contents: file.contents(),
            uses: (0..file.index().chunk_count()).map(|_| AtomicU64::new(0)).collect(),
            state: RwLock::new(State {
                shard,
                opening: None,
                is_resident: file.is_pinned(),
                is_announced: false,
                earlier_wait: Duration::ZERO,
                is_closed: false,
                waiting: Vec::new(),
                held_failures: VecDeque::new(),
                file,
            }),
            epoch,
            unrecorded: AtomicUsize::new(0),
            total_bytes,
        }
    }

    pub fn view(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().expect(POISONED)
    }

    pub fn edit(&self) -> Edit<'_> {
        let state = self.state.write().expect(POISONED);
        Edit { bytes_before: state.file.stored_bytes(), state, total_bytes: &self.total_bytes }
    }

    /// Makes `shard` the one that fetches, and tells it what its predecessor left undone.
    pub fn hand_to(&self, shard: Outbox, record: bool) {
        self.unrecorded.store(if record { MAX_PROFILE_CHUNKS } else { 0 }, Relaxed);
        let mut state = self.edit();
        (state.shard, state.earlier_wait) = (shard, Duration::ZERO);
        let held_failures: Vec<_> = state.held_failures.drain(..).flatten().collect();
        for waiter in std::mem::take(&mut state.waiting).into_iter().chain(held_failures) {
            self.serve_or_wait(&mut state, waiter);
        }
    }

    /// Answers now or later, and never waits for the store.
    pub fn read(self: &Arc<Self>, offset: u64, length: u32, reader: u32, reply: ReplyData) {
        let bytes = offset.min(self.size_bytes)..offset.saturating_add(length.into()).min(self.size_bytes);
        let state = self.view();
        let chunks = state.file.index().chunks_of(bytes.clone());
        self.touch(&state, chunks.clone());
        let is_hit = !state.is_closed && chunks.clone().all(|chunk| state.file.has(chunk));
        if is_hit && let Ok(plain) = state.file.read(bytes.clone()) {
            drop(state);
            return reply.data(&plain);
        }
        drop(state);

        let mut state = self.edit();
        let was_whole = state.file.is_whole();
        self.serve_or_wait(&mut state, Waiter { bytes, chunks, reader, since: Instant::now(), reply });
        if !was_whole {
            self.seal_if_whole(&state);
        }
    }

    /// Stores a verified chunk, and answers the reads that lacked only that.
    pub fn fill(self: &Arc<Self>, chunk: usize, plain: &[u8]) -> Result<(), Failure> {
        let vacancy =
            Some(self.view()).filter(|state| !state.is_closed).and_then(|it| it.file.vacancy(chunk));
        // Reads of other chunks go on meanwhile. If it fails, the next try says why.
        let written = vacancy.filter(|_| self.contents.write(chunk, plain).is_ok());
        let mut edit = self.edit();
        let state = &mut *edit;
        if state.is_closed {
            return Ok(());
        }
        if !state.file.has(chunk) {
            state.file.write(chunk, plain, written).map_err(Failure::of_disk)?;
        }
        self.uses[chunk].store(self.now() | self.uses[chunk].load(Relaxed) & 1, Relaxed);
        let is_ready = |waiter: &mut Waiter| waiter.chunks.clone().all(|chunk| state.file.has(chunk));
        for waiter in state.waiting.extract_if(.., is_ready).collect::<Vec<_>>() {
            self.serve_or_wait(state, waiter);
        }
        self.seal_if_whole(state);
        Ok(())
    }

    /// A guess that fails harms nobody: only what waits for the chunk fails.
    pub fn fail(&self, chunk: usize, failure: &Failure) {
        let mut state = self.edit();
        if state.file.has(chunk) {
            return;
        }
        if state.opening.take_if(|needed| needed.contains(&chunk)).is_some() {
            state.tell(Notice::Opened { layer: self.digest, outcome: Err(failure.clone()) });
        }
        let waiters = state.waiting.extract_if(.., |waiter| waiter.chunks.contains(&chunk)).collect();
        self.hold_failure(&mut state, waiters, failure);
    }

    pub fn release_failure(&self) {
        let waiters = self.edit().held_failures.pop_front();
        waiters.into_iter().flatten().for_each(|waiter| waiter.reply.error(Errno::EIO));
    }

    pub fn to_inherited(&self) -> Inherited {
        let state = self.view();
        let waited = state.waiting.iter().map(|waiter| waiter.since.elapsed()).max().unwrap_or_default();
        Inherited { layer: self.digest, chunk_count: self.uses.len(), waited: state.earlier_wait + waited }
    }

    /// The shard ignores misses of chunks that it is reading, so those that remain are repeated.
    pub fn settle(&self, read: Read) {
        let (state, chunks) = (self.edit(), read.chunks.clone());
        state.tell(Notice::Settled { read });
        let missing = chunks.filter(|chunk| !state.file.has(*chunk) && state.awaits(*chunk));
        state.shard.send(missing.map(|chunk| Notice::Missed { layer: self.digest, chunk }));
    }

    /// Fails every read, now and later, so that unmounting never waits for one.
    pub fn close(&self) {
        let mut edit = self.edit();
        let state = &mut *edit;
        state.is_closed = true;
        // Until it is announced, a pin is an earlier cache's, whose sandboxes have yet to be held.
        if state.is_announced {
            let _ = state.file.unpin();
        }
        let waiters = state.waiting.drain(..).chain(state.held_failures.drain(..).flatten());
        waiters.for_each(|waiter| waiter.reply.error(Errno::EIO));
        self.total_bytes.fetch_sub(state.file.stored_bytes(), Relaxed);
    }

    /// The chunks that may be evicted, each after the time of its last use.
    pub fn evictable(&self) -> Vec<(u64, usize)> {
        let state = self.view();
        let chunks = (0..self.uses.len()).filter(|chunk| state.may_evict(*chunk));
        chunks.map(|chunk| (self.uses[chunk].load(Relaxed), chunk)).collect()
    }

    pub fn evict(&self, chunk: usize) -> std::io::Result<()> {
        let mut state = self.edit();
        if state.may_evict(chunk) && !state.awaits(chunk) { state.file.evict(chunk) } else { Ok(()) }
    }

    pub fn seal_if_whole(self: &Arc<Self>, state: &State) {
        let Some(sealing) = state.file.start_sealing() else { return };
        let layer = self.clone();
        let seal = move || {
            sealing.sync()?;
            let mut state = layer.edit();
            // Once closed, the file may be another `Layer`'s, which is free to evict from it.
            if state.is_closed { Ok(()) } else { state.file.seal(&sealing) }
        };
        // A file that stays unsealed is merely checked again by the next node.
        let _ = std::thread::Builder::new().name("seal".into()).spawn(move || {
            seal().unwrap_or_else(|error| warn!(%error, "cannot seal a cached layer"));
        });
    }

    fn serve_or_wait(&self, state: &mut State, waiter: Waiter) {
        if state.is_closed {
            return waiter.reply.error(Errno::EIO);
        }
        let missing: Vec<_> =
            waiter.chunks.clone().filter(|chunk| !state.file.verify_leftover(*chunk)).collect();
        if missing.is_empty() {
            return match state.file.read(waiter.bytes.clone()) {
                Ok(plain) => waiter.reply.data(&plain),
                Err(error) => self.hold_failure(state, vec![waiter], &Failure::of_disk(error)),
            };
        }
        state.shard.send(missing.into_iter().map(|chunk| Notice::Missed { layer: self.digest, chunk }));
        state.waiting.push(waiter);
    }

    fn hold_failure(&self, state: &mut State, waiters: Vec<Waiter>, failure: &Failure) {
        if !waiters.is_empty() {
            let readers = waiters.iter().map(|waiter| waiter.reader).collect();
            state.held_failures.push_back(waiters);
            state.tell(Notice::Failing { layer: self.digest, failure: failure.clone(), readers });
        }
    }

    fn touch(&self, state: &State, chunks: Range<usize>) {
        let now = self.now() | 1;
        let may_record = || self.unrecorded.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let is_first = |chunk: usize| self.uses[chunk].swap(now, Relaxed) & 1 == 0;
        let chunks: Vec<_> =
            chunks.filter(|chunk| is_first(*chunk) && !state.is_metadata(*chunk) && may_record()).collect();
        if !chunks.is_empty() {
            state.tell(Notice::Touched { layer: self.digest, chunks });
        }
    }

    fn now(&self) -> u64 {
        u64::try_from(self.epoch.elapsed().as_micros()).unwrap_or(u64::MAX) & !1
    }
}

impl State {
    /// What a dead engine is not told, its successor is told by [`Layer::hand_to`].
    pub fn tell(&self, notice: Notice) {
        self.shard.send([notice]);
    }

    /// These stay while the layer is open, so that mounting it and looking up a path never wait for the store.
    pub fn is_metadata(&self, chunk: usize) -> bool {
        chunk == 0 || self.file.index().metadata_chunks().contains(&chunk)
    }

    fn may_evict(&self, chunk: usize) -> bool {
        !self.is_closed && !self.is_resident && self.file.is_stored(chunk) && !self.is_metadata(chunk)
    }

    fn awaits(&self, chunk: usize) -> bool {
        self.opening.as_ref().is_some_and(|needed| needed.contains(&chunk))
            || self.waiting.iter().any(|waiter| waiter.chunks.contains(&chunk))
    }
}

impl Deref for Edit<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Edit<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        // Both wrap, so this also subtracts.
        self.total_bytes.fetch_add(self.state.file.stored_bytes().wrapping_sub(self.bytes_before), Relaxed);
    }
}
