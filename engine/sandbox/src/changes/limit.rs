//! Those of a layer's bounds that also bound a walk. The store checks them again, but an agent does not link it.

use std::fmt;

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    NameBytes,
    PathBytes,
    Depth,
    Entries,
    SparseExtents,
    MetadataBytes,
}

impl Limit {
    pub const fn max(self) -> u64 {
        match self {
            Self::NameBytes => 255,
            Self::PathBytes => 4095,
            Self::Depth => 256,
            Self::Entries => 2_000_000,
            Self::SparseExtents => 1_000_000,
            Self::MetadataBytes => 256 << 20,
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
            Self::Entries => write!(f, "{max} entries"),
            Self::SparseExtents => write!(f, "{max} extents in a sparse file"),
            Self::MetadataBytes => write!(f, "{} MiB of names, link targets and xattrs", max >> 20),
        }
    }
}
