//! Reads parts of a layer as a stream.

use std::io::{self, Read};
use std::ops::Range;

use crate::Error;
use crate::blob::Blob;

/// A whole number of chunks, so that none is decompressed twice.
const WINDOW_BYTES: u64 = 1 << 20;

/// Keeps what it read last, as neighbouring small files share chunks.
pub(crate) struct Window<'a> {
    blob: &'a Blob,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    pub fn new(blob: &'a Blob) -> Self {
        Self { blob, start: 0, bytes: Vec::new() }
    }

    /// The start of `range`, which must lie inside the layer: at least one byte, unless it is empty.
    pub fn start_of(&mut self, range: &Range<u64>) -> Result<&[u8], Error> {
        if range.is_empty() {
            return Ok(&[]);
        }
        let start = range.start - range.start % WINDOW_BYTES;
        if start != self.start || self.bytes.is_empty() {
            self.bytes = self.blob.read_range(start..self.blob.size_bytes().min(start + WINDOW_BYTES))?;
            self.start = start;
        }
        let within =
            |offset: u64| usize::try_from(offset - start).unwrap_or(usize::MAX).min(self.bytes.len());
        Ok(&self.bytes[within(range.start)..within(range.end)])
    }

    pub fn into_reader(self, range: Range<u64>) -> impl Read + 'a {
        Reader { window: self, range }
    }
}

struct Reader<'a> {
    window: Window<'a>,
    range: Range<u64>,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.window.start_of(&self.range).map_err(io::Error::other)?.read(buffer)?;
        self.range.start += length as u64;
        Ok(length)
    }
}
