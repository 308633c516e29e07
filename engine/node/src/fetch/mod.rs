//! A shard's fetching: the cache says what it lacks, the queue orders the reads, and the ring makes them.

mod health;
mod link;
mod source;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Add;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dsec_cache::message::{Cause, Failure, Inherited, Notice, Opened, Order};
use dsec_cache::queue::{Key, MAX_CHUNKS_PER_READ, Queue, Read};
use dsec_image::Digest;
use dsec_image::blob::Index;
use dsec_proto::{Code, Fault, Result};
use tokio::sync::{SetOnce, oneshot};
use tracing::{error, info};

use crate::runtime;
use crate::timer::Timer;
use link::Link;

pub use health::{Health, Mark};
pub use source::Source;

#[derive(Debug)]
pub struct Fetcher {
    link: Link,
    timer: Timer,
    inherited: SetOnce<HashMap<Digest, Inherited>>,
    queue: RefCell<Queue>,
    feeds: RefCell<HashMap<Digest, Rc<Feed>>>,
    by_key: RefCell<HashMap<Key, Rc<Feed>>>,
    total: Cell<Fetched>,
    /// This also counts the bytes of indexes.
    unreported: Cell<Fetched>,
}

/// A layer that this shard fetches for the whole node.
pub struct Feed {
    layer: Digest,
    key: Key,
    source: Source,
    opened: Cell<Option<oneshot::Sender<Result<Opened, Failure>>>>,
    pub health: Arc<Health>,
    /// Chunks in the order of their first use, if that is being recorded.
    pub touched: RefCell<Vec<usize>>,
}

/// Reads that are to fail, once [`Fetcher::release`] lets them.
#[derive(Clone, Debug)]
pub struct FailedReads {
    pub layer: Digest,
    pub fault: Fault,
    /// The threads that asked. With none named, it may be anyone.
    pub readers: Vec<u32>,
}

/// What the cache says that concerns more than fetching.
#[derive(Clone, Debug)]
pub enum Event {
    Failing(FailedReads),
    /// An earlier engine left this layer open.
    Inherited(Digest),
    /// The cache is short of room, which idle layers could give back.
    Crowded,
}

/// An amount of compressed data read from the store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fetched {
    pub bytes: usize,
    pub needed_chunks: usize,
    pub prefetched_chunks: usize,
}

impl Add for Fetched {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            bytes: self.bytes + more.bytes,
            needed_chunks: self.needed_chunks + more.needed_chunks,
            prefetched_chunks: self.prefetched_chunks + more.prefetched_chunks,
        }
    }
}

impl Fetcher {
    pub fn new(cache: OwnedFd, timer: Timer) -> Self {
        Self {
            link: Link::new(cache),
            timer,
            inherited: SetOnce::new(),
            queue: RefCell::default(),
            feeds: RefCell::default(),
            by_key: RefCell::default(),
            total: Cell::default(),
            unreported: Cell::default(),
        }
    }

    /// How to resume the layer, if an earlier engine left it open.
    pub async fn inherited(&self, layer: &Digest) -> Option<Opening> {
        let Inherited { layer, chunk_count, waited } = self.inherited.wait().await.get(layer)?.clone();
        Some(Opening { layer, index: Vec::new(), chunk_count, whole: false, record: false, waited })
    }

    /// Waits until the cache has all that a mount needs. Whatever the outcome, [`Self::close`] must follow.
    pub async fn open(&self, opening: Opening, source: Source) -> Result<(Rc<Feed>, Opened)> {
        let Opening { layer, index, chunk_count, whole, record, waited } = opening;
        let (key, (answer, opened)) = (self.queue.borrow_mut().add(chunk_count), oneshot::channel());
        let (health, touched) = (Health::new(waited).into(), RefCell::default());
        let feed = Rc::new(Feed { layer, key, source, opened: Cell::new(Some(answer)), health, touched });
        self.feeds.borrow_mut().insert(layer, feed.clone());
        self.by_key.borrow_mut().insert(key, feed.clone());
        self.unreported.update(|so_far| so_far + Fetched { bytes: index.len(), ..Fetched::default() });
        self.link.send(&Order::Open { layer, whole, record }, &index);

        let opened = opened.await.map_err(Fault::internal)?.map_err(|failure| fault(&layer, &failure))?;
        opened.cached.iter().for_each(|chunks| self.queue.borrow_mut().mark_cached(key, chunks.clone()));
        Ok((feed, opened))
    }

    pub fn close(&self, layer: Digest) {
        if let Some(feed) = self.feeds.borrow_mut().remove(&layer) {
            self.by_key.borrow_mut().remove(&feed.key);
            self.queue.borrow_mut().remove(feed.key);
        }
        self.link.send(&Order::Close { layer }, &[]);
    }

    /// For the oldest [`Event::Failing`] of the layer.
    pub fn release(&self, layer: Digest) {
        self.link.send(&Order::Noted { layer }, &[]);
    }

    /// Logs what has been read from the store since the last report.
    pub fn report(&self, shard: u16) {
        let Fetched { bytes, needed_chunks, prefetched_chunks } = self.unreported.take();
        if bytes > 0 {
            info!(shard, bytes, chunks = needed_chunks + prefetched_chunks, prefetched_chunks, "fetched");
        }
    }

    pub fn total(&self) -> Fetched {
        self.total.get()
    }

    pub fn is_cache_gone(&self) -> bool {
        self.link.is_broken()
    }

    /// Serves the cache until the supervisor has gone.
    pub async fn run(self: Rc<Self>, on_event: impl Fn(Event)) {
        let mut unread = Vec::new();
        while let Ok(notices) = self.link.receive(&mut unread).await {
            // All of them first, so that misses which came together can merge.
            for notice in notices {
                self.handle(notice, &on_event);
            }
            self.start_reads();
        }
    }

    pub fn prefetch(self: &Rc<Self>, feed: &Feed, chunks: impl IntoIterator<Item = usize>) {
        self.queue.borrow_mut().prefetch(feed.key, chunks);
        self.start_reads();
    }

    fn start_reads(self: &Rc<Self>) {
        let next = || self.queue.borrow_mut().start();
        while let Some(read) = next() {
            let feed = self.by_key.borrow()[&read.key].clone();
            runtime::spawn(self.clone().deliver(feed, read));
        }
    }

    async fn deliver(self: Rc<Self>, feed: Rc<Feed>, read: Read) {
        let is_awaited = || feed.health.awaits(read.chunks.clone());
        let (frame_bytes, payload) =
            match feed.source.read(read.chunks.clone(), &self.timer, is_awaited).await {
                Ok(frames) => {
                    let chunks = read.chunks.len();
                    let (needed_chunks, prefetched_chunks) =
                        if read.is_guess { (0, chunks) } else { (chunks, 0) };
                    let fetched = Fetched { bytes: frames.bytes.len(), needed_chunks, prefetched_chunks };
                    self.total.update(|so_far| so_far + fetched);
                    self.unreported.update(|so_far| so_far + fetched);
                    (Ok(frames.lengths), frames.bytes)
                }
                Err(failure) => (Err(failure), Vec::new()),
            };
        self.link.send(&Order::Deliver { layer: feed.layer, read, frame_bytes }, &payload);
    }

    fn feed(&self, layer: &Digest) -> Option<Rc<Feed>> {
        self.feeds.borrow().get(layer).cloned()
    }

    /// A notice about a layer that has no feed is left over from before it was closed.
    fn handle(&self, notice: Notice, on_event: impl Fn(Event)) -> Option<()> {
        let mut queue = self.queue.borrow_mut();
        match notice {
            Notice::Missed { layer, chunk } => {
                let feed = self.feed(&layer)?;
                feed.health.missed(chunk);
                queue.miss(feed.key, chunk);
                // A request to a bucket takes far longer than its bytes do, and programs read nearby next.
                if feed.source.is_remote() {
                    let first = chunk - chunk % MAX_CHUNKS_PER_READ;
                    queue.prefetch(feed.key, first..first + MAX_CHUNKS_PER_READ);
                }
            }
            Notice::Needed { layer, chunks } => {
                let key = self.feed(&layer)?.key;
                chunks.into_iter().for_each(|chunk| queue.demand(key, chunk));
            }
            Notice::Settled { read } => {
                queue.finish(&read);
                self.by_key.borrow().get(&read.key)?.health.settled(&read.chunks);
            }
            Notice::Opened { layer, outcome } => self.feed(&layer)?.opened.take()?.send(outcome).ok()?,
            Notice::Touched { layer, chunks } => self.feed(&layer)?.touched.borrow_mut().extend(chunks),
            Notice::Failing { layer, failure, readers } => {
                let fault = fault(&layer, &failure);
                if let Some(feed) = self.feed(&layer) {
                    error!(%layer, reason = failure.message, "a read of a layer failed");
                    feed.health.note(fault.clone());
                    feed.source.distrust(failure.cause);
                }
                on_event(Event::Failing(FailedReads { layer, fault, readers }));
            }
            Notice::Inherited { layers } => {
                layers.iter().for_each(|open| on_event(Event::Inherited(open.layer)));
                self.inherited.set(layers.into_iter().map(|open| (open.layer, open)).collect()).ok()?;
            }
            Notice::Crowded => on_event(Event::Crowded),
        }
        Some(())
    }
}

/// What the cache is told of a layer that is to be opened.
#[derive(Debug)]
pub struct Opening {
    layer: Digest,
    index: Vec<u8>,
    chunk_count: usize,
    whole: bool,
    record: bool,
    waited: Duration,
}

impl Opening {
    pub fn new(layer: Digest, index: &Index, whole: bool, record: bool) -> Self {
        Self {
            layer,
            index: index.encode(),
            chunk_count: index.chunk_count(),
            whole,
            record,
            waited: Duration::ZERO,
        }
    }
}

fn fault(layer: &Digest, failure: &Failure) -> Fault {
    let code = match failure.cause {
        Cause::Damage => Code::BadImage,
        Cause::NoRoom => Code::DiskFull,
        Cause::Io => Code::Unavailable,
    };
    Fault::new(code, format!("cannot read layer {layer}: {}", failure.message))
}

impl std::fmt::Debug for Feed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Feed").field("layer", &self.layer).finish_non_exhaustive()
    }
}
