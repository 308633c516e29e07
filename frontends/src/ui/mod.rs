//! The web page at `/ui`, and the calls that it makes. Its source is in `frontends/web/`.
//!
//! ```text
//! GET  /ui/…          ─▶ page    the same files for everyone, which hold no data
//! POST /ui/api/NAME   ─▶ admit ─▶ overview, sandboxes, steps, tree, terminal or images
//! ```
//!
//! The calls take and give JSON. They are private to the page, and change with it.

mod describe;
mod error;
mod images;
mod overview;
mod page;
mod sandboxes;
mod steps;
mod terminal;
mod tree;

use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, Request, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::access::{Access, bearer};
use crate::http::memory::Budgets;
use crate::http::reply::{self, Refusal, Reply};
use crate::upstream::Upstreams;
use error::{Error, Result};
pub use page::Page;

const MAX_REQUEST_BYTES: usize = 256 << 10;
const MEMORY_WAIT: Duration = Duration::from_secs(2);

/// Long enough for a new engine, and short enough for the page to say soon that it is cut off.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A browser sends this to another origin only after asking it, and no such request is granted here.
const PAGE_HEADER: &str = "dsec-page";

/// xterm.js writes style sheets of its own. They can load nothing, since no source is allowed.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' blob:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub access: &'a Access,
    pub upstreams: &'a Upstreams,
    pub budgets: &'a Budgets,
    pub page: &'a Page,
}

pub fn is_for_page<B>(request: &Request<B>) -> bool {
    request.uri().path().strip_prefix("/ui").is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub async fn answer(context: Context<'_>, request: Request<Incoming>) -> Reply {
    let outcome = match request.uri().path().strip_prefix("/ui/api/").map(str::to_owned) {
        Some(name) => call(context, &name, request).await,
        None => context.page.answer(&request),
    };
    protect(outcome.unwrap_or_else(Reply::from))
}

pub fn refuse(refusal: Refusal) -> Reply {
    protect(Error::from(refusal).into())
}

fn protect(mut reply: Reply) -> Reply {
    let headers = reply.headers_mut();
    headers.extend(
        HEADERS.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value))),
    );
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    reply
}

async fn call(context: Context<'_>, name: &str, request: Request<Incoming>) -> Result<Reply> {
    let Context { access, upstreams, budgets, .. } = context;
    if request.method() != Method::POST || !is_from_page(request.headers()) {
        return Err(Error::new(StatusCode::FORBIDDEN, "only the page at /ui makes these calls"));
    }
    let advice = "enter the node's or your project's";
    let token = access.check(request.headers(), bearer(&request).unwrap_or_default(), advice)?;
    let upstream = upstreams.for_token(token).await?;
    let patient = upstream.client().await?;
    let client = &patient.clone().reconnect_timeout(RECONNECT_TIMEOUT);
    let held = budgets.requests.read(request.into_body(), MAX_REQUEST_BYTES, MEMORY_WAIT).await?;
    let body = &held.bytes[..];

    let answer: Value = match name {
        "session" => overview::session(client).await?,
        "overview" => overview::measure(client).await?,
        "search" => sandboxes::search(client, parse(body)?).await?,
        "sandbox" => sandboxes::show(client, parse(body)?).await?,
        "changes" => sandboxes::changes(client, parse(body)?).await?,
        "act" => sandboxes::act(client, parse(body)?).await?,
        "screen" => return sandboxes::screen(client, parse(body)?).await,
        "steps" => steps::list(client, parse(body)?).await?,
        "preview" => steps::preview(client, parse(body)?).await?,
        "text" => return steps::text(client, parse(body)?).await,
        "branches" => tree::branches(client, parse(body)?).await?,
        "images" => images::list(client).await?,
        "terminal" => return terminal::open(patient, parse(body)?).await,
        "type" => terminal::write(patient, parse(body)?).await?,
        "resize" => terminal::resize(patient, parse(body)?).await?,
        _ => return Err(Error::new(StatusCode::NOT_FOUND, "there is no such call: reload the page")),
    };
    Ok(reply::json(StatusCode::OK, budgets.replies.write(&answer)?))
}

/// Browsers tell only a secure origin where a request comes from, so the header is what always holds.
fn is_from_page(headers: &HeaderMap) -> bool {
    headers.contains_key(PAGE_HEADER)
        && headers.get("sec-fetch-site").is_none_or(|site| site == "same-origin")
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(body)).map_err(Error::invalid)
}
