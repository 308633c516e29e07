//! Where a sandbox came from, and its checkpoints, rollbacks and moves.

use std::collections::BTreeMap;

use dsec_proto::journal::Marked;
use dsec_proto::message::MarkKind;

use crate::Record;

/// Past this, the oldest is forgotten that is neither the first nor a checkpoint which is still held.
const MAX_MARKS: usize = 16_384;

#[derive(Debug, Default)]
pub struct Marks {
    /// Each with whether it has a manifest.
    all: BTreeMap<u64, (Record, bool)>,
}

impl Marks {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Marked> {
        self.records().map(Record::read)
    }

    /// Those of the checkpoints that the sandbox still holds.
    pub fn held(&self) -> impl Iterator<Item = Marked> {
        self.all.values().filter(|(_, is_held)| *is_held).map(|(record, _)| record.read())
    }

    pub fn get(&self, number: u64) -> Option<Marked> {
        self.all.get(&number).map(|(record, _)| record.read())
    }

    /// The rollback or move that has begun, and is not over.
    pub fn pending(&self) -> Option<Marked> {
        self.iter().next_back().filter(|marked| marked.is_pending)
    }

    /// The checkpoint that the sandbox has last taken, or been made from or brought back to.
    pub fn last_checkpoint(&self) -> Option<String> {
        self.iter()
            .rev()
            .filter(|it| it.mark.kind != MarkKind::Move)
            .find_map(|marked| marked.mark.checkpoint)
    }

    pub fn next_number(&self) -> u64 {
        self.all.last_key_value().map_or(0, |(number, _)| number + 1)
    }

    pub(crate) fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.all.values().map(|(record, _)| record)
    }

    /// Gives the record that has made way for it.
    pub(crate) fn insert(&mut self, marked: &Marked, record: Record) -> Option<Record> {
        let replaced = self.all.insert(marked.number, (record, marked.manifest.is_some()));
        let oldest = || self.all.iter().skip(1).find(|(_, (_, is_held))| !is_held).map(|(number, _)| *number);
        let oldest = (self.all.len() > MAX_MARKS).then(oldest).flatten();
        replaced.or_else(|| self.all.remove(&oldest?)).map(|(record, _)| record)
    }
}
