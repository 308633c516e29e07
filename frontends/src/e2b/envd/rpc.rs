//! The Connect protocol, with messages in JSON.

use std::future::pending;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::body::{Bytes, Incoming};
use hyper::{HeaderMap, Method, Request, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::envelope::{self, Envelopes};
use crate::e2b::error::{Error, Result};
use crate::e2b::input::{header, media_type};
use crate::e2b::json::{self, MAX_JSON_BYTES};
use crate::http::body::{Body, Sink};
use crate::http::memory::Budgets;
use crate::http::reply::{self, Reply};

const STREAM_TYPE: &str = "application/connect+json";

const DEFAULT_KEEP_ALIVE_S: u64 = 90;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Unary,
    Stream,
}

impl Framing {
    /// If the request is a call.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        match media_type(request.headers()).as_str() {
            _ if request.method() != Method::POST || !is_service(request.uri().path()) => None,
            "application/json" => Some(Self::Unary),
            STREAM_TYPE => Some(Self::Stream),
            _ => None,
        }
    }

    pub fn refuse(self, error: Error) -> Reply {
        match self {
            Self::Unary => error.reply(code(&error)),
            Self::Stream => whole_stream(&[], Err(error)),
        }
    }
}

pub fn is_service(path: &str) -> bool {
    path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/")
}

pub fn no_method(path: &str) -> Error {
    Error::new(
        StatusCode::NOT_IMPLEMENTED,
        format!("{path:.256} is not supported in this form: POST it in JSON"),
    )
}

/// The SDKs raise `unavailable` and `deadline_exceeded` as timeouts. So a fault of the platform is `internal`.
fn code(error: &Error) -> &'static str {
    match error.status {
        StatusCode::BAD_REQUEST | StatusCode::REQUEST_TIMEOUT | StatusCode::PAYLOAD_TOO_LARGE => {
            "invalid_argument"
        }
        StatusCode::UNAUTHORIZED => "unauthenticated",
        StatusCode::FORBIDDEN => "permission_denied",
        StatusCode::NOT_FOUND => "not_found",
        StatusCode::CONFLICT => "already_exists",
        StatusCode::TOO_MANY_REQUESTS | StatusCode::INSUFFICIENT_STORAGE => "resource_exhausted",
        StatusCode::NOT_IMPLEMENTED => "unimplemented",
        StatusCode::BAD_GATEWAY => "unavailable",
        StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
        _ => "internal",
    }
}

/// A call names its user as if to log in, with no password.
pub fn user(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(encoded) = header(headers, "authorization").and_then(|value| value.strip_prefix("Basic "))
    else {
        return Ok(None);
    };
    let login = BASE64_STANDARD.decode(encoded).ok().and_then(|login| String::from_utf8(login).ok());
    let login = login.ok_or_else(|| Error::invalid("the header Authorization is not text in base64"))?;
    Ok(Some(login.strip_suffix(':').unwrap_or(&login).into()))
}

pub fn reply(budgets: &Budgets, message: &impl Serialize) -> Result<Reply> {
    json::reply(budgets, StatusCode::OK, message)
}

/// The one message of a call whose answer is a stream.
pub async fn read_enveloped<T: DeserializeOwned>(budgets: &Budgets, body: Incoming) -> Result<T> {
    let (held, mut envelopes) = (json::read_bytes(budgets, body).await?, Envelopes::new(MAX_JSON_BYTES));
    envelopes.feed(&held.bytes);
    let message = envelopes.next_message().map_err(Error::invalid)?.map(json::parse).transpose()?;
    envelopes.finish().map_err(Error::invalid)?;
    message.ok_or_else(|| Error::invalid("the body has no message"))
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub timeout: Option<Duration>,
    pub keep_alive: Duration,
}

impl Timing {
    pub fn of(headers: &HeaderMap) -> Result<Self> {
        let number = |name| {
            let parsed = header(headers, name).map(str::parse::<u64>).transpose();
            let parsed = parsed.map_err(|_| Error::invalid(format!("the header {name} is not a number")))?;
            Ok::<_, Error>(parsed.filter(|number| *number > 0))
        };
        let keep_alive =
            Duration::from_secs(number("keepalive-ping-interval")?.unwrap_or(DEFAULT_KEEP_ALIVE_S));
        Ok(Self { timeout: number("connect-timeout-ms")?.map(Duration::from_millis), keep_alive })
    }
}

/// Takes the messages of an answer.
#[derive(Clone)]
pub struct Messages(Sink);

impl Messages {
    pub async fn send(&self, message: Value) {
        self.0.send(envelope::message(message.to_string().as_bytes())).await;
    }
}

/// An answer that is sent as `produce` makes it, and ends with how that did.
pub fn stream<F>(timing: Timing, keep_alive: Value, produce: impl FnOnce(Messages) -> F) -> Reply
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let body = Body::stream(|sink| {
        let (messages, work) = (Messages(sink.clone()), produce(Messages(sink.clone())));
        async move {
            let outcome = tokio::select! {
                outcome = work => outcome,
                never = repeat(&messages, keep_alive, timing.keep_alive) => never,
                () = until(timing.timeout) => Err(Error::new(StatusCode::GATEWAY_TIMEOUT, "the call's timeout has passed")),
            };
            match outcome {
                // As at E2B, the connection ends with the sandbox. Its client then asks for /health, and says why.
                Err(error) if error.is_gone => return Err(error.into()),
                outcome => sink.send(end_of_stream(outcome)).await,
            }
            Ok(())
        }
    });
    reply::of_type(STREAM_TYPE, StatusCode::OK, body)
}

/// An answer in the form of a stream, which is known in full.
pub fn whole_stream(messages: &[Value], outcome: Result<()>) -> Reply {
    let messages = messages.iter().map(|message| envelope::message(message.to_string().as_bytes()));
    let bytes: Bytes = messages.chain([end_of_stream(outcome)]).flatten().collect();
    reply::of_type(STREAM_TYPE, StatusCode::OK, bytes)
}

fn end_of_stream(outcome: Result<()>) -> Vec<u8> {
    let end = outcome.map_or_else(|error| json!({ "error": error.report(code(&error)) }), |()| json!({}));
    envelope::end_of_stream(end.to_string().as_bytes())
}

async fn repeat<T>(messages: &Messages, message: Value, interval: Duration) -> T {
    loop {
        sleep(interval).await;
        messages.send(message.clone()).await;
    }
}

async fn until(timeout: Option<Duration>) {
    match timeout {
        Some(timeout) => sleep(timeout).await,
        None => pending().await,
    }
}
