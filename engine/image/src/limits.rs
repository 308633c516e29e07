//! The bounds on an image. They cap the memory, disk and time that one import can take.

use std::fmt;

use crate::{ArchiveError, Error};

/// overlayfs takes 500 lower layers, and one of them holds the mount points of every sandbox.
pub(crate) const MAX_LAYERS: usize = 499;

pub(crate) fn check_layers(count: usize) -> Result<(), Error> {
    if count <= MAX_LAYERS { Ok(()) } else { Err(Error::TooManyLayers(count)) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    NameBytes,
    /// Also bounds the target of a link.
    PathBytes,
    Depth,
    /// A PAX header or a GNU long name.
    ExtendedHeaderBytes,
    SparseExtents,
    /// All extended attributes of one file, as stored. Each value must also be under 64 KiB.
    XattrBytes,
    /// Implied directories count too.
    Entries,
    /// What an import holds in memory: names, link targets, xattrs, maps of holes and paths of implied directories.
    MetadataBytes,
    /// Bounds the decompressed tar, and the layer.
    TotalBytes,
    /// An OCI index, manifest or configuration.
    DocumentBytes,
    IndexDepth,
    /// What a record keeps of a configuration. Every create reads it.
    ConfigBytes,
    /// In all the layers of an image or a composition.
    StackEntries,
    StackMetadataBytes,
}

impl Limit {
    /// The largest value allowed.
    pub const fn max(self) -> u64 {
        match self {
            Self::NameBytes => 255,
            Self::PathBytes => 4095,
            Self::Depth => 256,
            Self::ExtendedHeaderBytes => 1 << 20,
            Self::SparseExtents => 1_000_000,
            Self::XattrBytes => 128 << 10,
            Self::Entries => 2_000_000,
            Self::MetadataBytes => 256 << 20,
            // A tiny tar can fill all of this with a sparse file, which a fuzzer takes for a hang.
            Self::TotalBytes if cfg!(fuzzing) => 4 << 20,
            Self::TotalBytes => 128 << 30,
            Self::DocumentBytes => 4 << 20,
            Self::IndexDepth => 4,
            Self::ConfigBytes => 256 << 10,
            Self::StackEntries => 4_000_000,
            Self::StackMetadataBytes => 1 << 30,
        }
    }

    pub(crate) fn check(self, value: impl TryInto<u64>) -> Result<(), ArchiveError> {
        match value.try_into() {
            Ok(value) if value <= self.max() => Ok(()),
            _ => Err(ArchiveError::OverLimit(self)),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let max = self.max();
        match self {
            Self::NameBytes => write!(f, "{max} bytes in a file name"),
            Self::PathBytes => write!(f, "{max} bytes in a path"),
            Self::Depth => write!(f, "{max} levels of directory depth"),
            Self::ExtendedHeaderBytes => write!(f, "{} MiB in a PAX header or long name", max >> 20),
            Self::SparseExtents => write!(f, "{max} extents in a sparse file"),
            Self::XattrBytes => write!(f, "{} KiB of xattrs on a file, each under 64 KiB", max >> 10),
            Self::Entries => write!(f, "{max} entries"),
            Self::MetadataBytes => write!(f, "{} MiB of names, link targets and xattrs", max >> 20),
            Self::TotalBytes => write!(f, "{} GiB in total", max >> 30),
            Self::DocumentBytes => write!(f, "{} MiB in an index, manifest or configuration", max >> 20),
            Self::IndexDepth => write!(f, "{max} nested indexes"),
            Self::ConfigBytes => write!(f, "{} KiB of variables, labels and other settings", max >> 10),
            Self::StackEntries => write!(f, "{max} entries in all layers"),
            Self::StackMetadataBytes => write!(f, "{} GiB of metadata in all layers", max >> 30),
        }
    }
}
