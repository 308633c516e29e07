//! Image names that last for one build.

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use crate::{Client, Result};

pub use dsec_proto::project::TEMPORARY_PREFIX;

/// A name that is removed even if its owner is cancelled.
#[derive(Debug)]
pub struct TemporaryName {
    name: String,
    /// Until it has been removed.
    client: Option<Client>,
}

impl TemporaryName {
    /// The name has the time in it, from which it expires if its owner is killed.
    pub fn new(client: &Client) -> Self {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let name = format!("{TEMPORARY_PREFIX}{}-{:016x}", now.as_secs(), RandomState::new().hash_one(now));
        Self { name, client: Some(client.clone()) }
    }

    /// For one that no image was given.
    pub fn forget(mut self) {
        self.client = None;
    }

    pub async fn remove(&mut self) -> Result<()> {
        let Some(client) = &self.client else { return Ok(()) };
        let removed = client.remove_image(&self.name).await;
        self.client = None;
        removed
    }
}

impl fmt::Display for TemporaryName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

impl Drop for TemporaryName {
    fn drop(&mut self) {
        if let (Some(client), Ok(runtime)) = (self.client.take(), tokio::runtime::Handle::try_current()) {
            let name = std::mem::take(&mut self.name);
            runtime.spawn(async move { client.remove_image(&name).await });
        }
    }
}
