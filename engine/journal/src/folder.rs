//! ```text
//! <root>/journal/<shards>-<shard>.log        a shard's journal, on a node of that many shards
//!                <shards>-<shard>.mirror     the same bytes again, to repair it with
//!                <shards>-<shard>.*.new      shorter ones that are being written
//!                damaged                     says, by its time, when records were found to be lost
//!                steps/<id>/<n>.command      long commands and output
//!                steps/<id>/<n>.output
//! ```
//!
//! Everything here blocks.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use dsec_proto::SandboxId;
use dsec_proto::journal::Body;

use crate::index::subject;
use crate::{Budget, Damage, Index, Log, Record, Spill};

const COPIES: [&str; 2] = ["log", "mirror"];
const DAMAGED: &str = "damaged";

#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    shards: u16,
}

#[derive(Debug)]
pub struct Recovered {
    pub log: Log,
    pub index: Index,
    pub damage: Damage,
}

impl Folder {
    pub fn new(root: &Path, shards: u16) -> Self {
        Self { path: root.join("journal"), shards }
    }

    /// Gives each shard's journal, and removes the files that none of them knows.
    pub fn recover(&self, budget: Budget) -> io::Result<Vec<Recovered>> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.steps())?;
        self.redistribute()?;
        let recover = |shard| {
            let mut index = Index::new(budget);
            let (mut log, damage) = self.read(&self.log(shard), |body, record| index.apply(body, record))?;
            if damage.lost_bytes > 0 {
                // Or every later recovery would take it for a new loss.
                log = self.draft(shard, &index.records())?;
                self.publish(shard)?;
            }
            Ok(Recovered { log, index, damage })
        };
        let mut journals = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.shards).map(|shard| scope.spawn(move || recover(shard))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("it does not panic"))
                .collect::<io::Result<Vec<_>>>()
        })?;

        if let Ok(marker) = self.path.join(DAMAGED).metadata() {
            let unix_s = marker.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            if marker.modified()?.elapsed().is_ok_and(|age| age > budget.retention) {
                fs::remove_file(self.path.join(DAMAGED))?;
            } else {
                journals.iter_mut().for_each(|journal| journal.index.loss_unix_s = Some(unix_s));
            }
        }
        for entry in fs::read_dir(self.steps())? {
            let id = entry?.file_name().to_string_lossy().parse::<SandboxId>().ok();
            if let Some(id) =
                id.filter(|id| journals[usize::from(id.shard(self.shards))].index.history(*id).is_none())
            {
                self.discard(id, None)?;
            }
        }
        Ok(journals)
    }

    /// Writes a journal that is to replace a shard's, through to the disk.
    pub fn draft(&self, shard: u16, records: &[Record]) -> io::Result<Log> {
        let paths = copies(&self.log(shard)).map(|path| path.with_added_extension("new"));
        let write = |mut log: Log| log.append(records).and_then(|()| log.copies.sync_data()).map(|()| log);
        Log::create(&paths).and_then(write).inspect_err(|_| drop(paths.each_ref().map(fs::remove_file)))
    }

    /// The mirror goes first, so that after a failure the journal is still the old one.
    pub fn publish(&self, shard: u16) -> io::Result<()> {
        let paths = copies(&self.log(shard));
        paths.iter().rev().try_for_each(|path| fs::rename(path.with_added_extension("new"), path))
    }

    /// Makes what was published survive a loss of power.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    pub fn spill(&self, id: SandboxId, spill: Spill) -> PathBuf {
        let kind = if spill.is_output { "output" } else { "command" };
        self.steps().join(format!("{id}/{}.{kind}", spill.step))
    }

    pub fn create_spill(&self, id: SandboxId, spill: Spill) -> io::Result<Log> {
        fs::create_dir_all(self.steps().join(id.to_string()))?;
        Log::create(&[self.spill(id, spill)])
    }

    /// Removes one of a sandbox's files, or all.
    pub fn discard(&self, id: SandboxId, spill: Option<Spill>) -> io::Result<()> {
        let removed = match spill {
            Some(spill) => fs::remove_file(self.spill(id, spill)),
            None => fs::remove_dir_all(self.steps().join(id.to_string())),
        };
        removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    /// Moves the records of a node with another number of shards. A crash leaves some in two files,
    /// which does no harm: nothing is added before this has ended, and a record that comes twice counts once.
    fn redistribute(&self) -> io::Result<()> {
        let wanted: Vec<_> = (0..self.shards).map(|shard| self.log(shard)).collect();
        let files =
            fs::read_dir(&self.path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let is_copy =
            |path: &&PathBuf| path.extension().is_some_and(|it| COPIES.iter().any(|copy| it == *copy));
        let found: BTreeSet<_> =
            files.iter().filter(is_copy).map(|path| path.with_extension("log")).collect();
        if found.len() == wanted.len() && wanted.iter().all(|path| found.contains(path)) {
            return Ok(());
        }

        let mut parts = vec![Vec::new(); wanted.len()];
        for path in &found {
            self.read(path, |body, record| {
                parts[usize::from(subject(body)?.shard(self.shards))].push(record);
                Ok(())
            })?;
        }
        for (shard, records) in (0..).zip(&parts) {
            self.draft(shard, records).and_then(|_| self.publish(shard))?;
        }
        self.sync()?;
        let is_unwanted = |path: &&PathBuf| !wanted.contains(&path.with_extension("log"));
        files.iter().filter(is_copy).filter(is_unwanted).try_for_each(fs::remove_file)?;
        self.sync()
    }

    /// A whole record that this version cannot read is an error, since going on would forget what it says.
    fn read(
        &self,
        path: &Path,
        mut take: impl FnMut(&Body, Record) -> dsec_proto::Result<()>,
    ) -> io::Result<(Log, Damage)> {
        let take =
            |record: Record| record.body().and_then(|body| take(&body, record)).map_err(io::Error::other);
        let (log, damage) = Log::recover(&copies(path), take)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?;
        if damage.lost_bytes > 0 {
            File::create(self.path.join(DAMAGED))?.sync_all()?;
            self.sync()?;
        }
        Ok((log, damage))
    }

    fn log(&self, shard: u16) -> PathBuf {
        self.path.join(format!("{}-{shard}.log", self.shards))
    }

    fn steps(&self) -> PathBuf {
        self.path.join("steps")
    }
}

fn copies(log: &Path) -> [PathBuf; 2] {
    COPIES.map(|extension| log.with_extension(extension))
}
