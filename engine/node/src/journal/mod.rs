//! A shard's journal while it runs: the book in memory, and the records on their way to the disk.
//!
//! An appended record is in the book at once. Only a create, a pause and a stop wait for its write.
//! A command does not, since its agent holds the result until the journal has it.

mod commit;
mod config;
pub mod spill;

use std::cell::{Ref, RefCell};
use std::time::UNIX_EPOCH;

use dsec_journal::{Book, Folder, Record, Size};
use dsec_proto::message::Rested;
use dsec_proto::{Body, Code, Fault, Result, SandboxId};
use tokio::sync::{Notify, watch};

pub use commit::run;
pub use config::Config;

/// With this much of records and output that cannot be written, new commands are refused.
const MAX_UNWRITTEN_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub struct Ledger {
    pub folder: Folder,
    book: RefCell<Book>,
    queue: RefCell<Queue>,
    /// A record was appended.
    filled: Notify,
    /// Somebody waits for the next write.
    urged: Notify,
    progress: watch::Sender<Progress>,
}

#[derive(Debug, Default)]
struct Queue {
    records: Vec<Record>,
    appended: u64,
    unwritten_bytes: u64,
}

#[derive(Debug, Default)]
struct Progress {
    /// How many of the appended records are in the file.
    written: u64,
    file_bytes: u64,
    /// Why the last write failed.
    failure: Option<Fault>,
}

#[derive(Clone, Copy, Debug)]
pub struct Health {
    /// What the book holds.
    pub size: Size,
    pub file_bytes: u64,
    pub records_written: u64,
    pub unwritten_bytes: u64,
    pub is_failing: bool,
}

impl Ledger {
    pub fn new(folder: Folder, book: Book) -> Self {
        Self {
            folder,
            book: book.into(),
            queue: RefCell::default(),
            filled: Notify::new(),
            urged: Notify::new(),
            progress: watch::Sender::default(),
        }
    }

    pub fn book(&self) -> Ref<'_, Book> {
        self.book.borrow()
    }

    /// It fails only for a message that is too long.
    pub fn append(&self, body: impl Into<Body>) -> Result<()> {
        let (record, body) = Record::keeping(body.into())?;
        self.book.borrow_mut().apply(&body, record.clone())?;
        let queue = &mut *self.queue.borrow_mut();
        queue.appended += 1;
        queue.unwritten_bytes += record.size_bytes();
        queue.records.push(record);
        self.filled.notify_one();
        Ok(())
    }

    /// Writes all that has been appended, now. After a failure it is still written when it can be.
    pub async fn commit(&self) -> Result<()> {
        let appended = self.queue.borrow().appended;
        if self.progress.borrow().written >= appended {
            return Ok(());
        }
        self.urged.notify_one();
        let mut progress = self.progress.subscribe();
        let is_settled = |progress: &Progress| progress.written >= appended || progress.failure.is_some();
        let progress = progress.wait_for(is_settled).await.map_err(Fault::internal)?;
        progress.failure.clone().filter(|_| progress.written < appended).map_or(Ok(()), Err)
    }

    /// Waits until all that has been appended is written, however long that takes.
    pub async fn written(&self) {
        let appended = self.queue.borrow().appended;
        let _ = self.progress.subscribe().wait_for(|progress| progress.written >= appended).await;
    }

    /// Records that a sandbox is paused since this time or, with none, that it has resumed.
    pub async fn note_pause(&self, id: SandboxId, paused_unix_s: Option<f64>) -> Result<()> {
        self.append(Rested { sandbox: id.to_string(), paused_unix_s })?;
        self.commit().await
    }

    /// Counts output that is kept in memory, for as long as `wait` takes. It must be awaited to its end.
    pub async fn holding<T>(&self, bytes: u64, wait: impl Future<Output = T>) -> T {
        self.queue.borrow_mut().unwritten_bytes += bytes;
        let value = wait.await;
        self.queue.borrow_mut().unwritten_bytes -= bytes;
        value
    }

    pub fn check_writable(&self) -> Result<()> {
        self.progress.borrow().failure.clone().map_or(Ok(()), Err)
    }

    pub fn check_room(&self) -> Result<()> {
        if self.queue.borrow().unwritten_bytes < MAX_UNWRITTEN_BYTES {
            return Ok(());
        }
        self.check_writable().and(Err(Fault::new(Code::Overloaded, "the node's journal is far behind")))
    }

    pub fn health(&self) -> Health {
        let progress = self.progress.borrow();
        Health {
            size: self.book().size(),
            file_bytes: progress.file_bytes,
            records_written: progress.written,
            unwritten_bytes: self.queue.borrow().unwritten_bytes,
            is_failing: progress.failure.is_some(),
        }
    }
}

pub fn now_unix_s() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn unwritable(error: &std::io::Error) -> Fault {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    let code =
        if matches!(error.kind(), StorageFull | QuotaExceeded) { Code::DiskFull } else { Code::Unavailable };
    Fault::new(code, format!("the node cannot write its journal: {error}"))
}
