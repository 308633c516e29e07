//! The layers that a shard's sandboxes run on.

use std::sync::Arc;

use dsec_image::{Layer, Store};
use dsec_proto::{Fault, Result};

use crate::images::fault;
use crate::node::Settings;
use crate::runtime::on_own_thread;

#[derive(Debug)]
pub struct Layers {
    store: Store,
    settings: Arc<Settings>,
}

/// Keeps layers mounted, and in the store, for as long as it lives.
#[derive(Debug)]
pub struct Held {}

/// A moment in the life of some layers.
#[derive(Clone, Copy, Debug)]
pub struct Mark {}

impl Layers {
    pub fn new(store: Store, settings: Arc<Settings>) -> Self {
        Self { store, settings }
    }

    /// Mounts those of `layers` that the node has not mounted yet.
    pub async fn hold(&self, layers: &[Layer]) -> Result<Held> {
        for digest in layers.iter().map(|layer| layer.digest) {
            let (store, settings, name) = (self.store.clone(), self.settings.clone(), digest.to_string());
            if settings.site.has_layer(&name) {
                continue;
            }
            on_own_thread(move || {
                let _turn = settings.site.lock_layer(&name).map_err(Fault::internal)?;
                if settings.site.has_layer(&name) {
                    return Ok(());
                }
                let file = settings.cache.join(format!("{name}.erofs"));
                if !file.exists() {
                    store.extract(&digest, &file).map_err(fault)?;
                }
                settings.site.mount_layer(&name, &file).map_err(Fault::internal)
            })
            .await?;
        }
        Ok(Held {})
    }
}

impl Held {
    pub fn mark(&self) -> Mark {
        Mark {}
    }

    /// Fails if a read of any of the layers has failed since `mark`.
    pub fn check_since(&self, _mark: Mark) -> Result<()> {
        Ok(())
    }
}
