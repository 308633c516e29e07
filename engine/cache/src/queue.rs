//! Which chunks a shard reads from the store next. It does no I/O.
//!
//! ```text
//! Absent ─guess─▶ Guessed ─┐
//!    │               │     ├─start─▶ Reading ─finish─▶ Fetched
//!    └────demand─────┴─▶ Demanded ◀───────demand──────────┘  (it was evicted, or the read failed)
//! ```

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// At most 1 MiB, which is what 3FS reads best.
pub const MAX_CHUNKS_PER_READ: usize = 4;
pub const MAX_READS: usize = 64;
/// So that a layer whose reads hang leaves room for the others.
pub const MAX_READS_PER_LAYER: usize = 6;
/// Both leave room for demand.
pub const MAX_GUESSES: usize = 16;
pub const MAX_GUESSES_PER_LAYER: usize = 4;

/// A miss that follows this many chunks is taken for a sequential read.
const SEQUENTIAL_CHUNKS: usize = 4;
/// It fetches ahead by half of what it follows, up to this.
const MAX_CHUNKS_AHEAD: usize = 32;

/// Names a layer from `add` to `remove`, and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key(u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub key: Key,
    /// Adjacent in the blob.
    pub chunks: Range<usize>,
    /// Whether nothing was waiting for it when it started.
    pub is_guess: bool,
}

#[derive(Debug, Default)]
pub struct Queue {
    layers: HashMap<Key, Backlog>,
    /// The layers that may have something to read, which take turns.
    turns: VecDeque<Key>,
    load: Load,
    keys_made: u64,
}

#[derive(Debug, Default)]
struct Backlog {
    states: Vec<State>,
    /// Oldest first. An entry counts only while its chunk is still in that state.
    demanded: VecDeque<usize>,
    guessed: VecDeque<usize>,
    load: Load,
    has_turn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Absent,
    Guessed,
    Demanded,
    Reading,
    Fetched,
}

/// Reads under way, and how many of them are guesses.
#[derive(Debug, Default)]
struct Load {
    reads: usize,
    guesses: usize,
}

impl Queue {
    pub fn add(&mut self, chunk_count: usize) -> Key {
        self.keys_made += 1;
        let key = Key(self.keys_made);
        self.layers.insert(key, Backlog { states: vec![State::Absent; chunk_count], ..Backlog::default() });
        key
    }

    /// Its reads that are under way must still be finished.
    pub fn remove(&mut self, key: Key) {
        self.layers.remove(&key);
        self.turns.retain(|other| *other != key);
    }

    /// Keeps guesses away from chunks that the cache has.
    pub fn mark_cached(&mut self, key: Key, chunks: Range<usize>) {
        let states = self.layers.get_mut(&key).and_then(|layer| layer.states.get_mut(chunks));
        let absent = states.into_iter().flatten().filter(|state| **state == State::Absent);
        absent.for_each(|state| *state = State::Fetched);
    }

    pub fn demand(&mut self, key: Key, chunk: usize) {
        let Some(layer) = self.backlog(key) else { return };
        if let Some(state @ (State::Absent | State::Guessed | State::Fetched)) = layer.states.get_mut(chunk) {
            *state = State::Demanded;
            layer.demanded.push_back(chunk);
        }
    }

    /// A demand from a reader, who may be going through a file.
    pub fn miss(&mut self, key: Key, chunk: usize) {
        self.demand(key, chunk);
        let Some(layer) = self.backlog(key) else { return };
        // The chunks behind a reader are its history, so any number of readers need no state of their own.
        let before = layer.states.get(..chunk).unwrap_or_default().iter().rev();
        let behind = before.take(2 * MAX_CHUNKS_AHEAD).take_while(|state| **state != State::Absent).count();
        if behind >= SEQUENTIAL_CHUNKS {
            (chunk + 1..=chunk + behind / 2).for_each(|ahead| layer.guess(ahead));
        }
    }

    /// Numbers that the layer lacks are ignored.
    pub fn prefetch(&mut self, key: Key, chunks: impl IntoIterator<Item = usize>) {
        let Some(layer) = self.backlog(key) else { return };
        chunks.into_iter().for_each(|chunk| layer.guess(chunk));
    }

    /// The next read to make, if there is one and the limits allow it.
    pub fn start(&mut self) -> Option<Read> {
        if self.load.reads >= MAX_READS {
            return None;
        }
        let demanded = self.next_round_robin(State::Demanded);
        demanded
            .or_else(|| (self.load.guesses < MAX_GUESSES).then(|| self.next_round_robin(State::Guessed))?)
    }

    /// Whether or not the read succeeded.
    pub fn finish(&mut self, read: &Read) {
        self.load.remove(read);
        if let Some(layer) = self.layers.get_mut(&read.key) {
            layer.load.remove(read);
            layer.states[read.chunks.clone()].fill(State::Fetched);
        }
    }

    fn backlog(&mut self, key: Key) -> Option<&mut Backlog> {
        let layer = self.layers.get_mut(&key)?;
        if !std::mem::replace(&mut layer.has_turn, true) {
            self.turns.push_back(key);
        }
        Some(layer)
    }

    fn next_round_robin(&mut self, wanted: State) -> Option<Read> {
        for _ in 0..self.turns.len() {
            let key = self.turns.pop_front()?;
            let layer = self.layers.get_mut(&key).expect("a removed layer loses its turn");
            let chunks = layer.take(wanted);
            layer.has_turn = !(layer.demanded.is_empty() && layer.guessed.is_empty());
            self.turns.extend(layer.has_turn.then_some(key));
            if let Some(chunks) = chunks {
                let read = Read { key, chunks, is_guess: wanted == State::Guessed };
                layer.load.add(&read);
                self.load.add(&read);
                return Some(read);
            }
        }
        None
    }
}

impl Backlog {
    fn guess(&mut self, chunk: usize) {
        if let Some(state @ State::Absent) = self.states.get_mut(chunk) {
            *state = State::Guessed;
            self.guessed.push_back(chunk);
        }
    }

    /// The oldest chunk in that state, with its like neighbours.
    fn take(&mut self, wanted: State) -> Option<Range<usize>> {
        let is_guess = wanted == State::Guessed;
        if self.load.reads >= MAX_READS_PER_LAYER || is_guess && self.load.guesses >= MAX_GUESSES_PER_LAYER {
            return None;
        }
        let line = if is_guess { &mut self.guessed } else { &mut self.demanded };
        let oldest = std::iter::from_fn(|| line.pop_front()).find(|chunk| self.states[*chunk] == wanted)?;
        // Chunk 0 is stored last, so it is no neighbour of chunk 1.
        let joins = |chunk| oldest != 0 && chunk != 0 && self.states.get(chunk) == Some(&wanted);
        let mut run = oldest..oldest + 1;
        while run.len() < MAX_CHUNKS_PER_READ && joins(run.end) {
            run.end += 1;
        }
        while run.len() < MAX_CHUNKS_PER_READ && joins(run.start.saturating_sub(1)) {
            run.start -= 1;
        }
        self.states[run.clone()].fill(State::Reading);
        Some(run)
    }
}

impl Load {
    fn add(&mut self, read: &Read) {
        self.reads += 1;
        self.guesses += usize::from(read.is_guess);
    }

    fn remove(&mut self, read: &Read) {
        self.reads -= 1;
        self.guesses -= usize::from(read.is_guess);
    }
}
