//! Clients' connections, none of which can be held for long without a request under way.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::limits::{CLIENT_TIMEOUT, MAX_CONNECTIONS, MAX_HEAD_BYTES};
use super::reply::Reply;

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
async fn serve(mut stream: TcpStream, handler: &impl Handler) {
    let _ = stream.set_nodelay(true);
    let (waiting_for, changes) = watch::channel(WaitingFor::Client);
    let service = service_fn(|request| async {
        waiting_for.send_replace(WaitingFor::Server);
        let reply = handler.answer(request).await;
        waiting_for.send_replace(WaitingFor::Client);
        Ok::<_, Infallible>(reply)
    });
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_HEAD_BYTES).header_read_timeout(None);
    tokio::select! {
        outcome = http.serve_connection(TokioIo::new(&mut stream), service) => {
            if let Err(error) = outcome {
                debug!(%error, "an HTTP client left");
            }
        }
        () = stalled(changes) => return debug!("dropped a slow HTTP client"),
    }
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

/// Resolves when the client has been waited for too long.
async fn stalled(mut changes: watch::Receiver<WaitingFor>) {
    while timeout(CLIENT_TIMEOUT, changes.changed()).await.is_ok() || *changes.borrow() == WaitingFor::Server
    {
    }
}
