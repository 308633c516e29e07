//! Where the stored bytes of a file belong in it, for plain files and GNU's two current sparse forms.

use std::ops::Range;

use super::header::{self, BLOCK_BYTES, Header};
use super::stream::Stream;
use crate::{Error, Limit};

const BAD_MAP: &str = "a sparse file has an invalid map";

/// The parts of a file that the archive stores, in order. The rest is zeros.
#[derive(Default)]
pub(super) struct FileMap {
    pub size_bytes: u64,
    pub extents: Vec<Range<u64>>,
}

impl FileMap {
    pub fn dense(size_bytes: u64) -> Self {
        Self { size_bytes, extents: std::iter::once(0..size_bytes).collect() }
    }

    /// Reads the map of a type `S` entry: four slots in the header, and 21 in each further block.
    pub fn read_gnu(header: &Header, stored_bytes: u64, stream: &mut Stream) -> Result<Self, Error> {
        const SLOTS_THEN_FLAG: Range<usize> = 386..483;
        const REAL_SIZE: Range<usize> = 483..495;

        let size_bytes = header.number(REAL_SIZE).ok_or_else(|| stream.malformed(BAD_MAP))?;
        let mut map = Self { size_bytes, extents: Vec::new() };
        let mut area = header.0[SLOTS_THEN_FLAG].to_vec();
        loop {
            let (slots, continues) = area.as_chunks::<24>();
            for slot in slots.iter().take_while(|slot| slot[0] != 0) {
                map.push(header::number(&slot[..12]), header::number(&slot[12..]), stream)?;
            }
            if continues[0] == 0 {
                return map.holding(Some(stored_bytes), stream);
            }
            area = stream.block()?.to_vec();
        }
    }

    /// Reads the map of PAX sparse format 1.0: decimal lines, in whole blocks ahead of the data.
    pub fn read_pax(size_bytes: u64, stored_bytes: u64, stream: &mut Stream) -> Result<Self, Error> {
        let mut map = Self { size_bytes, extents: Vec::new() };
        let mut lines = Lines { block: [0; BLOCK_BYTES], read_bytes: 0 };
        let count = lines.next_number(stream)?;
        Limit::SparseExtents.check(count)?;
        for _ in 0..count {
            map.push(Some(lines.next_number(stream)?), Some(lines.next_number(stream)?), stream)?;
        }
        map.holding(stored_bytes.checked_sub(lines.read_bytes.next_multiple_of(BLOCK_BYTES) as u64), stream)
    }

    fn push(&mut self, offset: Option<u64>, length: Option<u64>, stream: &Stream) -> Result<(), Error> {
        let free_from = self.extents.last().map_or(0, |extent| extent.end);
        let extent = offset
            .and_then(|start| Some(start..start.checked_add(length?)?))
            .filter(|extent| free_from <= extent.start && extent.end <= self.size_bytes)
            .ok_or_else(|| stream.malformed(BAD_MAP))?;
        self.extents.push(extent);
        Ok(Limit::SparseExtents.check(self.extents.len())?)
    }

    /// Checks that the extents account for exactly the data that follows.
    fn holding(self, data_bytes: Option<u64>, stream: &Stream) -> Result<Self, Error> {
        let mapped_bytes = self.extents.iter().map(|extent| extent.end - extent.start).sum();
        if data_bytes == Some(mapped_bytes) { Ok(self) } else { Err(stream.malformed(BAD_MAP)) }
    }
}

struct Lines {
    block: [u8; BLOCK_BYTES],
    read_bytes: usize,
}

impl Lines {
    fn next_number(&mut self, stream: &mut Stream) -> Result<u64, Error> {
        let mut number: u64 = 0;
        loop {
            let at = self.read_bytes % BLOCK_BYTES;
            if at == 0 {
                self.block = stream.block()?;
            }
            self.read_bytes += 1;
            number = match self.block[at] {
                b'\n' => return Ok(number),
                digit => char::from(digit)
                    .to_digit(10)
                    .and_then(|digit| number.checked_mul(10)?.checked_add(digit.into()))
                    .ok_or_else(|| stream.malformed(BAD_MAP))?,
            };
        }
    }
}
