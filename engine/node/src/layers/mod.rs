//! The layers that a shard's sandboxes run on.
//!
//! Each layer has a home shard, chosen by its digest, which leases, fetches and mounts it for the whole
//! node. Another shard asks it once, and from then on holds the layer by upgrading a weak reference.

mod claim;
mod held;
mod mailbox;
mod mount;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dsec_image::{Digest, Layer, Store};
use dsec_proto::Result;
use futures_lite::future;
use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use crate::fetch::{Event, Fetched, Fetcher};
use crate::runtime;
use crate::timer::Timer;
use held::Mounted;
use mailbox::{Request, Shards};
use mount::Mounts;

pub use crate::fetch::{FailedReads, Mark};
pub use claim::Claim;
pub use held::Held;
pub use mailbox::{Mailbox, mailboxes};
pub use mount::Config;

/// A crowded cache gets back the layers that have been idle for this long, and asks at most this often.
const IDLE_WHEN_CROWDED: Duration = Duration::from_secs(5);
const REPORT_PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Layers {
    shard: u16,
    timer: Timer,
    known: RefCell<HashMap<Digest, Weak<Mounted>>>,
    shards: Shards,
    /// Until [`Self::run`] takes it.
    requests: RefCell<Option<mpsc::Receiver<Request>>>,
    fetcher: Rc<Fetcher>,
    mounts: Rc<Mounts>,
}

impl Layers {
    /// `cache` is this shard's socket to the supervisor's cache.
    pub fn new(config: Config, store: Store, timer: Timer, cache: OwnedFd, mailbox: Mailbox) -> Self {
        let Mailbox { shard, requests, shards } = mailbox;
        let fetcher = Rc::new(Fetcher::new(cache, timer.clone()));
        let mounts = Rc::new(Mounts::new(config, store, timer.clone(), fetcher.clone(), shards.clone()));
        Self {
            shard,
            timer,
            known: RefCell::default(),
            shards,
            requests: Some(requests).into(),
            fetcher,
            mounts,
        }
    }

    /// Mounts those of `layers` that the node has not mounted yet, all at once.
    pub async fn hold(&self, layers: &[Layer]) -> Result<Held> {
        let layers = match layers.iter().map(|layer| self.hold_known(&layer.digest)).collect() {
            Some(layers) => layers,
            None => try_join_all(layers.iter().map(|layer| self.hold_one(layer.digest))).await?,
        };
        Ok(Held { layers, fetcher: self.fetcher.clone() })
    }

    /// Unmounts the node's layers that nobody holds, and ends their leases.
    pub async fn release_idle(&self) {
        self.shards.release(Duration::ZERO).await;
    }

    /// The same, for some layers.
    pub async fn release_if_idle(&self, layers: Arc<HashSet<Digest>>) {
        self.shards.release_among(Some(layers), Duration::ZERO).await;
    }

    /// What this shard has read from the store under this engine.
    pub fn fetched(&self) -> Fetched {
        self.fetcher.total()
    }

    /// Serves the cache and the other shards. Dropping the future refuses further requests, but fetching goes on.
    /// No read fails before `before_failing` has been awaited for it.
    pub async fn run(&self, before_failing: impl AsyncFn(&FailedReads)) {
        let mut requests = self.requests.take().expect("a shard runs once");
        // Bounded by the reads that wait.
        let (failing, mut failures) = mpsc::unbounded_channel();
        runtime::spawn(self.fetcher.clone().run(self.event_handler(failing)));
        // One at a time, since the cache releases them in their order.
        let fail = async {
            while let Some(reads) = failures.recv().await {
                before_failing(&reads).await;
                self.fetcher.release(reads.layer);
            }
            future::pending().await
        };
        let serve = async {
            while let Some(request) = requests.recv().await {
                self.mounts.handle(request);
            }
        };
        let report = async {
            loop {
                self.timer.sleep(REPORT_PERIOD).await;
                self.fetcher.report(self.shard);
                self.known.borrow_mut().retain(|_, layer| layer.strong_count() > 0);
            }
        };
        future::or(serve, future::or(report, fail)).await;
    }

    /// Saves the profiles as the engine ends. `is_final` says that the sandboxes end too, and with them the leases.
    pub async fn leave(&self, is_final: bool) {
        self.fetcher.report(self.shard);
        self.mounts.leave(is_final).await;
    }

    fn event_handler(&self, failing: mpsc::UnboundedSender<FailedReads>) -> impl Fn(Event) + use<> {
        let (is_first, timer, shards) = (self.shard == 0, self.timer.clone(), self.shards.clone());
        let next_release = Cell::new(Duration::ZERO);
        move |event| {
            let shards = shards.clone();
            match event {
                Event::Failing(reads) => _ = failing.send(reads),
                // Reads may be waiting on it. Every shard hears of it, and one is enough to ask.
                Event::Inherited(layer) if is_first => {
                    runtime::spawn(async move { drop(shards.hold(layer).await) });
                }
                Event::Crowded if timer.now() >= next_release.get() => {
                    next_release.set(timer.now() + IDLE_WHEN_CROWDED);
                    runtime::spawn(async move { shards.release(IDLE_WHEN_CROWDED).await });
                }
                Event::Inherited(_) | Event::Crowded => {}
            }
        }
    }

    fn hold_known(&self, layer: &Digest) -> Option<Arc<Mounted>> {
        self.known.borrow().get(layer)?.upgrade().inspect(|layer| layer.was_held.store(true, Relaxed))
    }

    async fn hold_one(&self, layer: Digest) -> Result<Arc<Mounted>> {
        if let Some(mounted) = self.hold_known(&layer) {
            return Ok(mounted);
        }
        let mounted = self.shards.hold(layer).await?;
        self.known.borrow_mut().insert(layer, Arc::downgrade(&mounted));
        Ok(mounted)
    }
}
