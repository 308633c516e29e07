//! `POST /run_code`, as SandboxFusion's clients expect it.
//!
//! verl waits for both timeouts and ten seconds more, and scores silence as a failed test. So:
//!
//! ```text
//! arrival ───── queue and retry ─────▶ last start ── run_timeout ──▶ deadline ── margin ──▶ verl gives up
//! ```

mod request;
mod response;

use std::time::Duration;

use dsec_sdk::FnCallOutput;
use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::{Request, StatusCode};
use tokio::time::{Instant, sleep, timeout_at};

use crate::http::limits::MAX_BODY_BYTES;
use crate::http::memory::Budgets;
use crate::http::reply::{self, Refusal, Reply};
use crate::upstream::Upstream;
use request::Job;
use response::Response;

/// verl's ten seconds, less a margin for the way there and back.
const GRACE: Duration = Duration::from_secs(8);

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub async fn answer(
    budgets: &Budgets,
    upstream: &Upstream,
    request: Request<Incoming>,
) -> Result<Reply, Refusal> {
    let arrival = Instant::now();
    require_json(&request)?;
    let image = image_in(request.uri().query().unwrap_or_default())?;
    let body = budgets.requests.read(request.into_body(), MAX_BODY_BYTES, GRACE).await?;
    let job = Job::parse(body.bytes)?;

    let last_start = arrival + GRACE + job.compile_timeout;
    let deadline = last_start + job.run_timeout;
    // Compiling is seldom long and often absent, so its time is lent to the queue. A call that then needs
    // it back meets the deadline, and is repeated by the client.
    let output = timeout_at(deadline, run_with_retries(upstream, &job, image.as_deref(), last_start)).await;
    let output =
        output.map_err(|_| Refusal::try_again("the node gave no result in the time that clients wait"))??;
    drop((job, body.share));
    Ok(reply::json(StatusCode::OK, budgets.replies.write(&Response::from(&output))?))
}

/// Tries until a result comes, or it is too late for the program to have its full time.
async fn run_with_retries(
    upstream: &Upstream,
    job: &Job,
    image: Option<&str>,
    last_start: Instant,
) -> Result<FnCallOutput, Refusal> {
    let mut pause = FIRST_PAUSE;
    loop {
        let queue_timeout = (last_start - Instant::now()).max(FIRST_PAUSE);
        match upstream.run_fncall(job.args.clone().queue_timeout(queue_timeout), image).await {
            Err(error) if error.is_retryable() && Instant::now() + pause < last_start => sleep(pause).await,
            outcome => return Ok(outcome?),
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// A web page cannot send this type to another site without leave, which is never given.
fn require_json(request: &Request<Incoming>) -> Result<(), Refusal> {
    let given = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if given.is_some_and(|given| given.trim().eq_ignore_ascii_case("application/json")) {
        return Ok(());
    }
    Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json"))
}

/// A misspelt parameter is refused, since the program would otherwise run in the wrong image.
fn image_in(query: &str) -> Result<Option<String>, Refusal> {
    match &form_urlencoded::parse(query.as_bytes()).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [(name, image)] if name == "image" => Ok(Some(image.to_string())),
        _ => Err(Refusal::invalid("the URL's query can only be ?image=NAME")),
    }
}
