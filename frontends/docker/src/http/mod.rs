//! HTTP on a Unix socket, with the streams that Docker takes over from it.

mod hijack;
mod peer;
mod reply;
mod request;

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::{debug, warn};

pub use self::hijack::{Duplex, Input, Output, frame, hijack};
use self::peer::{Io, Peer};
pub use self::reply::{API_VERSION, Body, Reply, Sink, empty, json, stream, with_body};
use self::request::CLIENT_TIMEOUT;
pub use self::request::Request;
use crate::failure::{Failure, Result};

/// Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 16_384;

/// A request's line and headers. A build's arguments are in its line.
const MAX_HEAD_BYTES: usize = 256 * 1024;

pub async fn accept<F>(listener: UnixListener, answer: impl Fn(Request) -> F + Clone + 'static)
where
    F: Future<Output = Result<Reply>> + 'static,
{
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => drop(spawn_local(serve(stream, permit, answer.clone()))),
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve<F>(
    stream: UnixStream,
    permit: tokio::sync::OwnedSemaphorePermit,
    answer: impl Fn(Request) -> F,
) where
    F: Future<Output = Result<Reply>> + 'static,
{
    let (peer, is_answering, is_hijacked) = (Peer::new(stream, permit), Cell::new(false), Cell::new(false));
    let service = service_fn(|request| async {
        is_answering.set(true);
        // As a task, so that no change is left half made when its client hangs up.
        let outcome = spawn_local(answer(Request::new(request, peer.clone()))).await;
        let reply = outcome.unwrap_or_else(|error| Err(Failure::internal(error))).unwrap_or_else(Reply::from);
        is_answering.set(false);
        is_hijacked.set(reply.status() == StatusCode::SWITCHING_PROTOCOLS);
        Ok::<_, Infallible>(reply)
    });
    let stalled = async {
        let mut before = 0;
        loop {
            sleep(CLIENT_TIMEOUT).await;
            let begun = if is_answering.get() { 0 } else { peer.unanswered_bytes() };
            if std::mem::replace(&mut before, begun) == begun && begun > 0 {
                return;
            }
        }
    };
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None).title_case_headers(true);
    tokio::select! {
        outcome = http.serve_connection(TokioIo::new(Io(peer.clone())), service).with_upgrades() => {
            if let Err(error) = outcome {
                debug!(%error, "a client left");
            }
        }
        () = stalled => debug!("dropped a client that sent half a request"),
    }
    if !is_hijacked.get() {
        peer.close().await;
    }
}
