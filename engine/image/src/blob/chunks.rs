//! A blob by chunk number, for readers that do their own I/O. Nothing here blocks.

use std::ops::Range;
use std::{fmt, io};

use super::{CHUNK_BYTES, Index};

/// Frames that follow one another in a blob.
#[derive(Debug)]
pub struct Extent {
    pub offset: u64,
    pub frame_bytes: Vec<usize>,
}

impl Index {
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    /// The chunks that hold `bytes` of the plain layer, as far as it reaches.
    pub fn chunks_of(&self, bytes: Range<u64>) -> Range<usize> {
        let clamp = |number: u64| usize::try_from(number).unwrap_or(usize::MAX).min(self.chunks.len());
        clamp(bytes.start / CHUNK_BYTES as u64)..clamp(bytes.end.div_ceil(CHUNK_BYTES as u64))
    }

    pub fn bytes_of(&self, chunk: usize) -> Range<u64> {
        (chunk * CHUNK_BYTES) as u64..(((chunk + 1) * CHUNK_BYTES) as u64).min(self.size_bytes)
    }

    /// With chunk 0, these serve everything but the data of files.
    pub fn metadata_chunks(&self) -> Range<usize> {
        self.chunks_of(self.sections.metadata.clone())
    }

    /// `None` if the index is damaged: the digest does not cover where chunks are stored.
    pub fn extent(&self, chunks: Range<usize>) -> Option<Extent> {
        let chunks = self.chunks.get(chunks)?;
        let offset = chunks.first()?.offset;
        let mut end = i64::try_from(offset).ok()?.cast_unsigned();
        let frames = chunks.iter().map(|chunk| {
            let bytes = chunk.stored_bytes as usize;
            let is_sound = chunk.offset == end && bytes <= zstd::zstd_safe::compress_bound(CHUNK_BYTES);
            end += bytes as u64;
            is_sound.then_some(bytes)
        });
        Some(Extent { offset, frame_bytes: frames.collect::<Option<_>>()? })
    }

    pub fn vouches_for(&self, chunk: usize, plain: &[u8]) -> bool {
        self.chunks.get(chunk).is_some_and(|chunk| blake3::hash(plain) == chunk.hash)
    }
}

/// Turns frames into verified chunks.
pub struct Decoder {
    zstd: zstd::bulk::Decompressor<'static>,
    plain: Vec<u8>,
}

impl Decoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self { zstd: zstd::bulk::Decompressor::new()?, plain: Vec::with_capacity(CHUNK_BYTES) })
    }

    /// `None` unless `frame` holds exactly that chunk.
    pub fn decode(&mut self, index: &Index, chunk: usize, frame: &[u8]) -> Option<&[u8]> {
        self.plain.clear();
        self.zstd.decompress_to_buffer(frame, &mut self.plain).ok()?;
        index.vouches_for(chunk, &self.plain).then_some(&self.plain)
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").finish_non_exhaustive()
    }
}
