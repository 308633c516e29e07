//! Verified random access to a blob.

use std::ops::Range;
use std::path::PathBuf;

use super::index::{Chunk, Index, Sections};
use super::{CHUNK_BYTES, Decoder};
use crate::error::IoResultExt;
use crate::objects::Object;
use crate::{Digest, Error};

/// The most that one read takes from the store, where each may be a request.
const READ_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub struct Blob {
    object: Object,
    path: PathBuf,
    stored_bytes: u64,
    index: Index,
}

impl Blob {
    /// Reads the index and checks it against `digest`. `path` is for messages.
    pub(crate) fn open(object: Object, path: PathBuf, digest: &Digest) -> Result<Self, Error> {
        let stored_bytes = object.size_bytes().during("inspect", &path)?;
        let index = Index::read(&object, stored_bytes, &path)?;
        if index.digest() != *digest {
            return Err(Error::corrupt(&path, "its index does not match its digest"));
        }
        Ok(Self { object, path, stored_bytes, index })
    }

    /// For a caller that does its own reading.
    pub fn into_parts(self) -> (Object, Index) {
        (self.object, self.index)
    }

    pub fn size_bytes(&self) -> u64 {
        self.index.size_bytes
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    pub(crate) fn sections(&self) -> &Sections {
        &self.index.sections
    }

    pub(crate) fn read_range(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.read(range, |_, piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }

    /// Hands the plain bytes of `range` to `sink`, a chunk at a time, each with its offset.
    pub fn read(
        &self,
        range: Range<u64>,
        mut sink: impl FnMut(u64, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut decoder = Decoder::new().during("start decompressing", &self.path)?;
        let starts = (0..).step_by(CHUNK_BYTES);
        let wanted = |start: u64| range.start.max(start)..range.end.min(start + CHUNK_BYTES as u64);
        let mut chunks =
            self.index.chunks.iter().enumerate().zip(starts).filter(|(_, start)| !wanted(*start).is_empty());
        let frame_of = |chunk: &Chunk| chunk.offset..chunk.offset.saturating_add(chunk.stored_bytes.into());
        let (mut buffer, mut buffered) = (Vec::new(), 0..0);
        while let Some(((number, chunk), start)) = chunks.next() {
            let (frame, wanted) = (frame_of(chunk), wanted(start));
            let damaged = || Error::corrupt(&self.path, format_args!("chunk {number} fails its checksum"));
            let fits = |from: u64, end: u64| end <= self.stored_bytes && end - from <= READ_BYTES;
            if !fits(frame.start, frame.end) {
                return Err(damaged());
            }
            if frame.start < buffered.start || frame.end > buffered.end {
                buffered = frame.clone();
                for next in chunks.clone().map(|((_, chunk), _)| frame_of(chunk)) {
                    if next.start != buffered.end || !fits(buffered.start, next.end) {
                        break;
                    }
                    buffered.end = next.end;
                }
                buffer.resize(within(buffered.start, buffered.end), 0);
                self.object.read_exact_at(&mut buffer, buffered.start).during("read", &self.path)?;
            }
            let frame = &buffer[within(buffered.start, frame.start)..within(buffered.start, frame.end)];
            let plain = decoder.decode(&self.index, number, frame).ok_or_else(damaged)?;
            sink(
                wanted.start,
                plain.get(within(start, wanted.start)..within(start, wanted.end)).ok_or_else(damaged)?,
            )?;
        }
        Ok(())
    }
}

fn within(start: u64, offset: u64) -> usize {
    usize::try_from(offset - start).expect("it is inside a buffer")
}
