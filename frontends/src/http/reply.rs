//! Replies, and the status that each failure gets.

use std::fmt::Display;

use dsec_sdk::{Blame, Error, ErrorKind};
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONNECTION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use serde_json::json;
use tracing::{debug, warn};

use super::body::Body;

/// A message may quote the request, which can be large.
const MAX_MESSAGE_CHARS: usize = 1000;

pub type Reply = Response<Body>;

pub fn json(status: StatusCode, body: Bytes) -> Reply {
    of_type("application/json", status, body)
}

pub fn of_type(content_type: &'static str, status: StatusCode, body: impl Into<Body>) -> Reply {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// Why a request has no result.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    blame: Blame,
    /// The methods that the path does take.
    allowed: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let blame = if status.is_server_error() { Blame::Platform } else { Blame::Caller };
        Self { status, message: format!("{:.MAX_MESSAGE_CHARS$}", message.to_string()), blame, allowed: None }
    }

    pub fn only(methods: &'static str, path: &str) -> Self {
        let refusal = Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} takes only {methods}"));
        Self { allowed: Some(methods), ..refusal }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// For every fault of the platform. verl retries a 504, and scores any other status as a failed test.
    pub fn try_again(message: impl Display) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, message)
    }
}

/// A function call leaves nothing behind, so it is worth repeating unless the request itself is at fault.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let blame = error.blame();
        let refusal = match error.kind() {
            ErrorKind::InvalidArgument => Self::invalid(error),
            ErrorKind::Unauthenticated => Self::new(StatusCode::UNAUTHORIZED, error),
            ErrorKind::ImageNotFound => Self::new(StatusCode::NOT_FOUND, error),
            ErrorKind::File | ErrorKind::Unsupported => Self::new(StatusCode::UNPROCESSABLE_ENTITY, error),
            _ => Self::try_again(error),
        };
        Self { blame, ..refusal }
    }
}

impl From<Refusal> for Reply {
    fn from(Refusal { status, message, blame, allowed }: Refusal) -> Self {
        // verl logs only the status, so this is where an operator can learn the cause.
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            debug!(status = status.as_u16(), reason = message, "refused an HTTP request");
        } else {
            warn!(status = status.as_u16(), reason = message, "refused an HTTP request");
        }
        let mut reply = json(
            status,
            json!({ "status": "SandboxError", "message": message, "blame": blame.to_string() })
                .to_string()
                .into(),
        );
        let headers = reply.headers_mut();
        // The body may be unread.
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        headers.extend(allowed.map(|methods| (ALLOW, HeaderValue::from_static(methods))));
        reply
    }
}
