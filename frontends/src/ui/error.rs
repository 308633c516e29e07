//! Why a call has no answer. The page shows the message, and goes by the status.

use std::fmt::Display;

use dsec_proto::Fault;
use dsec_sdk::ErrorKind;
use hyper::StatusCode;
use serde_json::json;

use crate::http::reply::{self, Refusal, Reply};

/// A message may quote the request.
const MAX_MESSAGE_CHARS: usize = 2000;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    status: StatusCode,
    message: String,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string().chars().take(MAX_MESSAGE_CHARS).collect() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<dsec_sdk::Error> for Error {
    fn from(error: dsec_sdk::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidArgument => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::SandboxNotFound | ErrorKind::CheckpointNotFound => StatusCode::NOT_FOUND,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::CONFLICT,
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
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.status, refusal.message)
    }
}

impl From<Error> for Reply {
    fn from(Error { status, message }: Error) -> Self {
        reply::json(status, json!({ "message": message }).to_string().into())
    }
}
