//! A sparse file, in EROFS's chunked layout: a table after the inode has the block of each chunk, or says that it is a
//! hole. A chunk with any data in it is stored whole.

use std::ops::Range;

use super::BLOCK_BYTES;

const ENTRY_BYTES: usize = size_of::<u32>();
const HOLE: u32 = u32::MAX;

/// A chunk is 2 to the power of this many blocks at most.
const MAX_SHIFT: u32 = 31;
const MAX_CHUNKS: u64 = 1 << 20;

/// A table is fetched before every mount, and stored zeros only when they are read.
const COST_OF_AN_ENTRY: u64 = 1024;
/// Fewer zeros than this are simply stored.
const MIN_SAVED_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) struct Holes {
    pub(super) shift: u32,
    /// For each chunk. Those that are stored follow each other in the layer.
    is_stored: Box<[bool]>,
}

impl Holes {
    /// For a file that has data only at `extents`, which are in order. `None` if it is better stored whole.
    pub fn plan(size_bytes: u64, extents: &[Range<u64>]) -> Option<Self> {
        let data_bytes: u64 = extents.iter().map(|extent| extent.end - extent.start).sum();
        let most = size_bytes.checked_sub(MIN_SAVED_BYTES).filter(|most| data_bytes < *most)?;
        let cost = |shift| {
            let chunks =
                Some(size_bytes.div_ceil(chunk_bytes(shift))).filter(|chunks| *chunks <= MAX_CHUNKS)?;
            let stored: u64 = stored_runs(extents, shift).map(|run| run.end - run.start).sum();
            Some((
                stored.saturating_mul(chunk_bytes(shift)).saturating_add(chunks * COST_OF_AN_ENTRY),
                shift,
                chunks,
            ))
        };
        let (_, shift, chunks) = (0..=MAX_SHIFT).filter_map(cost).min().filter(|(cost, ..)| *cost < most)?;
        let mut is_stored = vec![false; usize::try_from(chunks).ok()?];
        for chunk in stored_runs(extents, shift).flatten() {
            is_stored[usize::try_from(chunk).ok()?] = true;
        }
        Some(Self { shift, is_stored: is_stored.into() })
    }

    /// The parts of the file that are stored, in order.
    pub fn stored(&self, size_bytes: u64) -> impl Iterator<Item = Range<u64>> {
        let starts = (0..).zip(&self.is_stored).filter(|(_, is_stored)| **is_stored);
        let bytes = chunk_bytes(self.shift);
        starts.map(move |(chunk, _)| chunk * bytes..size_bytes.min((chunk * bytes).saturating_add(bytes)))
    }

    pub fn stored_bytes(&self, size_bytes: u64) -> u64 {
        self.stored(size_bytes).map(|part| part.end - part.start).sum()
    }

    pub fn table_bytes(&self) -> usize {
        self.is_stored.len() * ENTRY_BYTES
    }

    pub(super) fn table(&self, first_block: u32) -> impl Iterator<Item = u8> {
        let mut blocks = (first_block..).step_by(1 << self.shift);
        let entry = move |is_stored: &bool| is_stored.then(|| blocks.next()).flatten().unwrap_or(HOLE);
        self.is_stored.iter().map(entry).flat_map(u32::to_le_bytes)
    }

    /// Also gives the first block.
    pub(super) fn read(shift: u32, size_bytes: u64, table: &[u8]) -> Option<(Self, u32)> {
        let chunks = size_bytes.div_ceil(chunk_bytes(Some(shift).filter(|shift| *shift <= MAX_SHIFT)?));
        let entries = table.as_chunks::<ENTRY_BYTES>().0.get(..usize::try_from(chunks).ok()?)?;
        let blocks = entries.iter().copied().map(u32::from_le_bytes);
        let is_stored = blocks.clone().map(|block| block != HOLE).collect();
        Some((Self { shift, is_stored }, blocks.min().filter(|block| *block != HOLE).unwrap_or(0)))
    }
}

fn chunk_bytes(shift: u32) -> u64 {
    (BLOCK_BYTES as u64) << shift
}

/// The chunks that `extents` touch, each once.
fn stored_runs(extents: &[Range<u64>], shift: u32) -> impl Iterator<Item = Range<u64>> {
    let mut end = 0;
    extents.iter().filter(|extent| !extent.is_empty()).map(move |extent| {
        let start = (extent.start / chunk_bytes(shift)).max(end);
        end = extent.end.div_ceil(chunk_bytes(shift));
        start..end
    })
}
