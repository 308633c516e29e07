//! What can go wrong, and whose fault it is.

use std::io;
use std::path::{Path, PathBuf};

use crate::limits::MAX_LAYERS;
use crate::{Digest, Limit};

/// A failed image operation. Each message is complete: it includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no image named {name:?} in project {project:?}")]
    ImageNotFound { project: String, name: String },
    #[error("cannot pull {name:?}: {why}")]
    NotInRegistry { name: String, why: String },
    #[error("cannot pull {name:?}: {why}")]
    PullForbidden { name: String, why: String },
    #[error("cannot pull from the registry {registry}: {why}")]
    Registry { registry: String, why: String },
    #[error("layer {0} is not in the store")]
    LayerNotFound(Digest),
    #[error("invalid {what} name {name:?}: {rule}")]
    InvalidName { what: &'static str, name: String, rule: &'static str },
    #[error("the image {0:?} is a disk, which only a full VM can use")]
    IsDisk(String),
    #[error(transparent)]
    BadArchive(#[from] ArchiveError),
    #[error("{0} layers are over the limit of {MAX_LAYERS}, which is the most that overlayfs can stack")]
    TooManyLayers(usize),
    #[error("{path} is corrupt: {why}")]
    Corrupt { path: PathBuf, why: String },
    #[error("{path} has format version {found}, but this dsec reads only version {supported}")]
    UnknownVersion { path: PathBuf, found: u32, supported: u32 },
    #[error("the disk is full: cannot {action} {path}")]
    DiskFull { action: &'static str, path: PathBuf },
    #[error("cannot {action} {path}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The caller's own reader failed.
    #[error("cannot read the archive: {0}")]
    Input(io::Error),
}

/// Why an archive was refused. The same bytes will be refused again.
#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("the archive is empty")]
    Empty,
    #[error("the input is not a tar archive, a qcow2 or a raw disk with a boot sector (plain, gzip or zstd)")]
    NotTar,
    #[error("the archive is compressed with {0}; decompress it first, or use gzip or zstd")]
    UnsupportedCompression(&'static str),
    #[error("the archive is truncated")]
    Truncated,
    #[error("the archive cannot be decompressed: {0}")]
    Decompression(io::Error),
    #[error("the archive is malformed at byte {offset}: {why}")]
    Malformed { offset: u64, why: &'static str },
    #[error("entry {0:?} climbs out of the root")]
    ClimbsOut(String),
    #[error("entry {path:?} cannot be imported: {why}")]
    BadEntry { path: String, why: &'static str },
    #[error("the image is over the limit of {0}")]
    OverLimit(Limit),
    #[error("the image cannot be used: {0}")]
    BadImage(String),
    #[error("the disk cannot be used: {0}")]
    BadDisk(String),
    #[error("a part of the image does not match its digest {0}")]
    WrongDigest(String),
}

/// The classes of [`Error`] that a caller treats differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    NotFound,
    InvalidName,
    /// By the operator's rules.
    Forbidden,
    BadArchive,
    /// Stored data is damaged or of an unknown version. Importing the image again repairs damage.
    Corrupt,
    /// A retry can work once there is room.
    DiskFull,
    /// A retry may work.
    Io,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::ImageNotFound { .. } | Self::NotInRegistry { .. } | Self::LayerNotFound(_) => {
                ErrorKind::NotFound
            }
            Self::InvalidName { .. } | Self::IsDisk(_) => ErrorKind::InvalidName,
            Self::PullForbidden { .. } => ErrorKind::Forbidden,
            Self::BadArchive(_) | Self::TooManyLayers(_) => ErrorKind::BadArchive,
            Self::Corrupt { .. } | Self::UnknownVersion { .. } => ErrorKind::Corrupt,
            Self::DiskFull { .. } => ErrorKind::DiskFull,
            Self::Io { .. } | Self::Input(_) | Self::Registry { .. } => ErrorKind::Io,
        }
    }

    /// The failure of a reader. This crate's own readers carry an [`Error`] in theirs.
    pub(crate) fn of_input(cause: io::Error) -> Self {
        cause.downcast().unwrap_or_else(Self::Input)
    }

    pub(crate) fn bad_disk(why: impl ToString) -> Self {
        ArchiveError::BadDisk(why.to_string()).into()
    }

    pub(crate) fn corrupt(path: &Path, why: impl ToString) -> Self {
        Self::Corrupt { path: path.to_owned(), why: why.to_string() }
    }
}

impl ArchiveError {
    pub(crate) fn bad_entry(path: &[u8], why: &'static str) -> Self {
        Self::BadEntry { path: String::from_utf8_lossy(path).into_owned(), why }
    }
}

pub(crate) trait IoResultExt<T> {
    /// Names the step that failed, and tells a full disk from other failures.
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error>;

    /// Turns "not found" into `None`: in a shared directory, anything may vanish at any time.
    fn if_found(self) -> io::Result<Option<T>>;
}

impl<T, E: Into<io::Error>> IoResultExt<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| {
            let (cause, path) = (cause.into(), path.to_owned());
            match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::DiskFull { action, path },
                _ => Error::Io { action, path, cause },
            }
        })
    }

    fn if_found(self) -> io::Result<Option<T>> {
        match self.map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}
