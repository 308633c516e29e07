//! Where a cluster has made the sandboxes of keys, as far as this shard is their home.

use std::collections::{BTreeMap, HashMap};

use dsec_proto::message::Placed;

use crate::{KeyHashes, Record};

/// On each shard. The oldest makes room.
const MAX_PLACEMENTS: usize = 65_536;

#[derive(Debug, Default)]
pub struct Placements {
    /// With its node and its number in `in_order`.
    by_key: HashMap<String, (u32, u64)>,
    hashes: KeyHashes,
    in_order: BTreeMap<u64, Record>,
    size_bytes: u64,
}

impl Placements {
    pub fn node_of(&self, key: &str) -> Option<u32> {
        self.by_key.get(key).map(|(node, _)| *node)
    }

    pub(crate) fn has_hash(&self, hash: u64) -> bool {
        self.hashes.contains(hash)
    }

    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub(crate) fn apply(&mut self, placed: &Placed, record: Record) {
        self.forget(&placed.key);
        let Some(node) = placed.node else { return };
        let number = self.in_order.last_key_value().map_or(0, |(number, _)| number + 1);
        self.by_key.insert(placed.key.clone(), (node, number));
        self.hashes.add(&placed.key);
        self.size_bytes += record.size_bytes();
        self.in_order.insert(number, record);
        if self.in_order.len() > MAX_PLACEMENTS {
            self.oldest().into_iter().for_each(|oldest| self.forget(&oldest.key));
        }
    }

    pub(crate) fn expire(&mut self, oldest_kept_unix_s: f64) {
        while let Some(oldest) = self.oldest().filter(|oldest| oldest.unix_s < oldest_kept_unix_s) {
            self.forget(&oldest.key);
        }
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        self.in_order.values()
    }

    fn oldest(&self) -> Option<Placed> {
        self.records().next().map(Record::read)
    }

    fn forget(&mut self, key: &str) {
        if let Some((_, number)) = self.by_key.remove(key) {
            self.hashes.remove(key);
            self.size_bytes -= self.in_order.remove(&number).as_ref().map_or(0, Record::size_bytes);
        }
    }
}
