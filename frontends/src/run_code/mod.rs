//! `POST /run_code`, as SandboxFusion's clients expect it.
//!
//! verl counts every answer but a passed test against the reward, errors too. So a request that can run later gets no
//! answer until it has run. verl gives up after a silence of both timeouts and ten seconds, so the reply begins before
//! that, with spaces, which JSON allows:
//!
//! ```text
//! arrival ───── queue, retry and run ──────────────────────────────▶ the result, or a `SandboxError`
//!         ── both timeouts and 8 s ──▶ 200 ── " " ── " " ── " " ──▶
//! ```

mod request;
mod response;

use std::sync::Arc;
use std::time::Duration;

use dsec_proto::limits::stretched;
use dsec_sdk::{Blame, ErrorKind, FnCallOutput};
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, StatusCode};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::http::body::Body;
use crate::http::limits::MAX_BODY_BYTES;
use crate::http::memory::Budgets;
use crate::http::reply::{self, Refusal, Reply};
use crate::upstream::Upstream;
use request::{Job, Query};
use response::Response;

/// verl's ten seconds, less a margin for the way there and back.
const GRACE: Duration = Duration::from_secs(8);
/// Between two spaces.
const HEARTBEAT: Duration = Duration::from_secs(4);

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A function call leaves nothing behind, so even a fault that is not known to pass is worth a few tries.
const MIN_TRIES: u32 = 3;

pub async fn answer(
    budgets: &Budgets,
    upstream: Arc<Upstream>,
    mut stopping: watch::Receiver<bool>,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let arrival = Instant::now();
    require_json(&request)?;
    let query = Query::parse(request.uri().query().unwrap_or_default())?;
    let body = budgets.requests.read(request.into_body(), MAX_BODY_BYTES, GRACE).await?;
    let job = Job::parse(body.bytes)?;

    let (silent_until, replies) = (arrival + GRACE + job.timeouts, budgets.replies.clone());
    let mut result = Box::pin(async move {
        let output = run(&upstream, &job, query.image.as_deref(), arrival + query.queue_timeout).await;
        drop((job, body.share));
        match output {
            Ok(output) => replies.write(&Response::from(&output)),
            Err(refusal) if refusal.status == StatusCode::UNAUTHORIZED => Err(refusal),
            Err(refusal) => Ok(sandbox_error(&refusal)),
        }
    });
    if let Ok(result) = timeout_at(silent_until, &mut result).await {
        return Ok(reply::json(StatusCode::OK, result?));
    }
    let body = Body::stream(|sink| async move {
        let result = loop {
            sink.send(" ").await;
            tokio::select! {
                biased;
                _ = stopping.wait_for(|stopping| *stopping) => break Err(Refusal::stopping()),
                result = &mut result => break result,
                () = sleep(HEARTBEAT) => {}
            }
        };
        sink.send(result.unwrap_or_else(|refusal| sandbox_error(&refusal))).await;
        Ok(())
    });
    Ok(reply::of_type("application/json", StatusCode::OK, body))
}

/// Tries until a result comes, or `last_start` has passed.
async fn run(
    upstream: &Upstream,
    job: &Job,
    image: Option<&str>,
    last_start: Instant,
) -> Result<FnCallOutput, Refusal> {
    let (mut pause, mut tries, mut last_error) = (FIRST_PAUSE, 0, None);
    loop {
        let queue_timeout = (last_start - Instant::now()).max(FIRST_PAUSE);
        let call = upstream.run_fncall(job.args.clone().queue_timeout(queue_timeout), image);
        let error = match timeout(queue_timeout + stretched(job.timeouts), call).await {
            Ok(Ok(output)) => return Ok(output),
            Ok(Err(error)) => error,
            Err(_) => return Err(Refusal::try_again("the node gave no result, and no reason")),
        };
        tries += 1;
        let is_fault = error.blame() == Blame::Platform && error.kind() != ErrorKind::QuotaExceeded;
        if !(error.is_retryable() || (is_fault && tries < MIN_TRIES)) {
            return Err(error.into());
        }
        // The last tries have so little time that they can fail for that alone.
        if queue_timeout > LONGEST_PAUSE || last_error.is_none() {
            last_error = Some(error);
        }
        if let Some(error) = last_error.take_if(|_| Instant::now() + pause >= last_start) {
            return Err(error.into());
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// It goes with HTTP 200, as at SandboxFusion. verl keeps the body of no other status.
fn sandbox_error(refusal: &Refusal) -> Bytes {
    refusal.report().to_string().into()
}

/// A web page cannot send this type to another site without leave, which is never given.
fn require_json(request: &Request<Incoming>) -> Result<(), Refusal> {
    let given = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if given.is_some_and(|given| given.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json"))
}
