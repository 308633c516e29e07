//! A shard's journal while it runs: the index in memory, and the records on their way to the disk.
//!
//! An appended record is in the index at once. Only a create, a pause and a stop wait for its write. A command does
//! not, since its agent holds the result until the journal has it.

use dsec_journal::{Index, Record};
use dsec_proto::journal::Body;
use dsec_proto::{Code, Fault, Result};

/// With this much of records and output that cannot be written, new commands are refused.
const MAX_UNWRITTEN_BYTES: u64 = 32 << 20;

/// A number of records, counted from this engine's start.
pub(super) type Position = u64;

#[derive(Debug)]
pub struct Journal {
    pub index: Index,
    unwritten: Vec<Record>,
    written: Position,
    /// Also those of output that waits in memory for room on the disk.
    pub unwritten_bytes: u64,
    /// Why the last write failed.
    failure: Option<Fault>,
}

impl Journal {
    pub(super) fn new(index: Index) -> Self {
        Self { index, unwritten: Vec::new(), written: 0, unwritten_bytes: 0, failure: None }
    }

    /// They stay here until they are reported as written.
    pub fn unwritten(&self) -> &[Record] {
        &self.unwritten
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn check_writable(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn check_room(&self) -> Result<()> {
        if self.unwritten_bytes < MAX_UNWRITTEN_BYTES {
            return Ok(());
        }
        self.check_writable().and(Err(Fault::new(Code::Overloaded, "the node's journal is far behind")))
    }

    /// It fails only for a message that is too long.
    pub(super) fn append(&mut self, body: Body) -> Result<()> {
        let (record, body) = Record::keeping(body)?;
        self.index.apply(&body, record.clone())?;
        self.unwritten_bytes += record.size_bytes();
        self.unwritten.push(record);
        Ok(())
    }

    pub(super) fn end(&self) -> Position {
        self.written + self.unwritten.len() as u64
    }

    /// Whether the records before `position` are written, unless that is still open. After a failure they are still
    /// written when they can be.
    pub(super) fn outcome(&self, position: Position) -> Option<Result<()>> {
        if self.written >= position { Some(Ok(())) } else { self.failure.clone().map(Err) }
    }

    pub(super) fn note_write(&mut self, outcome: Result<usize>) {
        let count = *outcome.as_ref().unwrap_or(&0);
        self.unwritten_bytes -= self.unwritten.drain(..count).map(|record| record.size_bytes()).sum::<u64>();
        self.written += count as u64;
        self.failure = outcome.err();
    }
}
