//! A file or a folder as a tar stream, for copies into and out of a sandbox.
//!
//! The stream has one top-level entry. Contents, permission bits, modification times, empty folders
//! and symbolic links are kept. A copy belongs to whoever unpacks it, and has no set-id bits, unless it is
//! unpacked with [`install`].

mod entries;
mod extras;
mod install;
mod pack;
pub mod pax;
mod unpack;

pub use entries::for_each_entry;
pub use extras::Extras;
pub use install::{extract, install};
pub use pack::{Detail, append_link, pack, pack_as, pack_canonical, pack_except};
pub use unpack::{Placement, unpack, unpack_with};

/// The most bytes in one stream.
pub const MAX_BYTES: u64 = 64 << 30;

/// The most files, folders and links in one stream.
pub const MAX_ENTRIES: usize = 2_000_000;
