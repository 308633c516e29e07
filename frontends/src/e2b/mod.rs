//! E2B's API. At E2B three servers answer it, and here one tells their requests apart:
//!
//! ```text
//! /sandboxes, /templates, …  with an API key       ─▶ api ─▶ builds
//! a sandbox's port 49983     with its access token ─▶ envd          commands and files
//! any other port             with a traffic token  ─▶ ports
//! ```
//!
//! All state is the node's: a sandbox's in its annotations and its deadline, and a template's in its image.

mod api;
mod builds;
mod context;
mod envd;
mod error;
mod grant;
mod input;
mod instance;
mod json;
mod network;
mod ports;
mod query;
mod template;
mod transfer;
mod users;

use dsec_proto::SandboxId;
use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::{HeaderMap, Request};

use crate::http::access::authority;
use crate::http::reply::Reply;
pub use context::Context;
use envd::Framing;
pub use envd::{Envelopes, Multipart, Piece};
use error::Error;
pub use grant::Grants;
use input::header;

/// That of envd, which is E2B's agent.
const ENVD_PORT: &str = "49983";

/// How the paths of the API begin, those that are not served too.
const API_ROOTS: [&str; 7] = ["sandboxes", "secrets", "snapshots", "templates", "v2", "v3", "volumes"];

pub enum Route {
    Api,
    /// A signed URL may name no sandbox.
    Envd {
        sandbox: Option<String>,
        framing: Option<Framing>,
    },
    Port {
        sandbox: String,
        port: String,
    },
}

impl Route {
    /// If the request is one of E2B's.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        let (headers, path) = (request.headers(), request.uri().path());
        // The host comes first, so that a page that one sandbox serves cannot send its requests to another.
        match in_host(headers).or_else(|| in_headers(headers)) {
            Some((sandbox, port)) if port != ENVD_PORT => Some(Self::Port { sandbox, port }),
            Some((sandbox, _)) => Some(Self::Envd { sandbox: Some(sandbox), framing: Framing::of(request) }),
            None if path == "/files" => Some(Self::Envd { sandbox: None, framing: None }),
            None => API_ROOTS.contains(&path.split('/').nth(1)?).then_some(Self::Api),
        }
    }

    pub async fn answer(&self, context: Context<'_>, request: Request<Incoming>) -> Reply {
        let has_own_origin = matches!(self, Self::Port { .. }) && in_host(request.headers()).is_some();
        let outcome = match self {
            Self::Api => api::answer(context, request).await,
            Self::Envd { sandbox, .. } => envd::answer(context, sandbox.as_deref(), request).await,
            Self::Port { sandbox, port } => ports::answer(context, sandbox, port, request).await,
        };
        let mut reply = outcome.unwrap_or_else(|error| self.refuse(error));
        if !has_own_origin {
            // What a sandbox sends must not run as the web page's origin, where it could read the page's token.
            let headers = reply.headers_mut();
            headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
            headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
            // A browser's cache goes by the URL alone, and would give it out later as one of the page's files.
            headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        }
        reply
    }

    pub fn refuse(&self, error: Error) -> Reply {
        match self {
            Self::Api => error.into(),
            Self::Envd { framing: Some(framing), .. } => framing.refuse(error.at_sandbox()),
            Self::Envd { .. } | Self::Port { .. } => error.at_sandbox().into(),
        }
    }
}

/// `PORT-ID.domain`
fn in_host(headers: &HeaderMap) -> Option<(String, String)> {
    let authority = authority(headers)?;
    let (port, sandbox) = authority.host().split('.').next()?.split_once('-')?;
    Some((sandbox.parse::<SandboxId>().ok()?.to_string(), port.into()))
}

fn in_headers(headers: &HeaderMap) -> Option<(String, String)> {
    let port = header(headers, "e2b-sandbox-port").unwrap_or(ENVD_PORT);
    Some((header(headers, "e2b-sandbox-id")?.into(), port.into()))
}
