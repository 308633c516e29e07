//! The cache as its process runs it: FUSE on one side, and a link to each shard on the other.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{Builder, JoinHandle};

use dsec_image::blob::Decoder;
use dsec_linux::{Context, Result};
use rustix::fs::MemfdFlags;
use tracing::warn;

use crate::cache::Cache;
use crate::fuse::Connection;
use crate::message::{self, HEADER_BYTES, Notice};

/// FUSE's device, and a file that lists the open layers.
pub type Handover = [OwnedFd; 2];

#[derive(Debug)]
pub struct Server {
    cache: Arc<Cache>,
    fuse: Connection,
    links: Vec<(Arc<UnixStream>, JoinHandle<io::Result<()>>)>,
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
        Ok(Self { cache, fuse, links: Vec::new() })
    }

    /// For the build that this process is about to execute. Reads that come meanwhile, or are under way, go to that.
    pub fn hand_over(&mut self) -> io::Result<Handover> {
        if !self.fuse.is_resumable() {
            return Err(io::Error::other("that needs Linux 6.9"));
        }
        self.disconnect();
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
        self.disconnect();
        let inherited = self.cache.hand_over();
        let link = |_| {
            let (ours, theirs) = UnixStream::pair()?;
            // Only reads that wait and layers that are open cause notices, which bounds them.
            let (notices, outbox) = mpsc::channel();
            let _ = notices.send(Notice::Inherited { layers: inherited.clone() });
            let (ours, cache) = (Arc::new(ours), self.cache.clone());
            let (input, output) = (ours.clone(), ours.clone());
            Builder::new().name("cache-out".into()).spawn(move || write_notices(&output, &outbox))?;
            let listener =
                Builder::new().name("cache-in".into()).spawn(move || listen(&input, &cache, &notices))?;
            self.links.push((ours, listener));
            Ok(theirs.into())
        };
        (0..shards).map(link).collect()
    }

    /// The last orders of a dead engine must not follow the first of the next.
    fn disconnect(&mut self) {
        for (socket, listener) in self.links.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
            let _ = listener.join();
        }
    }
}

fn write_notices(mut socket: &UnixStream, outbox: &Receiver<Notice>) -> io::Result<()> {
    outbox.iter().try_for_each(|first| {
        // Misses that reach the shard together can merge.
        let batch = std::iter::once(first).chain(outbox.try_iter());
        socket.write_all(&batch.flat_map(|notice| message::encode(&notice, &[])).collect::<Vec<_>>())
    })
}

fn listen(socket: &UnixStream, cache: &Cache, shard: &Sender<Notice>) -> io::Result<()> {
    let (mut socket, mut decoder) = (BufReader::new(socket), Decoder::new()?);
    // It only grows: a new one for each message would have its pages faulted in again.
    let mut bytes = vec![0; HEADER_BYTES];
    loop {
        socket.read_exact(&mut bytes[..HEADER_BYTES])?;
        let length = message::length(&bytes).expect("the header is there");
        bytes.resize(length.max(bytes.len()), 0);
        socket.read_exact(&mut bytes[HEADER_BYTES..length])?;
        if let Some((order, payload)) = message::decode(&bytes[..length]) {
            cache.handle(order, payload, shard, &mut decoder);
        }
    }
}
