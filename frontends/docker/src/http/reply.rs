//! Replies, whole or streamed.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Bytes, Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tracing::{debug, warn};

use crate::failure::{Failure, Result};

/// That of Docker 27. A request may name any other, and gets the same answers.
pub const API_VERSION: &str = "1.47";

/// How long a client may leave a stream unread. A pager does so for a while.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(600);

pub type Reply = Response<Body>;

#[derive(Debug)]
pub enum Body {
    Whole(Option<Bytes>),
    /// An empty piece ends it. If it ends in any other way, the client sees a broken reply, and raises.
    Streamed(mpsc::Receiver<Bytes>),
}

/// The sending end of a streamed reply.
#[derive(Clone, Debug)]
pub struct Sink(mpsc::Sender<Bytes>);

pub fn empty(status: StatusCode) -> Reply {
    with_body(status, None, Body::Whole(None))
}

pub fn json(status: StatusCode, value: &Value) -> Reply {
    with_body(status, Some("application/json"), Body::Whole(Some(format!("{value}\n").into())))
}

/// Its head goes at once. `produce` is dropped if the client hangs up.
pub fn stream<F>(content_type: &'static str, produce: impl FnOnce(Sink) -> F) -> Reply
where
    F: Future<Output = Result<()>> + 'static,
{
    let (sender, receiver) = mpsc::channel(4);
    let work = produce(Sink(sender.clone()));
    spawn_local(async move {
        tokio::select! {
            outcome = work => match outcome {
                Ok(()) => drop(sender.send_timeout(Bytes::new(), STALL_TIMEOUT).await),
                Err(failure) => warn!(reason = failure.message, "broke off a reply"),
            },
            () = sender.closed() => {}
        }
    });
    with_body(StatusCode::OK, Some(content_type), Body::Streamed(receiver))
}

pub fn with_body(status: StatusCode, content_type: Option<&'static str>, body: Body) -> Reply {
    let mut reply = Response::new(body);
    *reply.status_mut() = status;
    let headers = reply.headers_mut();
    headers.extend(content_type.map(|kind| (CONTENT_TYPE, HeaderValue::from_static(kind))));
    // The first builder's requests are plain HTTP, and BuildKit's are not.
    for (name, value) in [("api-version", API_VERSION), ("ostype", "linux"), ("builder-version", "1")] {
        headers.insert(name, HeaderValue::from_static(value));
    }
    reply
}

impl Sink {
    pub async fn send(&self, bytes: impl Into<Bytes>) -> Result<()> {
        let Some(bytes) = Some(bytes.into()).filter(|bytes| !bytes.is_empty()) else { return Ok(()) };
        self.0
            .send_timeout(bytes, STALL_TIMEOUT)
            .await
            .map_err(|_| Failure::invalid("the client has stopped reading"))
    }

    pub async fn send_json(&self, value: &Value) -> Result<()> {
        self.send(format!("{value}\n")).await
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

impl From<Failure> for Reply {
    fn from(Failure { status, message, blame }: Failure) -> Self {
        if blame == dsec_sdk::Blame::Platform {
            warn!(status = status.as_u16(), reason = message, "a request failed");
        } else {
            debug!(status = status.as_u16(), reason = message, "refused a request");
        }
        json(status, &json!({ "message": message, "blame": blame.to_string() }))
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes)))),
            Self::Streamed(pieces) => pieces.poll_recv(context).map(|piece| match piece {
                Some(bytes) => (!bytes.is_empty()).then(|| Ok(Frame::data(bytes))),
                None => Some(Err(Failure::internal("the reply was broken off"))),
            }),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64)),
            Self::Streamed(_) => SizeHint::default(),
        }
    }
}
