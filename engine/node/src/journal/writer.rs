//! Group commit, and the chores that keep a journal within its budget.
//!
//! One write takes all the records that have gathered. Syncing and rewriting run beside the writes and
//! never hold one up, since a sync can wait seconds behind the sandboxes' own dirty pages.
//! None of it goes through the shard's ring, where it could wait behind the reads of a store that hangs.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use dsec_journal::{Log, Record, Seal};
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::sync::Mutex;
use tracing::{error, info, warn};

use super::{now_unix_s, unwritable};
use crate::runtime::{offload, on_own_thread};
use crate::shard::Shard;

/// How long records gather when nobody waits for them.
const GATHERING: Duration = Duration::from_millis(50);
const RETRY_PERIOD: Duration = Duration::from_millis(200);
const CHORE_PERIOD: Duration = Duration::from_secs(1);

/// A file is rewritten when it is this much longer than twice what its book holds.
const SLACK_BYTES: u64 = 1 << 20;

struct Writer<'a> {
    shard: &'a Shard,
    /// Locked for each write, and for the switch to a rewritten file.
    target: Mutex<Target>,
    is_unsynced: Cell<bool>,
    /// During a rewrite: what has been written since its copy of the book was taken.
    tail: RefCell<Option<Vec<Record>>>,
}

struct Target {
    file: Arc<File>,
    seal: Seal,
    length: u64,
}

/// Writes the shard's journal, for ever.
pub async fn run(shard: &Shard, log: Log) {
    shard.ledger.progress.send_modify(|progress| progress.file_bytes = log.length);
    let writer =
        Writer { shard, target: Target::from(log).into(), is_unsynced: false.into(), tail: None.into() };
    future::or(writer.write_batches(), writer.do_chores()).await;
}

impl Writer<'_> {
    async fn write_batches(&self) {
        let Shard { ledger, timer, .. } = self.shard;
        loop {
            ledger.filled.notified().await;
            if !ledger.queue.borrow().records.is_empty() {
                timer.before(timer.now() + GATHERING, ledger.urged.notified()).await;
            }
            while let Err(error) = async { self.write(&mut *self.target.lock().await).await }.await {
                if ledger.check_writable().is_ok() {
                    error!(%error, "cannot write the journal; creates fail until it can be");
                }
                ledger.progress.send_modify(|progress| progress.failure = Some(unwritable(&error)));
                timer.sleep(RETRY_PERIOD).await;
            }
        }
    }

    /// Records stay in the queue until they are written.
    async fn write(&self, target: &mut Target) -> io::Result<()> {
        let ledger = &self.shard.ledger;
        let (count, bytes) = {
            let queue = ledger.queue.borrow();
            (queue.records.len(), target.seal.wrap(&queue.records))
        };
        let (file, offset) = (target.file.clone(), target.length);
        target.length +=
            offload(move || file.write_all_at(&bytes, offset).map(|()| bytes.len() as u64)).await?;
        self.is_unsynced.update(|is_unsynced| is_unsynced || count > 0);

        let queue = &mut *ledger.queue.borrow_mut();
        queue.unwritten_bytes -= queue.records[..count].iter().map(Record::size_bytes).sum::<u64>();
        let written = queue.records.drain(..count);
        if let Some(tail) = &mut *self.tail.borrow_mut() {
            tail.extend(written);
        }
        ledger.progress.send_modify(|progress| {
            progress.written += count as u64;
            progress.file_bytes = target.length;
            if progress.failure.take().is_some() {
                info!("the journal can be written again");
            }
        });
        Ok(())
    }

    async fn do_chores(&self) {
        let Shard { ledger, timer, .. } = self.shard;
        loop {
            timer.sleep(CHORE_PERIOD).await;
            ledger.book.borrow_mut().expire(now_unix_s());
            let health = ledger.health();
            let kept_bytes = health.size.record_bytes + ledger.book().placements.size_bytes();
            let is_long = health.file_bytes > 2 * kept_bytes + SLACK_BYTES;
            let mut outcome = self.sync().await.and(self.discard().await);
            if is_long && !health.is_failing {
                outcome = outcome.and(self.rewrite().await);
                self.tail.take();
            }
            if let Err(fault) = outcome {
                warn!(%fault, "cannot tend the journal");
                timer.sleep(10 * CHORE_PERIOD).await;
            }
        }
    }

    async fn sync(&self) -> Result<()> {
        if !self.is_unsynced.take() {
            return Ok(());
        }
        let file = self.target.lock().await.file.clone();
        on_own_thread(move || file.sync_data().map_err(|error| unwritable(&error))).await
    }

    async fn discard(&self) -> Result<()> {
        let ledger = &self.shard.ledger;
        let (folder, discarded) = (ledger.folder.clone(), ledger.book.borrow_mut().take_discarded());
        if discarded.is_empty() {
            return Ok(());
        }
        let discard = move || {
            discarded.into_iter().map(|(id, spill)| folder.discard(id, spill)).fold(Ok(()), io::Result::and)
        };
        on_own_thread(move || discard().map_err(Fault::internal)).await
    }

    /// Replaces the file with one that has only what the book still holds.
    async fn rewrite(&self) -> Result<()> {
        let (ledger, index) = (&self.shard.ledger, self.shard.index);
        // The copy has the effect of the records that are still queued, so the tail begins after those.
        let turn = self.target.lock().await;
        let (records, queued) = (ledger.book().records(), ledger.queue.borrow().records.len());
        self.tail.replace(Some(Vec::new()));
        drop(turn);
        let folder = ledger.folder.clone();
        let mut draft =
            on_own_thread(move || folder.draft(index, &records).map_err(|error| unwritable(&error))).await?;

        let mut target = self.target.lock().await;
        self.write(&mut target).await.map_err(|error| unwritable(&error))?;
        let (folder, tail) = (ledger.folder.clone(), self.tail.take().unwrap_or_default());
        let switch =
            move || draft.append(&tail[queued..]).and_then(|()| folder.publish(index)).map(|()| draft);
        *target = offload(switch).await.map_err(|error| unwritable(&error))?.into();
        ledger.progress.send_modify(|progress| progress.file_bytes = target.length);
        drop(target);

        self.is_unsynced.set(true);
        self.sync().await?;
        let folder = ledger.folder.clone();
        on_own_thread(move || folder.sync().map_err(|error| unwritable(&error))).await
    }
}

impl From<Log> for Target {
    fn from(Log { file, seal, length }: Log) -> Self {
        Self { file: Arc::new(file), seal, length }
    }
}
