//! A layer's mount, from first use to last, as one task on its home shard.
//!
//! ```text
//! lease ─▶ open the blob ─▶ fetch the metadata ─▶ mount ─▶ serve ─▶ close ─▶ unmount ─▶ end the lease
//! ```
//!
//! Each step that touches the store or a mount has a thread of its own, so one that hangs holds up
//! nothing but this layer. A layer that an earlier engine left open is resumed instead, with the mount that it has.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dsec_cache::message::Opened;
use dsec_container::Containers;
use dsec_image::blob::CHUNK_BYTES;
use dsec_image::store::LEASE_RENEWAL;
use dsec_image::{Digest, Store};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tracing::{debug, warn};

use super::claim::Claim;
use super::held::Mounted;
use super::mailbox::{Answer, Done, Request, Shards};
use crate::fetch::{Feed, Fetcher, Opening, Source};
use crate::images::fault;
use crate::runtime::{self, on_own_thread};
use crate::timer::Timer;

/// How often a mount task looks at who holds its layer.
const TICK: Duration = Duration::from_secs(2);
/// A layer that nobody holds stays mounted, and so leased, for this long.
const MAX_IDLE: Duration = Duration::from_mins(10);
/// How long after the mount a layer's users count as its first.
const RECORDING: Duration = Duration::from_mins(5);
/// Blobs that one shard opens at once. Further ones wait their turn.
const MAX_OPENING: usize = 128;

#[derive(Debug)]
pub struct Config {
    /// The holder of the leases.
    pub node_id: u32,
    /// Whether a layer is fetched whole before it is mounted.
    pub is_eager: bool,
    pub cache_bytes: u64,
    pub containers: Arc<Containers>,
}

/// The layers whose home is this shard.
#[derive(Debug)]
pub(super) struct Mounts {
    config: Config,
    store: Store,
    timer: Timer,
    fetcher: Rc<Fetcher>,
    shards: Shards,
    running: RefCell<HashMap<Digest, Handle>>,
    opening: Semaphore,
    resumed: RefCell<HashSet<Digest>>,
}

#[derive(Debug)]
struct Handle {
    orders: UnboundedSender<Order>,
    is_mounted: bool,
}

#[derive(Debug)]
enum Order {
    Hold(Answer),
    Release {
        idle_for: Duration,
        done: Done,
    },
    /// The engine is ending. The mount is left to the next one, or to the supervisor.
    Leave {
        is_final: bool,
        done: Done,
    },
}

impl Mounts {
    pub fn new(config: Config, store: Store, timer: Timer, fetcher: Rc<Fetcher>, shards: Shards) -> Self {
        Self {
            config,
            store,
            timer,
            fetcher,
            shards,
            running: RefCell::default(),
            opening: Semaphore::new(MAX_OPENING),
            resumed: RefCell::default(),
        }
    }

    /// Does not wait.
    pub fn handle(self: &Rc<Self>, request: Request) {
        match request {
            Request::Hold { layer, answer } => {
                let mut running = self.running.borrow_mut();
                let mut inbox = None;
                let handle = running.entry(layer).or_insert_with(|| {
                    let (orders, receiver) = mpsc::unbounded_channel();
                    inbox = Some(receiver);
                    Handle { orders, is_mounted: false }
                });
                let _ = handle.orders.send(Order::Hold(answer));
                drop(running);
                if let Some(orders) = inbox {
                    runtime::spawn(LayerMount { mounts: self.clone(), layer, orders }.run());
                }
            }
            Request::Release { idle_for, only, done } => self.tell_mounted(
                |layer| only.as_ref().is_none_or(|only| only.contains(layer)),
                || Order::Release { idle_for, done: done.clone() },
            ),
        }
    }

    pub async fn leave(&self, is_final: bool) {
        let (done, mut all_done) = mpsc::channel(1);
        self.tell_mounted(|_| true, move || Order::Leave { is_final, done: done.clone() });
        all_done.recv().await;
    }

    /// A layer that is being opened is not idle, and may itself be waiting for a release.
    fn tell_mounted(&self, is_meant: impl Fn(&Digest) -> bool, order: impl Fn() -> Order) {
        let running = self.running.borrow();
        running
            .iter()
            .filter(|(layer, handle)| handle.is_mounted && is_meant(layer))
            .for_each(|(_, handle)| drop(handle.orders.send(order())));
    }
}

struct LayerMount {
    mounts: Rc<Mounts>,
    layer: Digest,
    /// Bounded by the creates that are under way.
    orders: UnboundedReceiver<Order>,
}

impl LayerMount {
    async fn run(mut self) {
        while let askers = self.askers()
            && !askers.is_empty()
        {
            let _release = match self.mount_making_room().await {
                Ok((mounted, feed)) => {
                    askers.into_iter().for_each(|asker| drop(asker.send(Ok(mounted.clone()))));
                    self.set_mounted(true);
                    let release = self.serve(mounted, &feed).await;
                    self.set_mounted(false);
                    release
                }
                Err(fault) => {
                    // There may have been room again when the later ones asked, so they get a try of their own.
                    let later = if fault.code == Code::DiskFull { Vec::new() } else { self.askers() };
                    let askers = askers.into_iter().chain(later);
                    askers.for_each(|asker| drop(asker.send(Err(fault.clone()))));
                    None
                }
            };
            self.unmount().await;
        }
        self.mounts.running.borrow_mut().remove(&self.layer);
    }

    /// Empties the inbox. Other orders mean nothing to a layer that is not mounted.
    fn askers(&mut self) -> Vec<Answer> {
        let orders = std::iter::from_fn(|| self.orders.try_recv().ok());
        orders.filter_map(|order| if let Order::Hold(answer) = order { Some(answer) } else { None }).collect()
    }

    async fn mount_making_room(&self) -> Result<(Arc<Mounted>, Rc<Feed>)> {
        match self.mount().await {
            Err(fault) if fault.code == Code::DiskFull => {
                self.mounts.fetcher.close(self.layer);
                self.mounts.shards.release(Duration::ZERO).await;
                self.mount().await
            }
            outcome => outcome,
        }
    }

    async fn mount(&self) -> Result<(Arc<Mounted>, Rc<Feed>)> {
        let (containers, layer) = (self.mounts.config.containers.clone(), self.layer);
        // While sandboxes are adopted, a layer that could not be resumed is not opened anew. They would get
        // to hold that one, and go on reading the closed one.
        let may_resume = |_: &Opening| self.mounts.resumed.borrow_mut().insert(layer) || Claim::any_is_open();
        let (feed, opened) = match self.mounts.fetcher.inherited(&layer).await.filter(may_resume) {
            Some(opening) => self.resume(opening).await?,
            // An earlier engine may have died between closing it and unmounting it.
            None => {
                self.detach().await?;
                self.open().await?
            }
        };
        let mounted = Mounted {
            is_lazy: opened.is_lazy,
            file: opened.source.clone(),
            health: feed.health.clone(),
            was_held: true.into(),
        };
        on_own_thread(move || match layer.to_string() {
            name if containers.is_layer_mounted(&name) => Ok(()),
            // A VM's monitor reads the file itself.
            _ if is_disk(&opened.source).map_err(Fault::internal)? => Ok(()),
            name => containers.mount_layer(&name, &opened.source, opened.is_lazy).map_err(Fault::internal),
        })
        .await?;
        debug!(%layer, is_lazy = mounted.is_lazy, "mounted");
        Ok((Arc::new(mounted), feed))
    }

    /// Does not wait for the store, so that sandboxes outlive a restart while that is down.
    async fn resume(&self, opening: Opening) -> Result<(Rc<Feed>, Opened)> {
        let (store, node, layer) = (self.mounts.store.clone(), self.mounts.config.node_id, self.layer);
        let source = Source::unopened(store.clone(), layer);
        // If this fails, the renewals say why.
        runtime::spawn(
            async move { drop(on_own_thread(move || store.lease(node, &layer).map_err(fault)).await) },
        );
        self.mounts.fetcher.open(opening, source).await
    }

    async fn open(&self) -> Result<(Rc<Feed>, Opened)> {
        let (&Config { node_id: node, is_eager, cache_bytes, .. }, layer) = (&self.mounts.config, self.layer);
        let permit = self.mounts.opening.acquire().await.map_err(Fault::internal)?;
        let open = self.in_store(move |store| {
            store.lease(node, &layer)?;
            Source::open_blob(store, &layer)
        });
        let profile = self.in_store(move |store| Ok(store.profile(&layer)));
        let (blob, profile) = future::try_zip(open, profile).await?;
        drop(permit);

        let opening = Opening::new(layer, &blob.1, is_eager, profile.is_none());
        let source = Source::new(self.mounts.store.clone(), layer, blob);
        let keep_leased = async {
            loop {
                self.mounts.timer.sleep(LEASE_RENEWAL).await;
                self.renew_lease().await;
            }
        };
        let (feed, opened) = future::or(self.mounts.fetcher.open(opening, source), keep_leased).await?;
        if opened.is_lazy {
            // A prefetch must not push out what it has just brought.
            let room = usize::try_from(cache_bytes / 4).unwrap_or(usize::MAX) / CHUNK_BYTES;
            self.mounts.fetcher.prefetch(&feed, profile.into_iter().flatten().take(room));
        }
        Ok((feed, opened))
    }

    /// Returns when nobody holds the layer or ever will, with the release that asked for that.
    async fn serve(&mut self, mut mounted: Arc<Mounted>, feed: &Feed) -> Option<Done> {
        let timer = self.mounts.timer.clone();
        let start = timer.now();
        let (mut last_held, mut renewed, mut next_tick, mut saved_chunks) = (start, start, start + TICK, 0);
        loop {
            let (idle_for, release) = match timer.before(next_tick, self.orders.recv()).await.flatten() {
                Some(Order::Hold(answer)) => {
                    mounted.was_held.store(true, Relaxed);
                    let _ = answer.send(Ok(mounted.clone()));
                    continue;
                }
                Some(Order::Leave { is_final, done }) => {
                    self.save_profile(feed, &mut saved_chunks).await;
                    if is_final {
                        self.end_lease().await;
                    }
                    self.set_mounted(false);
                    drop((done, self.askers()));
                    return std::future::pending().await;
                }
                Some(Order::Release { idle_for, done }) => (idle_for, Some(done)),
                None => (MAX_IDLE, None),
            };
            let now = timer.now();
            next_tick = now + TICK;
            let is_held = Arc::strong_count(&mounted) > 1;
            if mounted.was_held.swap(false, Relaxed) || is_held {
                last_held = now;
            }

            let is_recorded = now >= start + RECORDING;
            if !is_held || is_recorded {
                self.save_profile(feed, &mut saved_chunks).await;
            }
            if is_recorded {
                saved_chunks = usize::MAX;
            }
            if now >= last_held + idle_for && !Claim::any_is_open() {
                // Either this fails, or every later upgrade on any shard does.
                let Err(held) = Arc::try_unwrap(mounted) else { return release };
                mounted = held;
            }
            if now >= renewed + LEASE_RENEWAL {
                renewed = now;
                self.renew_lease().await;
            }
        }
    }

    async fn renew_lease(&self) {
        let (node, layer) = (self.mounts.config.node_id, self.layer);
        self.warn_of("renew a lease", self.in_store(move |store| store.lease(node, &layer)).await);
    }

    /// Closing comes first, as it fails the reads that unmounting would wait for.
    async fn unmount(&self) {
        self.mounts.fetcher.close(self.layer);
        self.warn_of("unmount a layer", self.detach().await);
        self.end_lease().await;
    }

    async fn detach(&self) -> Result<()> {
        let (containers, name) = (self.mounts.config.containers.clone(), self.layer.to_string());
        on_own_thread(move || containers.unmount_layer(&name).map_err(Fault::internal)).await
    }

    async fn save_profile(&self, feed: &Feed, saved_chunks: &mut usize) {
        if feed.touched.borrow().len() > *saved_chunks {
            let (layer, chunks) = (self.layer, feed.touched.borrow().clone());
            *saved_chunks = chunks.len();
            self.warn_of(
                "save a profile",
                self.in_store(move |store| store.save_profile(&layer, &chunks)).await,
            );
        }
    }

    async fn end_lease(&self) {
        let (node, layer) = (self.mounts.config.node_id, self.layer);
        self.warn_of("end a lease", self.in_store(move |store| store.end_lease(node, &layer)).await);
    }

    async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, dsec_image::Error> + Send + 'static,
    ) -> Result<T> {
        let store = self.mounts.store.clone();
        on_own_thread(move || work(&store).map_err(fault)).await
    }

    fn warn_of(&self, step: &str, outcome: Result<()>) {
        if let Err(fault) = outcome {
            warn!(layer = %self.layer, %fault, "cannot {step}");
        }
    }

    fn set_mounted(&self, is_mounted: bool) {
        if let Some(handle) = self.mounts.running.borrow_mut().get_mut(&self.layer) {
            handle.is_mounted = is_mounted;
        }
    }
}

fn is_disk(file: &Path) -> io::Result<bool> {
    dsec_image::disk::is_disk_layer(&File::open(file)?)
}
