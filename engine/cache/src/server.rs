//! The cache as its process runs it: FUSE on one side, and a link to each shard on the other.

use std::fs::File;
use std::io::{self, BufReader, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use dsec_linux::{Context, Result};
use rustix::fs::MemfdFlags;
use tracing::warn;

use crate::cache::Cache;
use crate::fuse::Connection;
use crate::links::Links;
use crate::message::Notice;

/// FUSE's device, and a file that lists the open layers.
pub type Handover = [OwnedFd; 2];

#[derive(Debug)]
pub struct Server {
    cache: Arc<Cache>,
    fuse: Connection,
    links: Arc<Links>,
}

impl Server {
    /// Starts threads. The caller has `directory` to itself. `has_sandboxes` says that some outlived the last
    /// cache, and so may have files of the cache mounted. `handover` is what the last build of this process has left.
    pub fn start(
        directory: &Path,
        limit_bytes: u64,
        mount_point: &Path,
        has_sandboxes: bool,
        handover: Option<Handover>,
    ) -> Result<Self> {
        let cache = Cache::new(directory, limit_bytes, mount_point, has_sandboxes);
        let cache = Arc::new(cache.step(format_args!("use {directory:?} as the cache"))?);
        let links = Links::start(cache.clone()).step("start the cache's threads")?;
        let fuse = match handover {
            Some([device, saved]) => {
                let resume = || {
                    cache.restore(serde_json::from_reader(BufReader::new(File::from(saved)))?)?;
                    Connection::resume(cache.clone(), device)
                };
                resume().step("take over from the last build of the cache")?
            }
            None => Connection::mount(cache.clone(), mount_point)?,
        };
        // Sandboxes may be reading by now, so this must not end the process.
        cache
            .shrink_to_limit()
            .unwrap_or_else(|error| warn!(%error, "cannot bring the cache within its limit"));
        Ok(Self { cache, fuse, links })
    }

    /// For the build that this process is about to execute. Reads that come meanwhile, or are under way, go to that.
    pub fn hand_over(&mut self) -> io::Result<Handover> {
        if !self.fuse.is_resumable() {
            return Err(io::Error::other("that needs Linux 6.9"));
        }
        self.links.remove_all()?;
        let mut saved = File::from(rustix::fs::memfd_create("cache", MemfdFlags::CLOEXEC)?);
        saved.write_all(&serde_json::to_vec(&self.cache.save())?)?;
        saved.rewind()?;
        Ok([self.fuse.as_fd().try_clone_to_owned()?, saved.into()])
    }

    /// A lower one takes effect as chunks come in.
    pub fn set_limit(&self, limit_bytes: u64) {
        self.cache.set_limit(limit_bytes);
    }

    /// Makes a link for each shard of a new engine. Reads that wait for the last engine go on waiting.
    pub fn connect(&mut self, shards: u16) -> io::Result<Vec<OwnedFd>> {
        // The last orders of a dead engine must not follow the first of the next.
        self.links.remove_all()?;
        let inherited = self.cache.hand_over();
        (0..shards).map(|_| self.links.add(Notice::Inherited { layers: inherited.clone() })).collect()
    }
}
