//! [`Fault`] as a Rust error.

use std::convert::Infallible;
use std::{fmt, io};

use crate::generated::dsec::{Code, FaultT as Fault};

/// The result of anything that the platform can fail to do.
pub type Result<T, E = Fault> = std::result::Result<T, E>;

const ECONNRESET: i32 = 104;

impl Code {
    /// Whether the same request can succeed later, unchanged.
    pub fn retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::Overloaded | Self::DiskFull | Self::QuotaExceeded)
    }
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retryable: code.retryable(), errno: 0, had_no_effect: false }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(Code::Internal, message.to_string())
    }

    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(Code::Protocol, message)
    }

    /// Marks an `Unavailable` as the loss of a connection: the caller's own, or a gateway's to a node.
    #[must_use]
    pub fn into_loss(self) -> Self {
        Self { errno: ECONNRESET, ..self }
    }

    /// Whether a call failed with a connection, and so not on the node's word. Clients repeat such a call.
    pub fn is_loss(&self) -> bool {
        self.code == Code::Unavailable && self.errno == ECONNRESET
    }

    /// A file that could not be read or written, with the error number for the client to raise.
    pub fn file(path: impl fmt::Display, error: &io::Error) -> Self {
        const EIO: i32 = 5;
        let errno = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source())
            .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
        Self { errno: errno.unwrap_or(EIO), ..Self::new(Code::File, format!("{path}: {error}")) }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.message)
    }
}

impl std::error::Error for Fault {}

impl From<Infallible> for Fault {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}
