//! The calls that take an API key.

mod create;
mod describe;
mod list;
mod metrics;
mod page;
mod sandboxes;
mod snapshots;
mod templates;

use hyper::Request;
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use super::builds;
use super::context::Context;
use super::error::{Error, Result};
use super::instance::DEFAULT_TIMEOUT_S;
use super::json;
use super::query::Query;
use crate::http::reply::Reply;

/// The default of the calls that have no second version.
const SHORT_TIMEOUT_S: u32 = 15;

pub async fn answer(context: Context<'_>, request: Request<Incoming>) -> Result<Reply> {
    let (head, body) = request.into_parts();
    let decode = |part| percent_decode_str(part).decode_utf8_lossy();
    let path: Vec<_> = head.uri.path().split('/').skip(1).map(decode).collect();
    let path: Vec<&str> = path.iter().map(AsRef::as_ref).collect();
    let (route, headers, query) = ((head.method.as_str(), &path[..]), &head.headers, Query::of(&head.uri));
    // Its URL is its only credential.
    if let ("PUT", ["templates", "files", hash]) = route {
        return builds::upload(context, headers, hash, query, body).await;
    }

    let caller = &context.admit_key(headers).await?;
    let held = json::read_bytes(context.budgets, body).await?;
    let body = &held.bytes[..];
    match route {
        ("GET", ["v2", "sandboxes"]) => return list::sandboxes(caller, query).await,
        ("GET", ["sandboxes", id, "metrics"]) => return metrics::sample(caller, id, query).await,
        ("GET", ["snapshots"]) => return snapshots::list(caller, query).await,
        ("GET", ["templates", name, "builds", id, "status"]) => {
            return builds::status(caller, name, id, query).await;
        }
        ("GET", ["sandboxes"] | ["sandboxes", "metrics"] | [.., "logs"]) => {
            return Err(Error::no_route(&head.method, head.uri.path()));
        }
        _ => query.finish()?,
    }
    match route {
        ("POST", ["sandboxes"]) => create::create(caller, headers, json::parse(body)?, SHORT_TIMEOUT_S).await,
        ("POST", ["v2", "sandboxes"]) => {
            create::create(caller, headers, json::parse(body)?, DEFAULT_TIMEOUT_S).await
        }
        ("POST", ["sandboxes", id, "fork"]) => {
            create::fork(caller, headers, id, json::parse(body)?, SHORT_TIMEOUT_S).await
        }
        ("GET", ["sandboxes", id]) => sandboxes::get(caller, headers, id).await,
        ("DELETE", ["sandboxes", id]) => sandboxes::kill(caller, id).await,
        ("POST", ["sandboxes", id, "connect"] | ["v2", "sandboxes", id, "connect"]) => {
            sandboxes::connect(caller, headers, id, json::parse(body)?).await
        }
        ("POST", ["sandboxes", id, "pause"]) => sandboxes::pause(caller, id, json::parse(body)?).await,
        ("POST", ["sandboxes", id, "timeout"]) => {
            sandboxes::set_timeout(caller, id, json::parse(body)?).await
        }
        ("PUT", ["sandboxes", id, "network"]) => sandboxes::set_network(caller, id, json::parse(body)?).await,
        ("POST", ["sandboxes", id, "snapshots"]) => snapshots::take(caller, id, json::parse(body)?).await,

        ("POST", ["v3", "templates"]) => builds::request(caller, json::parse(body)?).await,
        ("GET", ["templates", _, "files", hash]) => builds::upload_link(caller, headers, hash).await,
        ("POST", ["v2", "templates", name, "builds", id]) => {
            builds::start(caller, name, id, json::parse(body)?).await
        }
        ("GET", ["templates", "aliases", alias]) => templates::exists(caller, alias).await,
        ("GET", ["templates", name, "tags"]) => templates::tags(caller, name).await,
        ("POST", ["templates", "tags"]) => templates::assign_tags(caller, json::parse(body)?).await,
        ("DELETE", ["templates", "tags"]) => templates::remove_tags(caller, json::parse(body)?).await,
        ("DELETE", ["templates", name]) => templates::remove(caller, name).await,
        _ => Err(Error::no_route(&head.method, head.uri.path())),
    }
}
