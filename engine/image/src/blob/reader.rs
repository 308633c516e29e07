//! Verified random access to a blob.

use std::ops::Range;
use std::path::PathBuf;

use super::index::{Index, Sections};
use super::{CHUNK_BYTES, Decoder};
use crate::error::IoResultExt;
use crate::objects::Object;
use crate::{Digest, Error};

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
        let mut frame = vec![0; zstd::zstd_safe::compress_bound(CHUNK_BYTES)];
        let starts = (0..).step_by(CHUNK_BYTES);
        for ((number, chunk), start) in self.index.chunks.iter().enumerate().zip(starts) {
            let wanted = range.start.max(start)..range.end.min(start + CHUNK_BYTES as u64);
            if wanted.is_empty() {
                continue;
            }
            let damaged = || Error::corrupt(&self.path, format_args!("chunk {number} fails its checksum"));
            let in_file = chunk.offset.saturating_add(chunk.stored_bytes.into()) <= self.stored_bytes;
            let frame =
                frame.get_mut(..chunk.stored_bytes as usize).filter(|_| in_file).ok_or_else(damaged)?;
            self.object.read_exact_at(frame, chunk.offset).during("read", &self.path)?;
            let plain = decoder.decode(&self.index, number, frame).ok_or_else(damaged)?;
            let within = |offset| usize::try_from(offset - start).expect("it is inside a chunk");
            sink(wanted.start, plain.get(within(wanted.start)..within(wanted.end)).ok_or_else(damaged)?)?;
        }
        Ok(())
    }
}
