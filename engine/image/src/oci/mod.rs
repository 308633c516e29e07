//! Images in the formats of OCI and Docker, from a registry or an archive.

pub(crate) mod archive;
mod credentials;
mod manifest;
mod reference;
mod registry;
mod sha256;

pub(crate) use manifest::Recipe;
pub use reference::DefaultRegistry;
pub(crate) use registry::Repository;
pub(crate) use sha256::{Hashing, Sha256};

/// When a layer that was converted before is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    IfPresent,
    /// After reading all of it, so that damage is repaired.
    IfIntact,
}
