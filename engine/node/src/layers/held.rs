//! What a sandbox has of its layers.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dsec_proto::{Code, Fault, Result};

use crate::fetch::{Fetcher, Health, Mark};

/// A mounted layer. Its holders are its strong references, less the one that its mount task has.
#[derive(Debug)]
pub(super) struct Mounted {
    pub is_lazy: bool,
    /// What it is mounted on.
    pub file: PathBuf,
    pub health: Arc<Health>,
    /// Shows the mount task a holder that came and went between two of its looks.
    pub was_held: AtomicBool,
}

/// Keeps layers mounted, and in the store, for as long as it lives.
#[derive(Debug)]
pub struct Held {
    pub(super) layers: Vec<Arc<Mounted>>,
    pub(super) fetcher: Rc<Fetcher>,
}

impl Held {
    pub fn is_lazy(&self) -> bool {
        self.layers.iter().any(|layer| layer.is_lazy)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.layers.iter().map(|layer| &*layer.file)
    }

    pub fn mark(&self) -> Mark {
        Mark::now()
    }

    /// The age of the oldest read of the layers that waits for the store, in any sandbox.
    pub fn longest_wait(&self) -> Option<Duration> {
        self.layers.iter().filter(|layer| layer.is_lazy).filter_map(|layer| layer.health.longest_wait()).max()
    }

    /// The same, as it was when this engine started.
    pub fn inherited_wait(&self) -> Duration {
        self.layers.iter().map(|layer| layer.health.inherited_wait).max().unwrap_or_default()
    }

    /// Fails if the cache has gone, which fails every read with no word to anyone.
    pub fn check_served(&self) -> Result<()> {
        if self.is_lazy() && self.fetcher.is_cache_gone() {
            return Err(Fault::new(
                Code::Unavailable,
                "the node's cache has gone, and no longer serves layers",
            ));
        }
        Ok(())
    }

    /// Fails if a read of any of the layers has failed since `mark`. The cache holds a failure back from
    /// its reader until it is noted here.
    pub fn check_since(&self, mark: Mark) -> Result<()> {
        self.check_served()?;
        if Mark::now() == mark {
            return Ok(());
        }
        self.layers.iter().try_for_each(|layer| layer.health.check_since(mark))
    }
}
