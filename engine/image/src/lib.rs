//! Root tars and OCI images become EROFS layers, kept in a store that several nodes may share.
//!
//! ```text
//! folder ─pack─▶ tar ─archive─▶ entries ─tree, erofs─▶ layer ─blob─▶ chunks ─▶ store
//! registry ─oci─▶ tars ─▶ … ─▶ layers ─stack─▶ layers and their fix-up
//! ```
//!
//! Every call blocks on I/O, so none belongs on a shard.
//! `docs/internals/formats.md` describes what is stored.

mod archive;
pub mod blob;
mod convert;
mod digest;
pub mod disk;
mod entry;
mod erofs;
mod error;
mod fields;
mod limits;
mod name;
mod notation;
pub mod objects;
mod oci;
mod pack;
mod parallel;
mod record;
mod stack;
pub mod store;
mod tls;
mod tree;
mod window;

pub use digest::{Digest, ParseDigestError};
pub use entry::MAX_ID;
pub use error::{ArchiveError, Error, ErrorKind};
pub use limits::Limit;
pub use name::ImageId;
pub use objects::Location;
/// For the fuzzer.
#[doc(hidden)]
pub use oci::answers as registry_answers;
pub use oci::{Prefix, Registries, Reuse, private};
pub use pack::pack_folder;
pub use record::{Config, HealthCheck, Image, Layer};
pub use store::Store;
