use std::fmt;

use dsec_proto::{Code, Fault, message};

pub type Result<T> = std::result::Result<T, Error>;

/// A call that has no result. [`Error::blame`] says what to do about it.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) fault: Fault,
    pub(crate) build: Option<Box<BuildFailure>>,
    pub(crate) last_screen: Option<Box<[u8]>>,
}

/// Whose doing an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// Drop the sample, or run it again.
    Platform,
    /// The model's doing: score it.
    Workload,
    /// Fix the program that made the call.
    Caller,
}

impl fmt::Display for Blame {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Platform => "platform",
            Self::Workload => "workload",
            Self::Caller => "caller",
        })
    }
}

/// The protocol's fault codes, which `docs/internals/protocol.md` explains.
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
    SessionNotFound,
    Service,
    /// The key was used for another request.
    KeyConflict,
    /// The token, or a worker's socket, does not reach that far.
    Forbidden,
    /// The key's command has run, but its output is no longer kept.
    ResultExpired,
    /// See [`Error::build_failure`].
    BuildFailed,
    /// A full VM's disk did not boot. See [`Error::last_screen`].
    BootFailed,
    /// The project, or one above it, has no room for the sandbox.
    QuotaExceeded,
    /// A service of a group ended, or did not get healthy. The message has its last output.
    StartFailed,
    /// It was removed, it has expired, or it has ended with its sandbox.
    CheckpointNotFound,
    /// A process, which the message names, cannot be saved. The sandbox runs on.
    CheckpointFailed,
    /// It is damaged, or is for another kind of processor or a newer release.
    BadCheckpoint,
    /// A bug, a broken peer, or a code from a newer node.
    Other,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self.fault.code {
            _ if self.build.is_some() => ErrorKind::BuildFailed,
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
            Code::SessionNotFound => ErrorKind::SessionNotFound,
            Code::Service => ErrorKind::Service,
            Code::KeyConflict => ErrorKind::KeyConflict,
            Code::ResultExpired => ErrorKind::ResultExpired,
            Code::Forbidden => ErrorKind::Forbidden,
            Code::BootFailed => ErrorKind::BootFailed,
            Code::QuotaExceeded => ErrorKind::QuotaExceeded,
            Code::StartFailed => ErrorKind::StartFailed,
            Code::CheckpointNotFound => ErrorKind::CheckpointNotFound,
            Code::CheckpointFailed => ErrorKind::CheckpointFailed,
            Code::BadCheckpoint => ErrorKind::BadCheckpoint,
            _ => ErrorKind::Other,
        }
    }

    pub fn blame(&self) -> Blame {
        match self.fault.blamed() {
            message::Blame::Workload => Blame::Workload,
            message::Blame::Caller => Blame::Caller,
            _ => Blame::Platform,
        }
    }

    /// Whether the same request can succeed later, unchanged.
    pub fn is_retryable(&self) -> bool {
        self.fault.retryable
    }

    /// Whether it is an [`ErrorKind::Unavailable`] because the connection was lost, as under a [`Process`](crate::Process)
    /// when the engine restarts.
    pub fn is_disconnected(&self) -> bool {
        self.fault.is_loss()
    }

    pub fn build_failure(&self) -> Option<&BuildFailure> {
        self.build.as_deref()
    }

    /// A PNG, for [`ErrorKind::BootFailed`].
    pub fn last_screen(&self) -> Option<&[u8]> {
        self.last_screen.as_deref()
    }

    /// Linux's error number, for [`ErrorKind::File`] and [`ErrorKind::Service`].
    pub fn errno(&self) -> Option<i32> {
        matches!(self.fault.code, Code::File | Code::Service).then_some(self.fault.errno)
    }
}

#[doc(hidden)]
impl AsRef<Fault> for Error {
    fn as_ref(&self) -> &Fault {
        &self.fault
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self { fault, build: None, last_screen: None }
    }
}

#[doc(hidden)]
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        error.fault
    }
}

/// What is wrong with a Dockerfile, or what one of its commands did. It is never a fault of the platform.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BuildFailure {
    /// Where the instruction begins, from 1.
    pub line: usize,
    pub reason: String,
    /// If a `RUN` failed.
    pub exit_code: Option<i32>,
    /// The last 8 KiB that the `RUN` wrote, both streams together.
    pub output: Vec<u8>,
    /// That of a Compose file whose image it was.
    pub service: Option<String>,
}

impl BuildFailure {
    pub(crate) fn at(line: usize, reason: impl Into<String>) -> Self {
        Self { line, reason: reason.into(), exit_code: None, output: Vec::new(), service: None }
    }
}

impl fmt::Display for BuildFailure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Dockerfile line {}: {}", self.line, self.reason)
    }
}

impl From<BuildFailure> for Error {
    fn from(failure: BuildFailure) -> Self {
        Self { fault: Fault::invalid(failure.to_string()), build: Some(Box::new(failure)), last_screen: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(formatter)
    }
}

impl std::error::Error for Error {}
