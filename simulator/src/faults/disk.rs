//! The journal's file, as the real bytes that the real recovery reads.

use std::io;
use std::time::Duration;

use dsec_journal::{Budget, Index, Record, Seal, Size};
use fastrand::Rng;

#[derive(Debug)]
pub struct Disk {
    seal: Seal,
    bytes: Vec<u8>,
    /// Up to the end of the last write that succeeded. A torn one may lie beyond.
    length: usize,
    pub is_full: bool,
}

impl Disk {
    pub fn new(rng: &mut Rng) -> Self {
        let seal = Seal::with_key(std::array::from_fn(|_| rng.u8(..)));
        Self { bytes: seal.header(), length: seal.header().len(), seal, is_full: false }
    }

    pub fn write(&mut self, records: &[Record]) {
        self.length += self.put(&self.seal.wrap(records));
    }

    /// Writes only a part, which may have whole records in it.
    pub fn tear(&mut self, records: &[Record], rng: &mut Rng) {
        let bytes = self.seal.wrap(records);
        self.put(&bytes[..rng.usize(..=bytes.len())]);
    }

    pub fn compact(&mut self, index: &Index) {
        self.bytes = self.seal.header();
        self.length = self.bytes.len();
        self.write(&index.records());
    }

    /// Also gives whether its tail was torn.
    pub fn recover(&mut self) -> (Index, bool) {
        let size = Size { record_bytes: u64::MAX, spilled_bytes: u64::MAX };
        let mut index = Index::new(Budget { size, retention: Duration::MAX });
        let apply = |record: Record| {
            record.body().and_then(|body| index.apply(&body, record)).map_err(io::Error::other)
        };
        let scan =
            dsec_journal::scan(&self.bytes, apply).expect("its header is whole, and its records are ours");
        self.length = scan.length;
        self.bytes.truncate(scan.length);
        (index, scan.damaged_bytes > 0)
    }

    fn put(&mut self, bytes: &[u8]) -> usize {
        let end = self.length + bytes.len();
        self.bytes.resize(self.bytes.len().max(end), 0);
        self.bytes[self.length..end].copy_from_slice(bytes);
        bytes.len()
    }
}
