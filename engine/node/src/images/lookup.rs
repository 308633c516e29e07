//! A look into the store, such as each create takes.

use std::sync::Arc;

use dsec_image::{Error, Store};
use tokio::sync::Semaphore;

use crate::runtime::{offload_lookup, on_own_thread};

/// On each shard. At 20 ms each, that is more than a shard creates.
const MAX_REMOTE_LOOKUPS: usize = 64;

/// A folder answers within microseconds, and a few threads serve it. A bucket takes a thread for each request.
pub async fn look_into<T: Send + 'static>(
    store: &Store,
    look: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    thread_local!(static THREADS: Arc<Semaphore> = Arc::new(Semaphore::new(MAX_REMOTE_LOOKUPS)));
    if !store.is_remote() {
        return offload_lookup(look).await;
    }
    let thread = THREADS.with(Arc::clone).acquire_owned().await;
    let looked = on_own_thread(move || {
        let _thread = thread;
        Ok(look())
    });
    looked.await.map_err(|fault| Error::Io {
        action: "start a thread to read",
        path: "the store".into(),
        cause: std::io::Error::other(fault.message),
    })?
}
