//! Images in the formats of OCI and Docker, from a registry or an archive.

pub(crate) mod archive;
mod client;
mod credentials;
mod manifest;
pub mod private;
mod reference;
mod registries;
mod repository;
mod sha256;

pub use client::answers;
pub(crate) use manifest::Recipe;
pub use reference::Prefix;
pub use registries::Registries;
pub(crate) use repository::Repository;
pub(crate) use sha256::{Hashing, Sha256};

/// When a layer that was converted before is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    IfPresent,
    /// After reading all of it, so that damage is repaired.
    IfIntact,
}
