//! The cache as its process runs it: FUSE on one side, and a link to each shard on the other.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{Builder, JoinHandle};

use dsec_image::blob::Decoder;
use dsec_linux::{Context, Result};

use crate::cache::Cache;
use crate::fuse;
use crate::message::{self, HEADER_BYTES, Notice};

#[derive(Debug)]
pub struct Server {
    cache: Arc<Cache>,
    links: Vec<(Arc<UnixStream>, JoinHandle<io::Result<()>>)>,
}

impl Server {
    /// Starts threads. The caller has `directory` to itself. `has_sandboxes` says that some outlived the last
    /// cache, and so may have files of the cache mounted.
    pub fn start(
        directory: &Path,
        limit_bytes: u64,
        mount_point: &Path,
        has_sandboxes: bool,
    ) -> Result<Self> {
        let cache = Cache::new(directory, limit_bytes, mount_point, has_sandboxes);
        let cache = Arc::new(cache.step(format_args!("use {directory:?} as the cache"))?);
        fuse::serve(cache.clone(), mount_point).map(|()| Self { cache, links: Vec::new() })
    }

    /// A lower one takes effect as chunks come in.
    pub fn set_limit(&self, limit_bytes: u64) {
        self.cache.set_limit(limit_bytes);
    }

    /// Makes a link for each shard of a new engine. Reads that wait for the last engine go on waiting.
    pub fn connect(&mut self, shards: u16) -> io::Result<Vec<OwnedFd>> {
        // The last orders of a dead engine must not follow the first of the next.
        for (socket, listener) in self.links.drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
            let _ = listener.join();
        }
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
