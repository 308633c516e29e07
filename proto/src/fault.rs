//! [`Fault`] as a Rust error.

use std::{fmt, io};

use crate::{Code, Fault};

impl Code {
    /// Whether the same request can succeed later, unchanged.
    pub fn retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::Overloaded | Self::DiskFull)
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
