//! Front ends: each answers another product's protocol, as a client of a node or of a gateway. They share one HTTP
//! server, and hold nothing that a restart would lose.
//!
//! ```text
//! http::connection ─▶ http::access ─▶ route ─▶ run_code or metrics ─▶ upstream
//! ```

mod http;
mod metrics;
mod run_code;
mod upstream;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use http::access::Access;
use http::connection::{self, Handler};
use http::limits::MAX_REQUESTS;
use http::memory::Budgets;
use http::reply::{Refusal, Reply};
use upstream::Upstreams;

/// How long the requests under way have to be refused when the server stops.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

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
struct Server {
    access: Access,
    upstreams: Upstreams,
    requests: Semaphore,
    budgets: Budgets,
    stopping: watch::Sender<bool>,
}

/// Answers on `listener`, which does not block, until `stop` resolves.
pub async fn serve(listener: std::net::TcpListener, options: Options, stop: impl Future) -> io::Result<()> {
    let server = Arc::new(Server {
        access: Access::new(listener.local_addr()?.ip(), options.token, options.passes_tokens),
        upstreams: Upstreams::new(options.endpoint, options.image),
        requests: Semaphore::new(MAX_REQUESTS as usize),
        budgets: Budgets::default(),
        stopping: watch::Sender::new(false),
    });
    tokio::spawn(connection::accept(TcpListener::from_std(listener)?, server.clone()));
    stop.await;
    server.stopping.send_replace(true);
    let _ = tokio::time::timeout(EXIT_TIMEOUT, server.requests.acquire_many(MAX_REQUESTS)).await;
    Ok(())
}

impl Handler for Server {
    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let Ok(_permit) = self.requests.try_acquire() else {
            return Refusal::try_again(format!("{MAX_REQUESTS} requests are under way already")).into();
        };
        let mut stopping = self.stopping.subscribe();
        tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => Refusal::try_again("the node is stopping").into(),
            outcome = self.route(request) => outcome.unwrap_or_else(Reply::from),
        }
    }
}

impl Server {
    /// No refusal repeats the path, which may hold a token.
    async fn route(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let (path, token) = self.access.admit(&request)?;
        let upstream = self.upstreams.for_token(token).await?;
        match (request.method(), path) {
            (&Method::POST, "/run_code") => run_code::answer(&self.budgets, &upstream, request).await,
            (&Method::GET | &Method::HEAD, "/metrics") => metrics::answer(&self.budgets, &upstream).await,
            (_, "/run_code") => Err(Refusal::only("POST", "/run_code")),
            (_, "/metrics") => Err(Refusal::only("GET, HEAD", "/metrics")),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "there is no such path; use POST /run_code or GET /metrics",
            )),
        }
    }
}
