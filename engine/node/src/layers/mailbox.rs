//! Requests from any shard to the home shard of a layer.

use std::collections::HashSet;
use std::convert::Infallible;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use dsec_image::Digest;
use dsec_proto::{Code, Fault, Result};
use tokio::sync::{mpsc, oneshot};

use super::held::Mounted;

/// A sender waits while a mailbox is full. Its reader waits for nothing else, so that cannot deadlock.
const MAILBOX_REQUESTS: usize = 256;

#[derive(Debug)]
pub(super) enum Request {
    Hold { layer: Digest, answer: Answer },
    Release { idle_for: Duration, only: Only, done: Done },
}

/// `None` stands for all layers.
pub(super) type Only = Option<Arc<HashSet<Digest>>>;
pub(super) type Answer = oneshot::Sender<Result<Arc<Mounted>>>;
/// The asker waits until every copy of it is dropped.
pub(super) type Done = mpsc::Sender<Infallible>;

/// One shard's incoming requests, and its way to the other shards.
#[derive(Debug)]
pub struct Mailbox {
    pub(super) shard: u16,
    pub(super) requests: mpsc::Receiver<Request>,
    pub(super) shards: Shards,
}

/// A mailbox for each shard, in order.
pub fn mailboxes(count: u16) -> Vec<Mailbox> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..count).map(|_| mpsc::channel(MAILBOX_REQUESTS)).unzip();
    let shards = Shards(senders.into());
    (0..)
        .zip(receivers)
        .map(|(shard, requests)| Mailbox { shard, requests, shards: shards.clone() })
        .collect()
}

#[derive(Clone, Debug)]
pub(super) struct Shards(Arc<[mpsc::Sender<Request>]>);

impl Shards {
    /// Has the layer's home shard mount it, if need be.
    pub async fn hold(&self, layer: Digest) -> Result<Arc<Mounted>> {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(layer);
        let home = &self.0[usize::try_from(hash % self.0.len() as u64).expect("it is below a length")];
        let (answer, answered) = oneshot::channel();
        let _ = home.send(Request::Hold { layer, answer }).await;
        answered.await.map_err(|_| Fault::new(Code::Unavailable, "the node is shutting down"))?
    }

    /// Has every shard unmount the layers that nobody has held for `idle_for`, and waits for that.
    pub async fn release(&self, idle_for: Duration) {
        self.release_among(None, idle_for).await;
    }

    pub async fn release_among(&self, only: Only, idle_for: Duration) {
        let (done, mut all_done) = mpsc::channel(1);
        for shard in self.0.iter() {
            let _ = shard.send(Request::Release { idle_for, only: only.clone(), done: done.clone() }).await;
        }
        drop(done);
        all_done.recv().await;
    }
}
