//! Clients' connections, none of which can be held for long without a request under way.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::limits::{CLIENT_TIMEOUT, MAX_CONNECTIONS, MAX_HEAD_BYTES};
use super::reply::Reply;
use super::socket::Socket;

/// How long the rest of a refused request is read and dropped. To close with bytes unread is to reset the
/// connection, and the client would never see why it was refused.
const LINGER: Duration = Duration::from_secs(5);

pub trait Handler: Send + Sync + 'static {
    fn answer(&self, request: Request<Incoming>) -> impl Future<Output = Reply> + Send;
}

/// Which side a connection is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WaitingFor {
    Client,
    Server,
}

/// It is the server's turn until this is dropped, with the reply's body.
struct Turn(watch::Sender<WaitingFor>);

impl Turn {
    fn take(waiting_for: &watch::Sender<WaitingFor>) -> Self {
        waiting_for.send_replace(WaitingFor::Server);
        Self(waiting_for.clone())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.send_replace(WaitingFor::Client);
    }
}

pub async fn accept(listener: TcpListener, handler: Arc<impl Handler>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let handler = handler.clone();
                tokio::spawn(async move {
                    serve(stream, &*handler).await;
                    drop(permit);
                });
            }
            Err(error) => {
                warn!(%error, "cannot accept an HTTP connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// When the client hangs up, its request is dropped, which kills the program.
async fn serve(stream: TcpStream, handler: &impl Handler) {
    let (waiting_for, changes) = watch::channel(WaitingFor::Client);
    let tunnel = Mutex::new(None);
    let service = service_fn(|request| async {
        let turn = Turn::take(&waiting_for);
        let mut reply = handler.answer(request).await;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            *tunnel.lock().await = Some(mem::take(reply.body_mut()));
        }
        Ok::<_, Infallible>(reply.map(|body| body.holding(turn)))
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None);
    let mut connection = http.serve_connection(TokioIo::new(Socket::new(stream)), service);
    let outcome = tokio::select! {
        outcome = &mut connection => outcome.inspect_err(|error| debug!(%error, "an HTTP connection broke")),
        () = stalled(changes) => return debug!("dropped a slow HTTP client"),
    };
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let (mut socket, tunnel) = (io.into_inner(), tunnel.lock().await.take());
    let is_cut_short = match tunnel {
        Some(tunnel) => tunnel.join(&mut socket, &read_buf).await.is_err(),
        None => outcome.is_err_and(|error| error.is_user()),
    };
    if is_cut_short {
        return socket.reset();
    }
    let _ = socket.shutdown().await;
    let _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
}

/// Resolves when the client has been waited for too long.
async fn stalled(mut changes: watch::Receiver<WaitingFor>) {
    while timeout(CLIENT_TIMEOUT, changes.changed()).await.is_ok() || *changes.borrow() == WaitingFor::Server
    {
    }
}
