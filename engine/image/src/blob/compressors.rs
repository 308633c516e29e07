//! Threads that hash and compress chunks while the importing thread reads on.

use std::io;
use std::num::NonZero;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

const ZSTD_LEVEL: i32 = 3;
/// One thread that parses the tar cannot keep more busy.
const MAX_THREADS: usize = 8;
const CHUNKS_IN_FLIGHT_PER_THREAD: usize = 4;

pub(super) struct Compressed {
    pub hash: blake3::Hash,
    pub frame: Vec<u8>,
}

/// Chunks are dealt to the threads in turn and collected in turn, which keeps their order.
/// The threads end when this is dropped.
pub(super) struct Compressors {
    threads: Vec<Thread>,
    submitted: usize,
    collected: usize,
}

struct Thread {
    chunks: Sender<Vec<u8>>,
    results: Receiver<io::Result<Compressed>>,
}

impl Compressors {
    pub fn start() -> io::Result<Self> {
        let count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
        let threads = (0..count).map(|_| Thread::spawn()).collect::<io::Result<_>>()?;
        Ok(Self { threads, submitted: 0, collected: 0 })
    }

    /// Queues a chunk. If that fills the queue, waits for the oldest chunk and returns it.
    pub fn submit(&mut self, chunk: Vec<u8>) -> io::Result<Option<Compressed>> {
        self.threads[self.submitted % self.threads.len()].chunks.send(chunk).map_err(io::Error::other)?;
        self.submitted += 1;
        let is_full = self.submitted - self.collected >= self.threads.len() * CHUNKS_IN_FLIGHT_PER_THREAD;
        if is_full { self.collect() } else { Ok(None) }
    }

    /// Waits for the oldest chunk in flight, if there is one.
    pub fn collect(&mut self) -> io::Result<Option<Compressed>> {
        if self.collected == self.submitted {
            return Ok(None);
        }
        let thread = &self.threads[self.collected % self.threads.len()];
        self.collected += 1;
        thread.results.recv().map_err(io::Error::other)?.map(Some)
    }
}

impl Thread {
    fn spawn() -> io::Result<Self> {
        let (chunks, inbox) = channel::<Vec<u8>>();
        let (outbox, results) = channel();
        let mut zstd = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        thread::Builder::new().name("dsec-compress".into()).spawn(move || {
            inbox.iter().try_for_each(|chunk| {
                outbox
                    .send(zstd.compress(&chunk).map(|frame| Compressed { hash: blake3::hash(&chunk), frame }))
            })
        })?;
        Ok(Self { chunks, results })
    }
}
