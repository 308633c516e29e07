//! A file or a folder as a tar stream, for copies into and out of a sandbox.
//!
//! The stream has one top-level entry. Contents, permission bits, modification times, empty folders
//! and symbolic links are kept. Owners and set-id bits are not: a copy belongs to whoever unpacks it.

mod pack;
mod unpack;

pub use pack::pack;
pub use unpack::{Placement, unpack};

/// The most bytes in one stream.
pub const MAX_BYTES: u64 = 64 << 30;

/// The most files, folders and links in one stream.
pub const MAX_ENTRIES: usize = 2_000_000;
