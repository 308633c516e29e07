//! Lets any thread wait for a future that needs Tokio's sockets and timers.

use std::io;
use std::thread::{self, JoinHandle};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// Its thread has ended once it is dropped, so a process that must have only one can use it for a while.
#[derive(Debug)]
pub struct Driver {
    runtime: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Driver {
    pub fn start() -> io::Result<Self> {
        let (runtime, (stop, stopped)) =
            (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
        let handle = runtime.handle().clone();
        let thread =
            thread::Builder::new().name("bucket".into()).spawn(move || drop(runtime.block_on(stopped)))?;
        Ok(Self { runtime: handle, running: Some((stop, thread)) })
    }

    /// Unlike Tokio's own, this may be called from a task of another runtime.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let _context = self.runtime.enter();
        futures_lite::future::block_on(tokio::task::unconstrained(future))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
