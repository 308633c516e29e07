//! A layer as the store keeps it: chunks that can be read, decompressed and verified one at a time.
//!
//! ```text
//! │ chunk 1 │ chunk 2 │ … │ last chunk │ chunk 0 │ index │ footer │
//! ```
//!
//! Chunk 0 holds the superblock, which is known only at the end. Storing it there keeps the blob
//! append-only, and puts all that a mount needs in one run at the blob's tail.

mod chunks;
mod compressors;
mod index;
mod reader;
mod writer;

pub use chunks::{Decoder, Extent};
pub use index::Index;
pub(crate) use index::Sections;
pub use reader::Blob;
pub(crate) use writer::BlobWriter;

/// The plain size of every chunk but the last.
pub const CHUNK_BYTES: usize = 256 << 10;
