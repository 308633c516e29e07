//! ```text
//! <root>/journal/<shards>-<shard>.log        a shard's journal, on a node of that many shards
//!                <shards>-<shard>.new        a shorter one that is being written
//!                steps/<id>/<n>.command      long commands and output
//!                steps/<id>/<n>.output
//! ```
//!
//! Everything here blocks.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use dsec_proto::SandboxId;
use dsec_proto::journal::Body;

use crate::index::subject;
use crate::{Budget, Index, Log, Record, Spill};

#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
    shards: u16,
}

#[derive(Debug)]
pub struct Recovered {
    pub log: Log,
    pub index: Index,
    /// What was torn or damaged, and is lost.
    pub damaged_bytes: u64,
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
            let (log, damaged_bytes) = read(&self.log(shard), |body, record| index.apply(body, record))?;
            Ok(Recovered { log, index, damaged_bytes })
        };
        let journals = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..self.shards).map(|shard| scope.spawn(move || recover(shard))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("it does not panic"))
                .collect::<io::Result<Vec<_>>>()
        })?;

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
        let path = self.log(shard).with_extension("new");
        let write = |mut log: Log| log.append(records).and_then(|()| log.file.sync_data()).map(|()| log);
        Log::create(&path).and_then(write).inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub fn publish(&self, shard: u16) -> io::Result<()> {
        fs::rename(self.log(shard).with_extension("new"), self.log(shard))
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
        Log::create(&self.spill(id, spill))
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
        let mut found =
            fs::read_dir(&self.path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        found.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
        if found.len() == wanted.len() && wanted.iter().all(|path| found.contains(path)) {
            return Ok(());
        }

        let mut parts = vec![Vec::new(); wanted.len()];
        for path in &found {
            read(path, |body, record| {
                parts[usize::from(subject(body)?.shard(self.shards))].push(record);
                Ok(())
            })?;
        }
        for (shard, records) in (0..).zip(&parts) {
            self.draft(shard, records).and_then(|_| self.publish(shard))?;
        }
        self.sync()?;
        found.iter().filter(|path| !wanted.contains(path)).try_for_each(fs::remove_file)?;
        self.sync()
    }

    fn log(&self, shard: u16) -> PathBuf {
        self.path.join(format!("{}-{shard}.log", self.shards))
    }

    fn steps(&self) -> PathBuf {
        self.path.join("steps")
    }
}

/// A whole record that this version cannot read is an error, since going on would forget what it says.
fn read(
    path: &Path,
    mut take: impl FnMut(&Body, Record) -> dsec_proto::Result<()>,
) -> io::Result<(Log, u64)> {
    Log::recover(path, |record| record.body().and_then(|body| take(&body, record)).map_err(io::Error::other))
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}
