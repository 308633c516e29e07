//! Front ends: each answers another product's protocol or the web page's, as a client of a node or of a gateway. They
//! share one HTTP server, and hold nothing that a restart would lose.
//!
//! ```text
//! http::connection ─▶ route ─▶ http::access ─▶ e2b, ui, run_code or metrics ─▶ upstream
//! ```

mod cleanup;
mod e2b;
mod http;
mod metrics;
mod run_code;
mod ui;
mod upstream;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

use e2b::{Context, Grants, Route};
use http::access::Access;
use http::client::Client;
use http::connection::{self, Handler};
use http::limits::{MAX_LAG, MAX_REQUESTS};
use http::memory::Budgets;
use http::pool::Pool;
use http::reply::{Refusal, Reply};
use upstream::Upstreams;

/// For the fuzzer.
#[doc(hidden)]
pub mod decoders {
    pub use crate::e2b::{Envelopes, Multipart, Piece};
}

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
    /// The web page's files, by name. A build may have none.
    pub page: &'static [(&'static str, &'static [u8])],
}

/// What all connections share.
#[derive(Debug)]
struct Server {
    access: Access,
    upstreams: Upstreams,
    grants: Grants,
    page: ui::Page,
    requests: Pool,
    budgets: Budgets,
    stopping: watch::Sender<bool>,
}

/// Answers on `listener`, which does not block, until `stop` resolves.
pub async fn serve(listener: std::net::TcpListener, options: Options, stop: impl Future) -> io::Result<()> {
    let server = Arc::new(Server {
        grants: Grants::new(options.token.as_deref(), options.passes_tokens)?,
        access: Access::new(listener.local_addr()?.ip(), options.token, options.passes_tokens),
        upstreams: Upstreams::new(options.endpoint, options.image),
        page: ui::Page::new(options.page),
        requests: Pool::new("requests", MAX_REQUESTS),
        budgets: Budgets::default(),
        stopping: watch::Sender::new(false),
    });
    tokio::spawn(connection::accept(TcpListener::from_std(listener)?, server.clone()));
    stop.await;
    server.stopping.send_replace(true);
    let _ = timeout(EXIT_TIMEOUT, server.requests.until_unused()).await;
    Ok(())
}

impl Handler for Server {
    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let Self { access, upstreams, budgets, grants, page, .. } = self;
        let Some(route) = Route::of(&request) else {
            if ui::is_for_page(&request) {
                let answer = Box::pin(ui::answer(ui::Context { access, upstreams, budgets, page }, request));
                return self.within_limits(answer, ui::refuse).await;
            }
            let answer = async { self.route(request).await.unwrap_or_else(Reply::from) };
            return self.within_limits(answer, Reply::from).await;
        };
        let answer = Box::pin(route.answer(Context { access, upstreams, budgets, grants }, request));
        self.within_limits(answer, |refusal| route.refuse(refusal.into())).await
    }
}

impl Server {
    async fn within_limits(
        &self,
        answer: impl Future<Output = Reply>,
        refuse: impl FnOnce(Refusal) -> Reply,
    ) -> Reply {
        let mut permit = self.requests.share_for(Client::current());
        let answer = async {
            // Long enough for slow clients to be known as such, and dropped.
            let taken = timeout(4 * MAX_LAG, permit.grow(1)).await;
            taken
                .map_err(|_| Refusal::try_again(format!("{MAX_REQUESTS} requests are under way already")))?;
            Ok(answer.await)
        };
        let mut stopping = self.stopping.subscribe();
        let outcome = tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => Err(Refusal::stopping()),
            outcome = answer => outcome,
        };
        // A refusal holds it too, or a server that is stopping could exit before that is sent.
        outcome.unwrap_or_else(refuse).map(|body| body.holding(permit))
    }

    /// No refusal repeats the path, which may hold a token.
    async fn route(&self, request: Request<Incoming>) -> Result<Reply, Refusal> {
        let (path, token) = self.access.admit(&request)?;
        let upstream = self.upstreams.for_token(token).await?;
        match (request.method(), path) {
            (&Method::POST, "/run_code") => {
                run_code::answer(&self.budgets, upstream, self.stopping.subscribe(), request).await
            }
            (&Method::GET | &Method::HEAD, "/metrics") => metrics::answer(&self.budgets, &upstream).await,
            (_, "/run_code") => Err(Refusal::only("POST", "/run_code")),
            (_, "/metrics") => Err(Refusal::only("GET, HEAD", "/metrics")),
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "there is no such path; use POST /run_code or GET /metrics, or open /ui",
            )),
        }
    }
}
