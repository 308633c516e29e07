//! Failures, as E2B's clients tell them apart.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind as Io};

use dsec_proto::Fault;
use dsec_sdk::{Blame, ErrorKind};
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue};
use serde_json::{Value, json};
use tracing::{debug, warn};

use crate::http::reply::{self, Refusal, Reply};

/// A message may quote the request, or what a sandbox wrote.
const MAX_MESSAGE_CHARS: usize = 4000;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    pub status: StatusCode,
    message: String,
    /// The sandbox has ended, by its client's wish or at its timeout, or there never was one.
    pub is_gone: bool,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{:.MAX_MESSAGE_CHARS$}", message.to_string()), is_gone: false }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn gone(message: impl Display) -> Self {
        Self { is_gone: true, ..Self::not_found(message) }
    }

    /// For a field that cannot be honoured.
    pub fn unsupported(field: &str, why: &str) -> Self {
        Self::invalid(format!("`{field}` is not supported: {why}"))
    }

    pub fn no_route(method: &hyper::Method, path: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("{method} {path:.256} is not supported"))
    }

    /// The SDKs raise a timeout for 502 and 504, which a harness would score. This status has no such meaning.
    pub fn of_platform(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("a fault of the platform: {message}"))
    }

    /// At a sandbox's own address, 404 is for its files and processes, and 502 says that it does not run.
    pub fn at_sandbox(self) -> Self {
        if !self.is_gone {
            return self;
        }
        // Newer SDKs look for these words.
        Self::new(StatusCode::BAD_GATEWAY, format!("a running sandbox was not found: {self}"))
    }

    /// Logs it, and gives its JSON.
    pub fn report(&self, code: impl Into<Value>) -> Value {
        let (status, reason) = (self.status.as_u16(), &self.message);
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            warn!(status, reason, "failed an E2B request");
        } else {
            debug!(status, reason, "refused an E2B request");
        }
        json!({ "code": code.into(), "message": self.message })
    }

    pub fn reply(&self, code: impl Into<Value>) -> Reply {
        let mut reply = reply::json(self.status, self.report(code).to_string().into());
        // The body may be unread. These two are everyday answers to requests that were read whole.
        if !matches!(self.status, StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }
}

impl From<dsec_sdk::Error> for Error {
    fn from(error: dsec_sdk::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::QuotaExceeded if error.is_retryable() => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::QuotaExceeded | ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            _ if error.blame() == Blame::Platform => return Self::of_platform(error),
            ErrorKind::SandboxNotFound => return Self::gone(error),
            ErrorKind::ImageNotFound | ErrorKind::SessionNotFound => StatusCode::NOT_FOUND,
            ErrorKind::InvalidArgument | ErrorKind::Unsupported => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthenticated | ErrorKind::UnknownUser => StatusCode::UNAUTHORIZED,
            ErrorKind::KeyConflict => StatusCode::CONFLICT,
            ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Service => StatusCode::BAD_GATEWAY,
            ErrorKind::File => match io::Error::from_raw_os_error(error.errno().unwrap_or(0)).kind() {
                Io::NotFound => StatusCode::NOT_FOUND,
                Io::AlreadyExists => StatusCode::CONFLICT,
                Io::PermissionDenied | Io::ReadOnlyFilesystem => StatusCode::FORBIDDEN,
                Io::StorageFull | Io::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
                _ => StatusCode::BAD_REQUEST,
            },
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        dsec_sdk::Error::from(fault).into()
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { status, message, .. }: Refusal) -> Self {
        if status.is_server_error() { Self::of_platform(message) } else { Self::new(status, message) }
    }
}

/// For a reply that has begun, and can only be broken off.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error.report(error.status.as_u16()).to_string())
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        error.reply(error.status.as_u16())
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.fmt(formatter)
    }
}
