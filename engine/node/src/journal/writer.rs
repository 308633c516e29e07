//! Group commit, and the upkeep that holds a journal within its budget.
//!
//! One write takes all the records that have gathered. Syncing and rewriting run beside the writes and
//! never hold one up, since a sync can wait seconds behind the sandboxes' own dirty pages.
//! None of it goes through the shard's ring, where it could wait behind the reads of a store that hangs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use dsec_journal::{Copies, Folder, Index, Log, Record, Seal, Use};
use dsec_proto::sheet::Sheet;
use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::Event;
use futures_lite::future;
use tokio::sync::{Mutex, Notify};
use tracing::{error, info, warn};

use super::unwritable;
use crate::runtime::{offload, on_own_thread};
use crate::state::{State, now_unix_s};

/// How long records gather when nobody waits for them.
const GATHERING: Duration = Duration::from_millis(50);
const RETRY_PERIOD: Duration = Duration::from_millis(200);
const UPKEEP_PERIOD: Duration = Duration::from_secs(1);

/// A file is rewritten when it is this much longer than twice what its index holds.
const SLACK_BYTES: u64 = 1 << 20;

/// What each shard of a node last said that its journal holds.
pub type Uses = Arc<std::sync::Mutex<HashMap<u16, Use>>>;

#[derive(Debug)]
pub struct Writer {
    pub folder: Folder,
    shard: u16,
    state: State,
    uses: Uses,
    /// Locked for each write, and for the switch to a rewritten file.
    target: Mutex<Target>,
    file_bytes: Cell<u64>,
    is_unsynced: Cell<bool>,
    /// During a rewrite: what has been written since its copy of the index was taken.
    tail: RefCell<Option<Vec<Record>>>,
    has_records: Notify,
    /// Somebody waits for the next write.
    is_urgent: Notify,
}

#[derive(Debug)]
struct Target {
    copies: Arc<Copies>,
    seal: Seal,
}

impl Writer {
    pub fn new(
        folder: Folder,
        shard: u16,
        Log { copies, seal, length }: Log,
        state: State,
        uses: Uses,
    ) -> Self {
        Self {
            folder,
            shard,
            state,
            uses,
            target: Target { copies: copies.into(), seal }.into(),
            file_bytes: length.into(),
            is_unsynced: false.into(),
            tail: None.into(),
            has_records: Notify::new(),
            is_urgent: Notify::new(),
        }
    }

    pub fn wake(&self, is_urgent: bool) {
        self.has_records.notify_one();
        if is_urgent {
            self.is_urgent.notify_one();
        }
    }

    /// It never resolves.
    pub async fn run(&self) {
        future::or(self.write_batches(), self.keep_up()).await;
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        let machine = self.state.read();
        let (journal, size) = (machine.journal(), machine.journal().index.size());
        let help = "What the journal retains, against journal.size_mb and journal.output_size_mb.";
        let retained = sheet.gauge("dsec_journal_bytes", help);
        retained.add(&[("part", "records")], size.record_bytes as f64);
        retained.add(&[("part", "keys")], journal.index.stub_bytes() as f64);
        retained.add(&[("part", "output")], size.spilled_bytes as f64);
        sheet
            .gauge("dsec_journal_file_bytes", "The files of records, with those not yet compacted away.")
            .add(&[], self.file_bytes.get() as f64);
        sheet
            .gauge("dsec_journal_unwritten_bytes", "Records that wait to be written.")
            .add(&[], journal.unwritten_bytes as f64);
        sheet.counter("dsec_journal_records_total", "Records written.").add(&[], journal.written() as f64);
        sheet
            .gauge("dsec_journal_failing", "Shards whose last write to the journal failed.")
            .add(&[], self.is_failing().into());
    }

    fn is_failing(&self) -> bool {
        self.state.read().journal().check_writable().is_err()
    }

    fn unwritten(&self) -> usize {
        self.state.read().journal().unwritten().len()
    }

    async fn write_batches(&self) {
        let timer = self.state.timer();
        loop {
            self.has_records.notified().await;
            if self.unwritten() > 0 {
                timer.before(timer.now() + GATHERING, self.is_urgent.notified()).await;
            }
            while let Err(error) = async { self.write(&*self.target.lock().await).await }.await {
                if !self.is_failing() {
                    error!(%error, "cannot write the journal; creates fail until it can be");
                }
                self.state.send(Event::Written(Err(unwritable(&error))));
                timer.sleep(RETRY_PERIOD).await;
            }
        }
    }

    /// A failed write leaves the file's length as it was, so the next covers what was torn.
    async fn write(&self, target: &Target) -> io::Result<()> {
        let (count, bytes) = (self.unwritten(), target.seal.wrap(self.state.read().journal().unwritten()));
        if count == 0 {
            return Ok(());
        }
        let (copies, offset) = (target.copies.clone(), self.file_bytes.get());
        let length =
            offload(move || copies.write_all_at(&bytes, offset).map(|()| bytes.len() as u64)).await?;
        self.file_bytes.set(offset + length);
        self.is_unsynced.set(true);
        if let Some(tail) = &mut *self.tail.borrow_mut() {
            tail.extend_from_slice(&self.state.read().journal().unwritten()[..count]);
        }
        if self.is_failing() {
            info!("the journal can be written again");
        }
        self.state.send(Event::Written(Ok(count)));
        Ok(())
    }

    async fn keep_up(&self) {
        loop {
            self.state.timer().sleep(UPKEEP_PERIOD).await;
            self.state.journal_mut().index.expire(now_unix_s());
            self.share_budget();
            let kept = |index: &Index| {
                index.size().record_bytes + index.stub_bytes() + index.placements.size_bytes()
            };
            let kept_bytes = kept(&self.state.index());
            let mut outcome = self.sync().await.and(self.discard().await);
            if self.file_bytes.get() > 2 * kept_bytes + SLACK_BYTES && !self.is_failing() {
                outcome = outcome.and(self.rewrite().await);
                self.tail.take();
            }
            if let Err(fault) = outcome {
                warn!(%fault, "cannot tend the journal");
                self.state.timer().sleep(10 * UPKEEP_PERIOD).await;
            }
        }
    }

    fn share_budget(&self) {
        let (index, mut uses) =
            (&mut self.state.journal_mut().index, self.uses.lock().expect("a panic ends the process"));
        index.share_with(uses.iter().filter(|(shard, _)| **shard != self.shard).map(|(_, used)| *used).sum());
        uses.insert(self.shard, index.own_use());
    }

    async fn sync(&self) -> Result<()> {
        if !self.is_unsynced.take() {
            return Ok(());
        }
        let copies = self.target.lock().await.copies.clone();
        on_own_thread(move || copies.sync_data().map_err(|error| unwritable(&error))).await
    }

    async fn discard(&self) -> Result<()> {
        let (folder, discarded) = (self.folder.clone(), self.state.journal_mut().index.take_discarded());
        if discarded.is_empty() {
            return Ok(());
        }
        let discard = move || {
            discarded.into_iter().map(|(id, spill)| folder.discard(id, spill)).fold(Ok(()), io::Result::and)
        };
        on_own_thread(move || discard().map_err(Fault::internal)).await
    }

    /// Replaces the file with one that has only what the index still holds.
    async fn rewrite(&self) -> Result<()> {
        // The copy has the effect of the records that are still unwritten, so the tail begins after those.
        let between_writes = self.target.lock().await;
        let (records, unwritten) = (self.state.index().records(), self.unwritten());
        self.tail.replace(Some(Vec::new()));
        drop(between_writes);
        let (folder, shard) = (self.folder.clone(), self.shard);
        let mut draft =
            on_own_thread(move || folder.draft(shard, &records).map_err(|error| unwritable(&error))).await?;

        let mut target = self.target.lock().await;
        self.write(&target).await.map_err(|error| unwritable(&error))?;
        let (folder, tail) = (self.folder.clone(), self.tail.take().unwrap_or_default());
        let switch =
            move || draft.append(&tail[unwritten..]).and_then(|()| folder.publish(shard)).map(|()| draft);
        let Log { copies, seal, length } = offload(switch).await.map_err(|error| unwritable(&error))?;
        *target = Target { copies: copies.into(), seal };
        self.file_bytes.set(length);
        drop(target);

        self.is_unsynced.set(true);
        self.sync().await?;
        let folder = self.folder.clone();
        on_own_thread(move || folder.sync().map_err(|error| unwritable(&error))).await
    }
}
