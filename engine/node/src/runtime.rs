//! The executor that shards run on. This is the only module that names glommio.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd};
use std::sync::Arc;

use dsec_proto::socket::Socket;
use dsec_proto::{Fault, Result};
use glommio::io::{BufferedFile, PollableFd};
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags};
use tokio::sync::Semaphore;

/// Threads for each shard's short blocking calls.
const BLOCKING_THREADS: usize = 4;
/// Further ones, so that a store that hangs never has them all.
const STORE_THREADS: usize = 4;

/// The least that glommio accepts. It is locked memory, for direct file I/O that we do not do.
const IO_MEMORY_BYTES: usize = 64 * 1024;

/// Runs `main` on a new thread that is pinned to `core`. The thread then stays, with its other tasks.
pub fn start_executor(name: &str, core: usize, main: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
    let builder = LocalExecutorBuilder::new(Placement::Unbound)
        .name(name)
        .io_memory(IO_MEMORY_BYTES)
        .blocking_thread_pool_placement(PoolPlacement::Unbound(BLOCKING_THREADS + STORE_THREADS));
    builder.spawn(move || async move {
        // Pinned only now that the blocking threads exist, so that they and what they start are not.
        core_affinity::set_for_current(core_affinity::CoreId { id: core });
        main().await;
        std::future::pending::<()>().await;
    })?;
    Ok(())
}

/// Runs `task` on this shard, to its end.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    glommio::spawn_local(task).detach();
}

/// Runs `work` in a task of its own, so that it goes on if the future is dropped.
pub fn to_its_end<T: 'static>(
    work: impl Future<Output = Result<T>> + 'static,
) -> impl Future<Output = Result<T>> {
    let (finish, finished) = tokio::sync::oneshot::channel();
    spawn(async move { drop(finish.send(work.await)) });
    async { finished.await.map_err(Fault::internal)? }
}

/// For a blocking call that ends within milliseconds.
pub async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    glommio::executor().spawn_blocking(work).await
}

/// For a look into the store, which is as short unless the store hangs.
pub async fn offload_lookup<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    thread_local!(static THREADS: Arc<Semaphore> = Arc::new(Semaphore::new(STORE_THREADS)));
    let thread = THREADS.with(Arc::clone).acquire_owned().await;
    // The permit goes with the work, which carries on if its caller gives up.
    offload(move || {
        let _thread = thread;
        work()
    })
    .await
}

/// For blocking work that may take minutes, and so must not hold up the shard's blocking threads.
/// It runs to its end even if the future is dropped.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (finish, finished) = tokio::sync::oneshot::channel();
    // Started from a blocking thread, so that it does not inherit the shard's one core.
    let start = || std::thread::Builder::new().name("worker".into()).spawn(|| drop(finish.send(work())));
    offload(start).await.map_err(Fault::internal)?;
    finished.await.map_err(Fault::internal)?
}

/// A file that is read, and closed, through this shard's ring.
#[derive(Debug)]
pub struct RingFile(BufferedFile);

impl RingFile {
    pub fn new(file: File) -> Self {
        // SAFETY: the descriptor is open, and `into_raw_fd` gives up its ownership.
        Self(unsafe { BufferedFile::from_raw_fd(file.into_raw_fd()) })
    }

    /// Gives fewer bytes only at the end of the file.
    pub async fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let piece = self.0.read_at(offset + bytes.len() as u64, length - bytes.len()).await?;
            if piece.is_empty() {
                break;
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }
}

/// A descriptor whose readiness this shard's ring reports.
#[derive(Debug)]
pub struct Watched<T: AsRawFd>(PollableFd<T>);

impl<T: AsRawFd> Watched<T> {
    pub fn new(inner: T) -> Self {
        Self(PollableFd::new(inner).expect("this only looks up the current executor"))
    }

    pub fn get(&self) -> &T {
        self.0.get_ref()
    }

    pub async fn ready_to_read(&self) -> io::Result<()> {
        Ok(self.0.readable().await?)
    }
}

impl<T: AsRawFd + AsFd> Socket for Watched<T> {
    async fn readable(&self) -> io::Result<()> {
        self.ready_to_read().await
    }

    async fn writable(&self) -> io::Result<()> {
        Ok(self.0.writable().await?)
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        Ok(rustix::net::recv(self.get(), spare_capacity(buffer), RecvFlags::DONTWAIT)?.0)
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self.get(), bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }
}
