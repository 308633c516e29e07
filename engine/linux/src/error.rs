use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed system call, and the step that it was part of.
#[derive(Debug)]
pub struct Error {
    step: String,
    cause: io::Error,
}

impl Error {
    /// A step that cannot be taken, for a reason that no system call gave.
    pub fn new(step: impl fmt::Display, reason: impl Into<String>) -> Self {
        Self { step: step.to_string(), cause: io::Error::other(reason.into()) }
    }

    pub fn errno(&self) -> Option<rustix::io::Errno> {
        rustix::io::Errno::from_io_error(&self.cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot {}: {}", self.step, self.cause)
    }
}

impl std::error::Error for Error {}

pub trait Context<T> {
    /// Names the step, in words that follow "cannot".
    fn step(self, step: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn step(self, step: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| Error { step: step.to_string(), cause: cause.into() })
    }
}

/// Counts "not found" as success, for a removal or a listing.
pub fn unless_absent<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}

/// The result of a libc call that reports failure as -1.
pub(crate) fn checked<T: PartialOrd + Default>(returned: T) -> io::Result<T> {
    if returned < T::default() { Err(io::Error::last_os_error()) } else { Ok(returned) }
}
