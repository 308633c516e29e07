//! The HTTP front. It is a client of a node or of a gateway, and holds nothing that a restart would lose.
//!
//! ```text
//! connection ─▶ access ─▶ route ─▶ run_code or metrics ─▶ node
//! ```

mod http;
mod metrics;
mod node;
mod run_code;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use http::access::Access;
use http::connection;
use http::limits::{MAX_BUFFERED_BYTES, MAX_REQUESTS};
use http::memory::Budget;
use http::reply::{Refusal, Reply};
use node::Nodes;

/// How long the requests under way have to be refused when the front stops.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Options {
    /// Where the node listens.
    pub endpoint: String,
    /// Required of clients, unless the socket is bound to loopback.
    pub token: Option<String>,
    /// For requests that name none.
    pub image: Option<String>,
    /// The endpoint knows projects, so each request must bring a token for it to check.
    pub passes_tokens: bool,
}

/// What all connections share.
#[derive(Debug)]
struct Front {
    access: Access,
    nodes: Nodes,
    requests: Semaphore,
    /// Apart from that of replies, so that a long queue cannot hold up the work that would shorten it.
    request_bytes: Budget,
    reply_bytes: Budget,
    stopping: watch::Sender<bool>,
}

/// Answers on `listener`, which does not block, until `stop` resolves.
pub async fn serve(listener: std::net::TcpListener, options: Options, stop: impl Future) -> io::Result<()> {
    let front = Arc::new(Front {
        access: Access::new(listener.local_addr()?.ip(), options.token, options.passes_tokens),
        nodes: Nodes::new(options.endpoint, options.image),
        requests: Semaphore::new(MAX_REQUESTS as usize),
        request_bytes: Budget::new(MAX_BUFFERED_BYTES),
        reply_bytes: Budget::new(MAX_BUFFERED_BYTES),
        stopping: watch::Sender::new(false),
    });
    tokio::spawn(connection::accept(TcpListener::from_std(listener)?, front.clone()));
    stop.await;
    front.stopping.send_replace(true);
    let _ = tokio::time::timeout(EXIT_PATIENCE, front.requests.acquire_many(MAX_REQUESTS)).await;
    Ok(())
}

impl Front {
    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let Ok(_place) = self.requests.try_acquire() else {
            return Refusal::try_again(format!("{MAX_REQUESTS} requests are under way already")).into();
        };
        let mut stopping = self.stopping.subscribe();
        tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => Refusal::try_again("the node is stopping").into(),
            outcome = self.route(request) => outcome.unwrap_or_else(Reply::from),
        }
    }

    /// No refusal repeats the path, which may hold a token.
    async fn route(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let (path, token) = self.access.admit(&request)?;
        let node = self.nodes.for_token(token).await?;
        match (request.method(), path) {
            (&Method::POST, "/run_code") => run_code::answer(self, &node, request).await,
            (&Method::GET | &Method::HEAD, "/metrics") => metrics::answer(self, &node).await,
            (_, "/run_code") => Err(Refusal::only("POST", "/run_code")),
            (_, "/metrics") => Err(Refusal::only("GET, HEAD", "/metrics")),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "there is no such path; use POST /run_code or GET /metrics",
            )),
        }
    }
}
