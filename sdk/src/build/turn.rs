//! Of many builds of one thing that a process starts at once, the first does the work, and the others find it cached.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use tokio::sync::OwnedMutexGuard;

/// By process too, since one that was held at a fork is never let go in the child.
type Locks = HashMap<(u32, String), Weak<tokio::sync::Mutex<()>>>;

static LOCKS: LazyLock<Mutex<Locks>> = LazyLock::new(Mutex::default);

pub async fn wait_for(work: String) -> OwnedMutexGuard<()> {
    lock_for(work).lock_owned().await
}

fn lock_for(work: String) -> Arc<tokio::sync::Mutex<()>> {
    let mut locks = LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    locks.retain(|_, lock| lock.strong_count() > 0);
    let known = locks.entry((std::process::id(), work)).or_default();
    let lock = known.upgrade().unwrap_or_default();
    *known = Arc::downgrade(&lock);
    lock
}
