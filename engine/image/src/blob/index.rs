//! The index and footer of a blob, and the digest that vouches for them.

use std::ops::Range;
use std::path::Path;

use super::CHUNK_BYTES;
use crate::error::IoResultExt;
use crate::fields::Fields;
use crate::objects::Object;
use crate::{Digest, Error, Limit};

const MAGIC: [u8; 8] = *b"dsecblob";
const VERSION: u32 = 1;
const ENTRY_BYTES: usize = 8 + 4 + blake3::OUT_LEN;
const FOOTER_BYTES: usize = 5 * 8 + 4 + MAGIC.len();

/// Where a layer's chunks are in its blob, and what each must hash to.
#[derive(Debug)]
pub struct Index {
    pub(super) size_bytes: u64,
    pub(super) sections: Sections,
    pub(super) chunks: Vec<Chunk>,
}

/// Byte ranges of the plain layer.
#[derive(Debug)]
pub(crate) struct Sections {
    pub metadata: Range<u64>,
    pub implied_directories: Range<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Chunk {
    pub offset: u64,
    pub stored_bytes: u32,
    /// Of the plain bytes.
    pub hash: blake3::Hash,
}

impl Index {
    /// Leaves out where and how chunks are stored, so that another compressor gives the same digest.
    pub fn digest(&self) -> Digest {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.shape().as_flattened());
        for chunk in &self.chunks {
            hasher.update(chunk.hash.as_bytes());
        }
        Digest(hasher.finalize())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut tail = Vec::with_capacity(self.chunks.len() * ENTRY_BYTES + FOOTER_BYTES);
        for chunk in &self.chunks {
            tail.extend(chunk.offset.to_le_bytes());
            tail.extend(chunk.stored_bytes.to_le_bytes());
            tail.extend(chunk.hash.as_bytes());
        }
        tail.extend(self.shape().as_flattened());
        tail.extend(VERSION.to_le_bytes());
        tail.extend(MAGIC);
        tail
    }

    /// Reads the index of a blob of `stored_bytes`. The caller checks its digest.
    pub(super) fn read(object: &Object, stored_bytes: u64, path: &Path) -> Result<Self, Error> {
        Self::parse(stored_bytes, path, |tail, offset| {
            object.read_exact_at(tail, offset).during("read", path)
        })
    }

    /// The inverse of [`Self::encode`], if `tail` is the index of `layer`.
    pub fn decode(tail: &[u8], layer: &Digest) -> Option<Self> {
        let copy = |into: &mut [u8], _| {
            into.copy_from_slice(&tail[tail.len() - into.len()..]);
            Ok(())
        };
        Self::parse(tail.len() as u64, Path::new(""), copy).ok().filter(|index| index.digest() == *layer)
    }

    fn parse(
        stored_bytes: u64,
        path: &Path,
        read_at: impl Fn(&mut [u8], u64) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let read_tail = |length: usize| {
            let offset = stored_bytes.checked_sub(length as u64);
            let offset = offset.ok_or_else(|| Error::corrupt(path, "it is too short"))?;
            let mut tail = vec![0; length];
            read_at(&mut tail, offset).map(|()| tail)
        };

        let footer = read_tail(FOOTER_BYTES)?;
        let mut fields = Fields(&footer);
        let size_bytes = fields.u64();
        let sections = Sections {
            metadata: fields.u64()..fields.u64(),
            implied_directories: fields.u64()..fields.u64(),
        };
        match (fields.u32(), fields.take()) {
            (VERSION, MAGIC) => {}
            (found, MAGIC) => {
                return Err(Error::UnknownVersion { path: path.into(), found, supported: VERSION });
            }
            _ => return Err(Error::corrupt(path, "it does not end in a blob footer")),
        }

        let count = usize::try_from(size_bytes.div_ceil(CHUNK_BYTES as u64))
            .ok()
            .filter(|_| size_bytes <= Limit::TotalBytes.max())
            .ok_or_else(|| Error::corrupt(path, "its footer states an impossible size"))?;
        let tail = read_tail(count * ENTRY_BYTES + FOOTER_BYTES)?;
        let mut fields = Fields(&tail);
        let chunks = (0..count)
            .map(|_| Chunk { offset: fields.u64(), stored_bytes: fields.u32(), hash: fields.take().into() })
            .collect();
        Ok(Self { size_bytes, sections, chunks })
    }

    fn shape(&self) -> [[u8; 8]; 5] {
        let Sections { metadata, implied_directories: implied } = &self.sections;
        [self.size_bytes, metadata.start, metadata.end, implied.start, implied.end].map(u64::to_le_bytes)
    }
}
