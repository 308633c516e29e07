//! The index and footer that end a layer's file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{Error, MAX_BYTES, MAX_EXTENTS};
use crate::fields::Fields;

pub(super) const VERSION: u32 = 1;
pub(super) const MAGIC: [u8; 8] = *b"dsecdisk";
const ENTRY_BYTES: usize = 3 * 8 + size_of::<Checksum>();
/// The two ids, the disk's size and the count of entries.
const SUMMARY_BYTES: usize = 2 * size_of::<Id>() + 2 * 8;
/// The hash of entries and summary, the version and the magic.
const SEAL_BYTES: usize = blake3::OUT_LEN + 4 + MAGIC.len();
/// Stands for the file offset of an entry of zeros.
const ZEROS: u64 = u64::MAX;
pub(super) const FOOTER_BYTES: usize = SUMMARY_BYTES + SEAL_BYTES;
pub(super) const MAX_ENTRIES: usize = 2 * MAX_EXTENTS;

/// The most data in one entry, and so the most that is read to verify one byte.
pub(super) const MAX_DATA_BYTES: u64 = 256 << 10;
pub(super) const NO_PARENT: Id = [0; 32];

/// Names the content of a disk at a seal.
pub(super) type Id = [u8; 32];
pub(super) type Checksum = [u8; 16];

#[derive(Debug)]
pub(super) struct Index {
    pub id: Id,
    pub parent: Id,
    pub disk_bytes: u64,
    /// In the disk's order, with no overlap.
    pub entries: Vec<Entry>,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub range: Range<u64>,
    /// The offset in the file, or `None` for zeros.
    pub at: Option<u64>,
    pub checksum: Checksum,
}

pub(super) fn checksum(data: &[u8]) -> Checksum {
    Fields(blake3::hash(data).as_bytes()).take()
}

impl Index {
    pub fn new(parent: Id, disk_bytes: u64, entries: Vec<Entry>) -> Self {
        let mut index = Self { id: [0; 32], parent, disk_bytes, entries };
        index.id = blake3::hash(&index.body()).into();
        index
    }

    /// Ends `file` with this index, at `offset`.
    pub fn write(&self, file: &File, offset: u64) -> Result<(), Error> {
        if self.entries.len() > MAX_ENTRIES {
            return Err(Error::Scattered);
        }
        // An attempt that failed may have left a longer tail.
        file.set_len(offset)?;
        Ok(file.write_all_at(&self.encode(), offset)?)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut tail = self.body();
        tail.extend(blake3::hash(&tail).as_bytes());
        tail.extend(VERSION.to_le_bytes());
        tail.extend(MAGIC);
        tail
    }

    fn body(&self) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.entries.len() * ENTRY_BYTES + FOOTER_BYTES);
        for Entry { range, at, checksum } in &self.entries {
            body.extend([range.start, range.end, at.unwrap_or(ZEROS)].map(u64::to_le_bytes).as_flattened());
            body.extend(checksum);
        }
        body.extend([self.id, self.parent].as_flattened());
        body.extend([self.disk_bytes, self.entries.len() as u64].map(u64::to_le_bytes).as_flattened());
        body
    }

    pub fn read(file: &File) -> Result<Self, Error> {
        let file_bytes = file.metadata()?.len();
        let read_tail = |bytes: usize| {
            let offset = file_bytes.checked_sub(bytes as u64).ok_or(Error::Damaged("it is too short"))?;
            let mut tail = vec![0; bytes];
            file.read_exact_at(&mut tail, offset)?;
            Ok::<_, Error>(tail)
        };

        let footer = read_tail(FOOTER_BYTES)?;
        let mut fields = Fields(&footer);
        let (id, parent, disk_bytes, count) = (fields.take(), fields.take(), fields.u64(), fields.u64());
        let hash: [u8; blake3::OUT_LEN] = fields.take();
        match (fields.u32(), fields.take()) {
            (VERSION, MAGIC) => {}
            (found, MAGIC) => return Err(Error::UnknownVersion(found)),
            _ => return Err(Error::Damaged("it does not end in a layer's footer")),
        }
        let count = usize::try_from(count)
            .ok()
            .filter(|&count| count <= MAX_ENTRIES && (1..=MAX_BYTES).contains(&disk_bytes))
            .ok_or(Error::Damaged("its footer states an impossible size"))?;

        let tail = read_tail(count * ENTRY_BYTES + footer.len())?;
        if blake3::hash(&tail[..tail.len() - SEAL_BYTES]) != hash {
            return Err(Error::Damaged("its index does not match its checksum"));
        }
        let mut fields = Fields(&tail);
        let entries = (0..count).map(|_| Entry {
            range: fields.u64()..fields.u64(),
            at: Some(fields.u64()).filter(|&at| at != ZEROS),
            checksum: fields.take(),
        });
        let index = Self { id, parent, disk_bytes, entries: entries.collect() };
        if !index.fits(file_bytes - tail.len() as u64) {
            return Err(Error::Damaged("its index has an impossible entry"));
        }
        Ok(index)
    }

    fn fits(&self, data_bytes: u64) -> bool {
        let inside = |Entry { range, at, .. }: &Entry| {
            let bytes = range.end.saturating_sub(range.start);
            let stored = |at: u64| bytes <= MAX_DATA_BYTES && at.saturating_add(bytes) <= data_bytes;
            bytes > 0 && range.end <= self.disk_bytes && at.is_none_or(stored)
        };
        self.entries.iter().all(inside) && self.entries.is_sorted_by(|a, b| a.range.end <= b.range.start)
    }
}
