//! Cuts a stream of plain bytes into a blob.

use std::fs::File;
use std::io::Write;
use std::mem;
use std::path::Path;

use super::CHUNK_BYTES;
use super::compressors::{Compressed, Compressors};
use super::index::{Chunk, Index, Sections};
use crate::error::IoResultExt;
use crate::{Error, Layer};

pub(crate) struct BlobWriter<'a> {
    file: &'a File,
    path: &'a Path,
    compressors: Compressors,
    /// Chunk 0 is held back until [`Self::finish`]. Empty until it is complete.
    first_chunk: Vec<u8>,
    open_chunk: Vec<u8>,
    /// In the order of the file.
    stored: Vec<Chunk>,
    plain_bytes: u64,
    stored_bytes: u64,
}

impl<'a> BlobWriter<'a> {
    pub fn new(file: &'a File, path: &'a Path) -> Result<Self, Error> {
        Ok(Self {
            file,
            path,
            compressors: Compressors::start().during("start compressing", path)?,
            first_chunk: Vec::new(),
            open_chunk: Vec::with_capacity(CHUNK_BYTES),
            stored: Vec::new(),
            plain_bytes: 0,
            stored_bytes: 0,
        })
    }

    /// How many plain bytes have been written.
    pub fn position(&self) -> u64 {
        self.plain_bytes
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.plain_bytes += bytes.len() as u64;
        let mut rest = bytes;
        while let Some((filling, later)) = rest.split_at_checked(CHUNK_BYTES - self.open_chunk.len()) {
            self.open_chunk.extend_from_slice(filling);
            self.close_chunk()?;
            rest = later;
        }
        self.open_chunk.extend_from_slice(rest);
        Ok(())
    }

    /// Writes zeros up to `position`, which is at most 4 KiB ahead.
    pub fn pad_to(&mut self, position: u64) -> Result<(), Error> {
        const ZEROS: &[u8] = &[0; 4096];
        self.write(&ZEROS[..usize::try_from(position - self.plain_bytes).expect("padding is short")])
    }

    pub fn align(&mut self, alignment: usize) -> Result<(), Error> {
        self.pad_to(self.plain_bytes.next_multiple_of(alignment as u64))
    }

    /// Completes the blob. `head` gets a hash of all that was written, and returns bytes to put over its start.
    pub fn finish(
        mut self,
        sections: Sections,
        head: impl FnOnce(blake3::Hash) -> Vec<u8>,
    ) -> Result<Layer, Error> {
        if !self.open_chunk.is_empty() {
            self.close_chunk()?;
        }
        self.drain()?;

        let mut first_chunk = mem::take(&mut self.first_chunk);
        let mut content = blake3::Hasher::new();
        content.update(&first_chunk);
        for chunk in &self.stored {
            content.update(chunk.hash.as_bytes());
        }
        let head = head(content.finalize());
        first_chunk[..head.len()].copy_from_slice(&head);
        self.submit(first_chunk)?;
        self.drain()?;

        self.stored.rotate_right(1);
        let index = Index { size_bytes: self.plain_bytes, sections, chunks: mem::take(&mut self.stored) };
        self.append(&index.encode())?;
        Ok(Layer {
            digest: index.digest(),
            size_bytes: index.size_bytes,
            stored_bytes: self.stored_bytes,
            metadata: index.sections.metadata,
            disk_bytes: None,
            is_mergeable: false,
        })
    }

    fn close_chunk(&mut self) -> Result<(), Error> {
        let chunk = mem::replace(&mut self.open_chunk, Vec::with_capacity(CHUNK_BYTES));
        if self.first_chunk.is_empty() {
            self.first_chunk = chunk;
            return Ok(());
        }
        self.submit(chunk)
    }

    fn submit(&mut self, chunk: Vec<u8>) -> Result<(), Error> {
        let oldest = self.compressors.submit(chunk).during("compress", self.path)?;
        oldest.map_or(Ok(()), |compressed| self.store(compressed))
    }

    fn drain(&mut self) -> Result<(), Error> {
        while let Some(compressed) = self.compressors.collect().during("compress", self.path)? {
            self.store(compressed)?;
        }
        Ok(())
    }

    fn store(&mut self, Compressed { hash, frame }: Compressed) -> Result<(), Error> {
        let stored_bytes = u32::try_from(frame.len()).expect("zstd barely expands a chunk");
        self.stored.push(Chunk { offset: self.stored_bytes, stored_bytes, hash });
        self.append(&frame)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.stored_bytes += bytes.len() as u64;
        self.file.write_all(bytes).during("write", self.path)
    }
}
