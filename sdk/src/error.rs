use std::fmt;

use dsec_proto::{Code, Fault};

pub type Result<T> = std::result::Result<T, Error>;

/// Something that the platform could not do.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) Fault);

/// The protocol's fault codes, which `docs/protocol.md` explains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    InvalidArgument,
    Unsupported,
    Unauthenticated,
    Unavailable,
    Overloaded,
    DiskFull,
    ImageNotFound,
    BadImage,
    SandboxNotFound,
    SandboxLost,
    UnknownUser,
    File,
    /// A bug, a broken peer, or a code from a newer node.
    Other,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self.0.code {
            Code::InvalidArgument => ErrorKind::InvalidArgument,
            Code::Unsupported => ErrorKind::Unsupported,
            Code::Unauthenticated => ErrorKind::Unauthenticated,
            Code::Unavailable => ErrorKind::Unavailable,
            Code::Overloaded => ErrorKind::Overloaded,
            Code::DiskFull => ErrorKind::DiskFull,
            Code::ImageNotFound => ErrorKind::ImageNotFound,
            Code::BadImage => ErrorKind::BadImage,
            Code::SandboxNotFound => ErrorKind::SandboxNotFound,
            Code::SandboxLost => ErrorKind::SandboxLost,
            Code::UnknownUser => ErrorKind::UnknownUser,
            Code::File => ErrorKind::File,
            _ => ErrorKind::Other,
        }
    }

    /// Whether the same request can succeed later, unchanged.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// Linux's error number, for [`ErrorKind::File`].
    pub fn errno(&self) -> Option<i32> {
        (self.0.code == Code::File).then_some(self.0.errno)
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Error {}
