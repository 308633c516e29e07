//! [`Fault`] as a Rust error.

use std::convert::Infallible;
use std::time::Duration;
use std::{fmt, io};

use crate::generated::dsec::{Blame, Code, FaultT as Fault};
use crate::limits;

/// The result of anything that the platform can fail to do.
pub type Result<T, E = Fault> = std::result::Result<T, E>;

const ECONNRESET: i32 = 104;

impl Code {
    /// Whether the same request can succeed later, unchanged.
    pub fn retryable(self) -> bool {
        matches!(self, Self::Unavailable | Self::Overloaded | Self::DiskFull | Self::QuotaExceeded)
    }

    /// A code from a newer peer is the platform's, so that it is never scored.
    fn usual_blame(self) -> Blame {
        match self {
            Self::File | Self::Service | Self::CheckpointFailed => Blame::Workload,
            Self::InvalidArgument
            | Self::Unsupported
            | Self::Unauthenticated
            | Self::Forbidden
            | Self::Cancelled
            | Self::ImageNotFound
            | Self::BootFailed
            | Self::StartFailed
            | Self::SandboxNotFound
            | Self::SessionNotFound
            | Self::CheckpointNotFound
            | Self::UnknownUser
            | Self::KeyConflict => Blame::Caller,
            _ => Blame::Platform,
        }
    }
}

impl Blame {
    /// The name that users see.
    pub fn label(self) -> &'static str {
        match self {
            Self::Workload => "workload",
            Self::Caller => "caller",
            _ => "platform",
        }
    }

    pub fn named(name: &str) -> Result<Self> {
        let found = [Self::Platform, Self::Workload, Self::Caller].into_iter().find(|it| it.label() == name);
        found.ok_or_else(|| {
            Fault::invalid(format!("a blame is platform, workload or caller, not '{name:.64}'"))
        })
    }
}

impl Fault {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let (message, retryable) = (message.into(), code.retryable());
        Self { code, message, retryable, errno: 0, had_no_effect: false, blame: Blame::Usual }
    }

    /// Whose doing it is, which is never `Usual`.
    pub fn blamed(&self) -> Blame {
        match self.blame {
            Blame::Usual => self.code.usual_blame(),
            Blame::Workload | Blame::Caller => self.blame,
            _ => Blame::Platform,
        }
    }

    /// Marks it as the doing of what ran in the sandbox, or of a command's text. Trying again would not help.
    #[must_use]
    pub fn by_workload(self) -> Self {
        Self { blame: Blame::Workload, retryable: false, ..self }
    }

    #[must_use]
    pub fn by_caller(self) -> Self {
        Self { blame: Blame::Caller, ..self }
    }

    /// For a call that has been held back for longer than [`limits::stretched`].
    pub fn overstretched(timeout: Duration) -> Self {
        let waited = limits::stretched(timeout);
        let message = format!(
            "the node is overloaded: it held the call back so much that {waited:?} did not use up a timeout of {timeout:?}"
        );
        Self::new(Code::Unavailable, message)
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(Code::Internal, message.to_string())
    }

    /// `InvalidInput` stands for files that no layer can hold.
    pub fn of_pack(error: io::Error) -> Self {
        let message = format!("cannot pack the sandbox: {error}");
        match error.kind() {
            io::ErrorKind::InvalidInput => Self::invalid(message).by_workload(),
            _ => Self::new(Code::Unavailable, message),
        }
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

    /// The same for a copy out of a sandbox that cannot be written at the caller's `path`. The sandbox chose the names
    /// and kinds of its files, so only a destination that takes no file at all is the caller's mistake.
    pub fn of_download(path: impl fmt::Display, error: &io::Error) -> Self {
        use io::ErrorKind::{NotFound, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let blame = match error.kind() {
            NotFound | PermissionDenied | ReadOnlyFilesystem => Blame::Caller,
            StorageFull | QuotaExceeded => Blame::Platform,
            _ => Blame::Workload,
        };
        Self { blame, ..Self::file(path, error) }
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
