//! A shard's fetching: the cache says what it lacks, the queue orders the reads, and the ring makes them.

mod link;
mod source;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use dsec_cache::message::{Cause, Failure, Inherited, Notice, Opened, Order};
use dsec_cache::queue::{Key, Queue, Read};
use dsec_image::Digest;
use dsec_image::blob::Index;
use dsec_proto::{Code, Fault, Result};
use tokio::sync::{SetOnce, oneshot};
use tracing::{error, info};

use crate::layers::Health;
use crate::runtime;
use crate::shard::Shard;

pub use link::Link;
pub use source::Source;

#[derive(Debug)]
pub struct Fetcher {
    pub link: Rc<Link>,
    inherited: SetOnce<HashMap<Digest, Inherited>>,
    queue: RefCell<Queue>,
    feeds: RefCell<HashMap<Digest, Rc<Feed>>>,
    by_key: RefCell<HashMap<Key, Rc<Feed>>>,
    tally: RefCell<Tally>,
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

#[derive(Debug, Default)]
struct Tally {
    bytes: usize,
    chunks: usize,
    prefetched_chunks: usize,
}

impl Fetcher {
    pub fn new(socket: OwnedFd) -> Self {
        Self {
            link: Rc::new(Link::new(socket)),
            inherited: SetOnce::new(),
            queue: RefCell::default(),
            feeds: RefCell::default(),
            by_key: RefCell::default(),
            tally: RefCell::default(),
        }
    }

    /// How to resume the layer, if an earlier engine left it open.
    pub async fn inherited(&self, layer: &Digest) -> Option<Opening> {
        let Inherited { layer, chunk_count, last_failure } = self.inherited.wait().await.get(layer)?.clone();
        Some(Opening { layer, index: Vec::new(), chunk_count, whole: false, record: false, last_failure })
    }

    /// Waits until the cache has all that a mount needs. Whatever the outcome, [`Self::close`] must follow.
    pub async fn open(&self, opening: Opening, source: Source) -> Result<(Rc<Feed>, Opened)> {
        let Opening { layer, index, chunk_count, whole, record, last_failure } = opening;
        let (key, (answer, opened)) = (self.queue.borrow_mut().add(chunk_count), oneshot::channel());
        let (health, touched) = Default::default();
        let feed = Rc::new(Feed { layer, key, source, opened: Cell::new(Some(answer)), health, touched });
        if let Some((time, failure)) = last_failure {
            feed.health.note_earlier(time, fault(&layer, &failure));
        }
        self.feeds.borrow_mut().insert(layer, feed.clone());
        self.by_key.borrow_mut().insert(key, feed.clone());
        self.tally.borrow_mut().bytes += index.len();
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

    /// Logs what has been read from the store since the last report.
    pub fn report(&self, shard: u16) {
        let Tally { bytes, chunks, prefetched_chunks } = self.tally.take();
        if bytes > 0 {
            info!(shard, bytes, chunks, prefetched_chunks, "fetched");
        }
    }

    fn feed(&self, layer: &Digest) -> Option<Rc<Feed>> {
        self.feeds.borrow().get(layer).cloned()
    }

    /// A notice about a layer that has no feed is left over from before it was closed.
    fn hear(&self, shard: &Shard, notice: Notice) -> Option<()> {
        let mut queue = self.queue.borrow_mut();
        match notice {
            Notice::Missed { layer, chunk } => {
                let feed = self.feed(&layer)?;
                feed.health.missed(chunk);
                queue.miss(feed.key, chunk);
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
            Notice::Failing { layer, failure } => {
                if let Some(feed) = self.feed(&layer) {
                    error!(%layer, reason = failure.message, "a read of a layer failed");
                    feed.health.note(fault(&layer, &failure));
                    feed.source.distrust();
                }
                self.link.send(&Order::Noted { layer }, &[]);
            }
            Notice::Inherited { layers } => {
                layers.iter().filter(|_| shard.index == 0).for_each(|open| shard.layers.adopt(open.layer));
                self.inherited.set(layers.into_iter().map(|open| (open.layer, open)).collect()).ok()?;
            }
            Notice::Crowded => shard.layers.ease_crowding(shard.timer.now()),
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
    last_failure: Option<(SystemTime, Failure)>,
}

impl Opening {
    pub fn new(layer: Digest, index: &Index, whole: bool, record: bool) -> Self {
        Self {
            layer,
            index: index.encode(),
            chunk_count: index.chunk_count(),
            whole,
            record,
            last_failure: None,
        }
    }
}

/// Serves the cache until the keeper has gone.
pub async fn run(shard: Rc<Shard>) {
    let mut unread = Vec::new();
    while let Ok(notices) = shard.fetcher.link.receive(&mut unread).await {
        // All of them first, so that misses which came together can merge.
        for notice in notices {
            shard.fetcher.hear(&shard, notice);
        }
        start_reads(&shard);
    }
}

pub fn prefetch(shard: &Rc<Shard>, feed: &Feed, chunks: impl IntoIterator<Item = usize>) {
    shard.fetcher.queue.borrow_mut().prefetch(feed.key, chunks);
    start_reads(shard);
}

fn start_reads(shard: &Rc<Shard>) {
    let next = || shard.fetcher.queue.borrow_mut().start();
    while let Some(read) = next() {
        let feed = shard.fetcher.by_key.borrow()[&read.key].clone();
        runtime::spawn(deliver(shard.clone(), feed, read));
    }
}

async fn deliver(shard: Rc<Shard>, feed: Rc<Feed>, read: Read) {
    let (frame_bytes, payload) = match feed.source.read(read.chunks.clone(), &shard.timer).await {
        Ok(frames) => {
            shard.counters.fetched(frames.bytes.len(), read.chunks.len(), read.is_guess);
            let mut tally = shard.fetcher.tally.borrow_mut();
            tally.bytes += frames.bytes.len();
            tally.chunks += read.chunks.len();
            tally.prefetched_chunks += if read.is_guess { read.chunks.len() } else { 0 };
            (Ok(frames.lengths), frames.bytes)
        }
        Err(failure) => (Err(failure), Vec::new()),
    };
    shard.fetcher.link.send(&Order::Deliver { layer: feed.layer, read, frame_bytes }, &payload);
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
