//! Clients' connections, none of which can be held for long without a request under way.

use std::convert::Infallible;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::client::{CURRENT, Client, Wait};
use super::limits::{CLIENT_TIMEOUT, MAX_CONNECTIONS, MAX_HEAD_BYTES};
use super::pool::{Pool, SHED_PERIOD};
use super::reply::Reply;
use super::socket::Socket;

/// How long the rest of a refused request is read and dropped. To close with bytes unread is to reset the
/// connection, and the client would never see why it was refused.
const LINGER: Duration = Duration::from_secs(5);

pub trait Handler: Send + Sync + 'static {
    fn answer(&self, request: Request<Incoming>) -> impl Future<Output = Reply> + Send;
}

/// Holds a wait for the client, unless it is the server's turn.
type WaitingFor = watch::Sender<Option<Wait>>;

/// It is the server's turn until this is dropped, with the reply's body.
struct Turn(WaitingFor, Client);

impl Turn {
    fn take(waiting_for: &WaitingFor, client: &Client) -> Self {
        waiting_for.send_replace(None);
        // To be idle between requests is no fault of the next one.
        client.reset_lag();
        Self(waiting_for.clone(), client.clone())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.send_replace(Some(self.1.wait()));
    }
}

pub async fn accept(listener: TcpListener, handler: Arc<impl Handler>) {
    let connections = Pool::new("connections", MAX_CONNECTIONS);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let (client, handler) = (Client::default(), handler.clone());
                let mut share = connections.share_for(client.clone());
                share.grow(1).await;
                tokio::spawn(CURRENT.scope(client.clone(), async move {
                    serve(stream, &client, &*handler).await;
                    drop(share);
                }));
            }
            Err(error) => {
                warn!(%error, "cannot accept an HTTP connection");
                if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                    connections.shed();
                }
                sleep(SHED_PERIOD).await;
            }
        }
    }
}

/// When the client hangs up, its request is dropped, which kills the program.
async fn serve(stream: TcpStream, client: &Client, handler: &impl Handler) {
    let (waiting_for, changes) = watch::channel(Some(client.wait()));
    let tunnel = Mutex::new(None);
    let service = service_fn(|request: Request<Incoming>| async {
        let turn = Turn::take(&waiting_for, client);
        let has_body = !request.body().is_end_stream();
        let mut reply = handler.answer(request).await;
        if has_body {
            // If that was left unread, hyper closes the connection. It must see so now, for the reply to say it.
            tokio::task::yield_now().await;
        }
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            *tunnel.lock().await = Some(mem::take(reply.body_mut()));
        }
        Ok::<_, Infallible>(reply.map(|body| body.holding(turn)))
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None);
    let mut connection = http.serve_connection(TokioIo::new(Socket::new(stream, client.clone())), service);
    let outcome = tokio::select! {
        outcome = &mut connection => outcome.inspect_err(|error| debug!(%error, "an HTTP connection broke")),
        () = stalled(changes) => return debug!("dropped a slow HTTP client"),
        () = client.dropped() => return connection.into_parts().io.into_inner().reset(),
    };
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let (mut socket, tunnel) = (io.into_inner(), tunnel.lock().await.take());
    let is_cut_short = match tunnel {
        Some(tunnel) => tokio::select! {
            outcome = tunnel.join(&mut socket, &read_buf) => outcome.is_err(),
            () = client.dropped() => true,
        },
        None => outcome.is_err_and(|error| error.is_user()),
    };
    if is_cut_short {
        return socket.reset();
    }
    let _ = socket.shutdown().await;
    let mut sink = tokio::io::sink();
    tokio::select! {
        _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut sink)) => {}
        () = client.dropped() => {}
    }
}

/// Resolves when the client has been waited for too long.
async fn stalled(mut changes: watch::Receiver<Option<Wait>>) {
    while timeout(CLIENT_TIMEOUT, changes.changed()).await.is_ok() || changes.borrow().is_none() {}
}
