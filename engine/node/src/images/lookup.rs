//! A look into the store, such as each create takes.

use dsec_image::{Error, Store};

use crate::runtime::offload_lookup;

pub async fn look_into<T: Send + 'static>(
    store: &Store,
    look: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let looked = offload_lookup(store.is_remote(), look).await;
    looked.map_err(|cause| Error::Io { action: "start a thread to read", path: "the store".into(), cause })?
}
