//! A connection that carries a process's streams, once its request has been answered.

use std::sync::Arc;

use dsec_proto::limits::CHUNK_BYTES;
use dsec_proto::message::Stream;
use hyper::StatusCode;
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::warn;

use super::peer::{Io, Peer};
use super::reply::{self, Body, Reply, STALL_TIMEOUT, Sink};
use super::request::Request;
use crate::failure::{Failure, Result};

/// The stream that Docker's own clients take for an error of the daemon's.
const SYSTEM_ERROR: u8 = 3;

#[derive(Debug)]
pub struct Duplex {
    pub input: Input,
    pub output: Output,
}

/// A client that did not ask for an upgrade has none.
#[derive(Debug)]
pub struct Input(Option<(TokioIo<Upgraded>, Arc<Peer>)>);

#[derive(Debug)]
pub struct Output {
    way: Way,
    /// Without a terminal, each piece says which stream it is of.
    has_frames: bool,
    has_begun: bool,
}

#[derive(Debug)]
enum Way {
    Socket(Arc<Peer>),
    Reply(Sink),
    Gone,
}

/// `converse` runs to its end whatever the client does. If it fails, the client raises.
pub fn hijack<F>(request: Request, has_terminal: bool, converse: impl FnOnce(Duplex) -> F + 'static) -> Reply
where
    F: Future<Output = Result<()>> + 'static,
{
    let has_frames = !has_terminal;
    let kind = if has_frames {
        "application/vnd.docker.multiplexed-stream"
    } else {
        "application/vnd.docker.raw-stream"
    };
    let duplex = move |input, way| Duplex {
        input: Input(input),
        output: Output { way, has_frames, has_begun: false },
    };
    let (Some(upgrade), peer) = (request.upgrade, request.peer) else {
        return reply::stream(kind, |sink| {
            let conversation = spawn_local(converse(duplex(None, Way::Reply(sink))));
            async { conversation.await.map_err(Failure::internal)? }
        });
    };
    spawn_local(async move {
        let Ok(upgraded) = upgrade.await else { return drop(converse(duplex(None, Way::Gone)).await) };
        let input = Some((TokioIo::new(upgraded), peer.clone()));
        match converse(duplex(input, Way::Socket(peer.clone()))).await {
            Ok(()) => peer.close().await,
            Err(failure) => {
                warn!(reason = failure.message, "broke off a stream");
                let notice = frame(has_frames.then_some(SYSTEM_ERROR), format!("{failure}\r\n").as_bytes());
                duplex(None, Way::Socket(peer)).output.write(notice).await;
            }
        }
    });
    let mut reply = reply::with_body(StatusCode::SWITCHING_PROTOCOLS, Some(kind), Body::Whole(None));
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    reply.headers_mut().insert(UPGRADE, HeaderValue::from_static("tcp"));
    reply
}

/// With the number of a stream, the bytes get its header.
pub fn frame(stream: Option<u8>, bytes: &[u8]) -> Vec<u8> {
    let length = u32::try_from(bytes.len()).expect("it came in one message").to_be_bytes();
    stream.map_or_else(|| bytes.to_vec(), |stream| [&[stream, 0, 0, 0], &length, bytes].concat())
}

impl Input {
    /// `None` is its end.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let ((stream, peer), mut bytes) = (self.0.as_mut()?, Vec::with_capacity(CHUNK_BYTES));
        peer.expect_stream();
        stream.read_buf(&mut bytes).await.ok().filter(|length| *length > 0).map(|_| bytes)
    }
}

impl Output {
    /// It is dropped if the client has gone, or has stopped reading for long.
    pub async fn send(&mut self, stream: Stream, bytes: &[u8]) {
        self.write(frame(self.has_frames.then_some(stream.0), bytes)).await;
    }

    /// What `work` gives, unless the client goes first.
    pub async fn unless_gone<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let gone = async {
            match &self.way {
                Way::Socket(peer) => peer.hung_up().await,
                Way::Reply(sink) => sink.closed().await,
                Way::Gone => {}
            }
        };
        tokio::select! {
            biased;
            done = work, if !matches!(self.way, Way::Gone) => Some(done),
            () = gone => None,
        }
    }

    async fn write(&mut self, bytes: Vec<u8>) {
        let is_taken = match &self.way {
            Way::Socket(peer) => {
                if !std::mem::replace(&mut self.has_begun, true) {
                    peer.until_read().await;
                }
                matches!(timeout(STALL_TIMEOUT, Io(peer.clone()).write_all(&bytes)).await, Ok(Ok(())))
            }
            Way::Reply(sink) => sink.send(bytes).await.is_ok(),
            Way::Gone => false,
        };
        if !is_taken {
            self.way = Way::Gone;
        }
    }
}
