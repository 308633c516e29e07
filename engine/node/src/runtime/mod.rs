//! What shards run on: an executor and a ring each, and threads for the work that blocks.

mod executor;
mod pool;
mod ring;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use dsec_proto::socket::Socket;
use dsec_proto::{Fault, Result};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, SendFlags};
use tokio::sync::{Semaphore, oneshot};
use tracing::error;

use self::executor::Executor;
use self::pool::{Job, Pool};

/// The most threads for each shard's short blocking calls.
const BLOCKING_THREADS: usize = 4;
/// For its looks into the store, apart, so that a store that hangs holds up nothing else. A folder answers within
/// microseconds. At 20 ms each, a bucket's answer more than a shard creates.
const FOLDER_THREADS: usize = 4;
const BUCKET_THREADS: usize = 64;

/// Runs `main` on a new thread that is pinned to `core`. The thread then stays, with its other tasks.
pub fn start_executor(name: &str, core: usize, main: impl AsyncFnOnce() + Send + 'static) -> io::Result<()> {
    let run = move || {
        core_affinity::set_for_current(core_affinity::CoreId { id: core });
        match Executor::install() {
            Ok(executor) => {
                executor.spawn(async move { main().await });
                executor.run()
            }
            Err(error) => error!(%error, "cannot make a shard's ring"),
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}

/// Runs `task` on this shard: at once up to its first wait, and then to its end.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    Executor::current().spawn(task);
}

/// Runs `work` in a task of its own, so that it goes on if the future is dropped.
pub fn to_its_end<T: 'static>(
    work: impl Future<Output = Result<T>> + 'static,
) -> impl Future<Output = Result<T>> {
    let (finish, finished) = oneshot::channel();
    spawn(async move { drop(finish.send(work.await)) });
    async { finished.await.map_err(Fault::internal)? }
}

/// For a blocking call that ends within milliseconds. It runs to its end even if the future is dropped.
pub async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    thread_local!(static POOL: Arc<Pool> = Pool::new("blocking", BLOCKING_THREADS));
    let (job, outcome) = job(work);
    if let Err((job, _)) = POOL.with(|pool| pool.run(job)) {
        // The host is out of tasks, and the work may be the stop that frees some.
        job();
    }
    outcome.await
}

/// For a look into the store, which is as short unless the store hangs. It fails if there is no thread to be had.
pub async fn offload_lookup<T: Send + 'static>(
    is_bucket: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    thread_local!(static POOLS: [(Arc<Pool>, Arc<Semaphore>); 2] =
        [FOLDER_THREADS, BUCKET_THREADS].map(|most| (Pool::new("lookup", most), Semaphore::new(most).into())));
    let (pool, threads) = POOLS.with(|pools| pools[usize::from(is_bucket)].clone());
    // A caller that gives up while it waits here leaves nothing queued. Later the permit goes with the work.
    let thread = threads.acquire_owned().await;
    let (job, outcome) = job(move || {
        let _thread = thread;
        work()
    });
    pool.run(job).map_err(|(_, error)| error)?;
    Ok(outcome.await)
}

/// For blocking work that may take minutes, and so must not hold up the shard's blocking threads.
/// It runs to its end even if the future is dropped.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (job, outcome) = job(work);
    // Started from a blocking thread, so that it does not inherit the shard's one core.
    offload(|| std::thread::Builder::new().name("worker".into()).spawn(job))
        .await
        .map_err(Fault::internal)?;
    outcome.await
}

fn job<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> (Job, impl Future<Output = T>) {
    let (finish, finished) = oneshot::channel();
    let outcome = async {
        // Its caller may be a task that was spawned under a borrow, and counts on a wait however quick the work is.
        futures_lite::future::yield_now().await;
        finished.await.expect("a panic ends the process")
    };
    (Box::new(|| drop(finish.send(work()))), outcome)
}

/// A file that is read, and closed, through this shard's ring.
#[derive(Debug)]
pub struct RingFile(Rc<ClosedInRing>);

/// A close can wait for the store too.
#[derive(Debug)]
struct ClosedInRing(Option<OwnedFd>);

impl RingFile {
    pub fn new(file: File) -> Self {
        Self(ClosedInRing(Some(file.into())).into())
    }

    /// Gives fewer bytes only at the end of the file.
    pub async fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.0.clone();
        let read = async move {
            let (file, ring) = (file.0.as_ref().expect("only a drop takes it"), &Executor::current().ring);
            let mut bytes = Vec::with_capacity(length);
            while bytes.len() < length {
                // SAFETY: this is in a task of its own, which the ring keeps until the read has ended.
                if unsafe { ring.read(file.as_fd(), offset + bytes.len() as u64, &mut bytes) }.await? == 0 {
                    break;
                }
            }
            bytes.truncate(length);
            Ok(bytes)
        };
        to_its_end(async { Ok(read.await) }).await.map_err(io::Error::other)?
    }
}

impl Drop for ClosedInRing {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|file| Executor::current().ring.close(file));
    }
}

/// A descriptor whose readiness this shard's ring reports.
#[derive(Debug)]
pub struct Watched<T: AsRawFd>(T);

impl<T: AsRawFd> Watched<T> {
    pub fn new(inner: T) -> Self {
        Self(inner)
    }

    pub fn get(&self) -> &T {
        &self.0
    }

    pub async fn ready_to_read(&self) -> io::Result<()> {
        Executor::current().ring.poll(self.0.as_raw_fd(), PollFlags::IN).await
    }
}

impl<T: AsRawFd + AsFd> Socket for Watched<T> {
    async fn readable(&self) -> io::Result<()> {
        self.ready_to_read().await
    }

    async fn writable(&self) -> io::Result<()> {
        Executor::current().ring.poll(self.0.as_raw_fd(), PollFlags::OUT).await
    }

    fn try_read(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        Ok(rustix::net::recv(self.get(), spare_capacity(buffer), RecvFlags::DONTWAIT)?.0)
    }

    fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::net::send(self.get(), bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::sync::{RwLock, mpsc};

    use futures_lite::future;
    use futures_util::future::join_all;
    use rustix::thread::sched_getaffinity;

    use super::*;

    fn on_shard<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
        let (finish, finished) = mpsc::channel();
        let core = core_affinity::get_core_ids().unwrap()[0].id;
        start_executor("test", core, async move || drop(finish.send(work().await))).unwrap();
        finished.recv().unwrap()
    }

    #[test]
    fn a_hung_store_holds_up_no_other_work_and_no_thread_is_pinned() {
        static STORE: RwLock<()> = RwLock::new(());
        let _hung = STORE.write().unwrap();
        let (own, offloaded) = on_shard(async || {
            for _ in 0..3 * FOLDER_THREADS {
                spawn(async { offload_lookup(false, || drop(STORE.read())).await.unwrap() });
            }
            (sched_getaffinity(None).unwrap(), offload(|| sched_getaffinity(None).unwrap()).await)
        });
        assert_eq!((own.count(), offloaded), (1, sched_getaffinity(None).unwrap()));
    }

    #[test]
    fn a_dropped_wait_lets_its_socket_close() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        on_shard(async || {
            let ours = Watched::new(ours);
            future::or(async { ours.ready_to_read().await.unwrap() }, offload(|| ())).await;
        });
        assert_eq!(theirs.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn more_reads_than_the_ring_holds_all_end_and_stop_at_the_files_end() {
        let mut file = tempfile::tempfile().unwrap();
        let content: Vec<u8> = (0..=255).cycle().take(1000).collect();
        file.write_all(&content).unwrap();
        let pieces = on_shard(async || {
            let file = RingFile::new(file);
            join_all((0..1000).map(|offset| file.read_at(offset, 10))).await
        });
        for (offset, piece) in pieces.into_iter().enumerate() {
            assert_eq!(piece.unwrap(), content[offset..(offset + 10).min(1000)]);
        }
    }
}
