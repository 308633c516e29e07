//! Clients' connections, none of which can be held for long without a request under way.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::Front;
use crate::http::limits::{CLIENT_PATIENCE, MAX_CONNECTIONS, MAX_HEAD_BYTES};

/// How long the rest of a refused request is read and dropped. To close with bytes unread is to reset the
/// connection, and the client would never see why it was refused.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Client,
    Front,
}

pub async fn accept(listener: TcpListener, front: Arc<Front>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let front = front.clone();
                tokio::spawn(async move {
                    serve(stream, &front).await;
                    drop(place);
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
async fn serve(mut stream: TcpStream, front: &Front) {
    let _ = stream.set_nodelay(true);
    let (turn, turns) = watch::channel(Turn::Client);
    let service = service_fn(|request| async {
        turn.send_replace(Turn::Front);
        let reply = front.answer(request).await;
        turn.send_replace(Turn::Client);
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
        () = stalled(turns) => return debug!("dropped a slow HTTP client"),
    }
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

/// Resolves when a turn of the client's has lasted too long.
async fn stalled(mut turns: watch::Receiver<Turn>) {
    while timeout(CLIENT_PATIENCE, turns.changed()).await.is_ok() || *turns.borrow() == Turn::Front {}
}
