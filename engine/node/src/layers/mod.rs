//! The layers that a shard's sandboxes run on.
//!
//! Each layer has a home shard, chosen by its digest, which leases, fetches and mounts it for the whole
//! node. Another shard asks it once, and from then on holds the layer by upgrading a weak reference.

mod claim;
mod held;
mod mount;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dsec_image::{Digest, Layer, Store};
use dsec_proto::{Code, Fault, Result};
use futures_util::future::try_join_all;
use tokio::sync::{mpsc, oneshot};

use crate::fetch::Link;
use crate::runtime;
use crate::shard::mesh::{Addresses, Mail};
use held::Mounted;

pub use claim::Claim;
pub use held::{Health, Held, Mark};
pub use mount::Tenures;

/// A crowded cache gets back the layers that have been idle for this long, and asks at most this often.
const IDLE_WHEN_CROWDED: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Layers {
    known: RefCell<HashMap<Digest, Weak<Mounted>>>,
    shards: Addresses,
    keeper: Rc<Link>,
    next_easing: Cell<Duration>,
    pub tenures: Tenures,
}

/// From one shard to the home of some layers.
#[derive(Debug)]
pub struct Request(Errand);

#[derive(Debug)]
enum Errand {
    Hold { layer: Digest, answer: Answer },
    Release { idle_for: Duration, done: Done },
}

type Answer = oneshot::Sender<Result<Arc<Mounted>>>;
/// The asker waits until every copy of it is dropped.
type Done = mpsc::Sender<std::convert::Infallible>;

impl Layers {
    pub fn new(store: Store, shards: Addresses, keeper: Rc<Link>) -> Self {
        Self {
            known: RefCell::default(),
            shards,
            keeper,
            next_easing: Cell::default(),
            tenures: Tenures::new(store),
        }
    }

    /// Mounts those of `layers` that the node has not mounted yet, all at once.
    pub async fn hold(&self, layers: &[Layer]) -> Result<Held> {
        let layers = match layers.iter().map(|layer| self.hold_known(&layer.digest)).collect() {
            Some(layers) => layers,
            None => try_join_all(layers.iter().map(|layer| self.hold_one(layer.digest))).await?,
        };
        Ok(Held { layers, keeper: self.keeper.clone() })
    }

    /// Unmounts the node's layers that nobody holds, and ends their leases.
    pub async fn release_idle(&self) {
        release(self.shards.clone(), Duration::ZERO).await;
    }

    pub fn ease_crowding(&self, now: Duration) {
        if now >= self.next_easing.get() {
            self.next_easing.set(now + IDLE_WHEN_CROWDED);
            runtime::spawn(release(self.shards.clone(), IDLE_WHEN_CROWDED));
        }
    }

    /// Takes over a layer that an earlier engine left open, and that reads may be waiting on.
    pub fn adopt(&self, layer: Digest) {
        let shards = self.shards.clone();
        runtime::spawn(async move { drop(ask_home(&shards, layer).await) });
    }

    pub fn forget_unmounted(&self) {
        self.known.borrow_mut().retain(|_, layer| layer.strong_count() > 0);
    }

    fn hold_known(&self, layer: &Digest) -> Option<Arc<Mounted>> {
        self.known.borrow().get(layer)?.upgrade().inspect(|layer| layer.was_held.store(true, Relaxed))
    }

    async fn hold_one(&self, layer: Digest) -> Result<Arc<Mounted>> {
        if let Some(mounted) = self.hold_known(&layer) {
            return Ok(mounted);
        }
        let mounted = ask_home(&self.shards, layer).await?;
        self.known.borrow_mut().insert(layer, Arc::downgrade(&mounted));
        Ok(mounted)
    }
}

async fn ask_home(shards: &Addresses, layer: Digest) -> Result<Arc<Mounted>> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(layer);
    let home = &shards[usize::try_from(hash % shards.len() as u64).expect("it is below a length")];
    let (answer, answered) = oneshot::channel();
    let _ = home.send(Mail::Layers(Request(Errand::Hold { layer, answer }))).await;
    answered.await.map_err(|_| Fault::new(Code::Unavailable, "the node is shutting down"))?
}

async fn release(shards: Addresses, idle_for: Duration) {
    let (done, mut all_done) = mpsc::channel(1);
    for shard in shards.iter() {
        let _ = shard.send(Mail::Layers(Request(Errand::Release { idle_for, done: done.clone() }))).await;
    }
    drop(done);
    all_done.recv().await;
}
