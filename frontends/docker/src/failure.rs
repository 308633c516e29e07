//! Why a request has no result, with the status that Docker's clients expect for that.

use std::fmt::{self, Display};
use std::io;

use dsec_proto::Fault;
use dsec_sdk::{Blame, ErrorKind};
use hyper::StatusCode;

/// A message may quote the request, which can be large.
const MAX_MESSAGE_CHARS: usize = 2000;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    pub blame: Blame,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let is_ours = status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        let blame = if is_ours { Blame::Platform } else { Blame::Caller };
        Self { status, message: format!("{:.MAX_MESSAGE_CHARS$}", message.to_string()), blame }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// For a field or a value that Docker would honour.
    pub fn refused(what: impl Display, why: impl Display) -> Self {
        Self::invalid(format!("dsec cannot honour {what}: {why}"))
    }
}

impl From<dsec_sdk::Error> for Failure {
    fn from(error: dsec_sdk::Error) -> Self {
        let status = match (error.kind(), error.blame()) {
            (ErrorKind::Unavailable | ErrorKind::Overloaded, _) => StatusCode::SERVICE_UNAVAILABLE,
            (_, Blame::Platform) => StatusCode::INTERNAL_SERVER_ERROR,
            (ErrorKind::ImageNotFound | ErrorKind::SandboxNotFound, _) => StatusCode::NOT_FOUND,
            (ErrorKind::File, _) if error.errno() == Some(libc::ENOENT) => StatusCode::NOT_FOUND,
            (ErrorKind::Forbidden | ErrorKind::Unauthenticated, _) => StatusCode::FORBIDDEN,
            (ErrorKind::Unsupported, _) => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { blame: error.blame(), ..Self::new(status, error) }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        dsec_sdk::Error::from(fault).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::internal(error)
    }
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(formatter)
    }
}

impl std::error::Error for Failure {}
