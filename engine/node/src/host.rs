//! The threads on which a shard freezes sandboxes and moves their memory, a few at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_container::Containers;
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::sync::Semaphore;

use super::Sandbox;
use crate::runtime::on_own_thread;
use crate::shard::Shard;

/// Each kind of work has its own hands, so that a long queue for one holds up no other.
#[derive(Debug)]
pub struct Crew {
    errands: Semaphore,
    pub(super) reclaims: Semaphore,
    pub(super) prefetches: Semaphore,
    pub(super) monitors: Semaphore,
}

impl Default for Crew {
    fn default() -> Self {
        Self {
            errands: Semaphore::new(8),
            reclaims: Semaphore::new(2),
            prefetches: Semaphore::new(4),
            monitors: Semaphore::new(16),
        }
    }
}

/// For work on a sandbox's cgroups that takes a fraction of a second at most.
pub(super) async fn briefly<T: Send + 'static>(
    shard: &Shard,
    sandbox: &Sandbox,
    work: impl FnOnce(&Containers, &str) -> dsec_linux::Result<T> + Send + 'static,
) -> Result<T> {
    let _hand = shard.crew.errands.acquire().await.map_err(Fault::internal)?;
    until(shard, sandbox, future::pending(), |site, id, _| work(site, id)).await
}

/// For longer work, which can ask whether it is still wanted. It is not after `unwanted`, or the sandbox's end.
pub(super) async fn until<T: Send + 'static>(
    shard: &Shard,
    sandbox: &Sandbox,
    unwanted: impl Future<Output = ()>,
    work: impl FnOnce(&Containers, &str, &dyn Fn() -> bool) -> dsec_linux::Result<T> + Send + 'static,
) -> Result<T> {
    let (settings, id) = (shard.settings.clone(), sandbox.id.to_string());
    let is_wanted = Arc::new(AtomicBool::new(true));
    let heard = is_wanted.clone();
    let watch = async {
        future::or(unwanted, async { _ = sandbox.epitaph.wait().await }).await;
        is_wanted.store(false, Ordering::Relaxed);
        future::pending().await
    };
    let work = move || {
        work(&settings.site, &id, &|| heard.load(Ordering::Relaxed))
            .map_err(|error| Fault::new(Code::Unavailable, error.to_string()))
    };
    future::or(watch, on_own_thread(work)).await
}
