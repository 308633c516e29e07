//! Replies, and the status that each failure gets.

use std::fmt::Display;

use dsec_sdk::{Blame, Error, ErrorKind};
use hyper::body::Bytes;
use hyper::ext::ReasonPhrase;
use hyper::header::{ALLOW, CONNECTION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};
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

    /// For every fault of the platform, since verl retries no other status.
    pub fn try_again(message: impl Display) -> Self {
        Self::new(StatusCode::GATEWAY_TIMEOUT, message)
    }

    pub fn stopping() -> Self {
        Self::try_again("the node is stopping")
    }

    /// Logs it, and gives its JSON.
    pub fn report(&self) -> Value {
        let Self { status, message, blame, .. } = self;
        if matches!(*status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            debug!(reason = message, "refused an HTTP request");
        } else {
            warn!(reason = message, "refused an HTTP request");
        }
        json!({
            "status": "SandboxError",
            "message": message,
            "blame": blame.to_string(),
            "compile_result": null,
            "run_result": null,
            "executor_pod_name": null,
            "files": {},
        })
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
    fn from(refusal: Refusal) -> Self {
        let Refusal { status, allowed, .. } = refusal;
        let mut reply = json(status, refusal.report().to_string().into());
        // Of a reply that is not 200, verl keeps only the status line.
        let cause = refusal.message.replace(|letter: char| !letter.is_ascii_graphic(), " ");
        let phrase = format!("{} ({cause:.200})", status.canonical_reason().unwrap_or_default());
        ReasonPhrase::try_from(phrase)
            .into_iter()
            .for_each(|phrase| _ = reply.extensions_mut().insert(phrase));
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
