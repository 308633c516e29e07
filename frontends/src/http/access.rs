//! Who may call.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, Request, StatusCode};
use percent_encoding::percent_decode_str;
use subtle::ConstantTimeEq;

use super::reply::Refusal;

#[derive(Debug)]
pub struct Access {
    token: Option<String>,
    /// Goes by the socket's address and not the peer's, which a proxy would make look local.
    on_loopback: bool,
    passes_tokens: bool,
}

impl Access {
    pub fn new(bound_to: IpAddr, token: Option<String>, passes_tokens: bool) -> Self {
        Self { token, passes_tokens, on_loopback: is_loopback(bound_to) }
    }

    /// Gives the request's path, without the token that may lead it, and the token if it is still to be checked.
    pub fn admit<'a, B>(&self, request: &'a Request<B>) -> Result<(&'a str, Option<String>), Refusal> {
        let path = request.uri().path();
        let first = path.strip_prefix('/').and_then(|path| Some(path.split_once('/')?.0));
        let in_path = first.map(|first| (&path[1 + first.len()..], percent_decode_str(first).collect()));
        let mut offers = in_path.into_iter().chain(bearer(request).map(|token| (path, token.to_vec())));
        let (path, token) = offers
            .find(|(_, token)| self.passes_tokens || self.is_token(token))
            .unwrap_or((path, Vec::new()));
        let advice = "give the token as `Authorization: Bearer TOKEN`, or as in /TOKEN/run_code";
        Ok((path, self.check(request.headers(), &token, advice)?))
    }

    /// Gives `token` back if it is still to be checked. An empty one is none.
    pub fn check(&self, headers: &HeaderMap, token: &[u8], advice: &str) -> Result<Option<String>, Refusal> {
        if !token.is_empty() && (self.passes_tokens || self.is_token(token)) {
            Ok(self.passes_tokens.then(|| String::from_utf8_lossy(token).into()))
        } else if !self.is_open() {
            Err(Refusal::new(StatusCode::UNAUTHORIZED, format!("the token is missing or wrong: {advice}")))
        } else if authority(headers).is_some_and(|authority| names_loopback(&authority)) {
            Ok(None)
        } else {
            let rule = "without the node's token, the Host header must be localhost or a loopback address";
            Err(Refusal::new(StatusCode::FORBIDDEN, rule))
        }
    }

    /// Whether programs on this machine may call without a token.
    pub fn is_open(&self) -> bool {
        self.on_loopback && !self.passes_tokens
    }

    pub fn passes_tokens(&self) -> bool {
        self.passes_tokens
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    pub fn is_token(&self, given: &[u8]) -> bool {
        self.token.as_ref().is_some_and(|token| token.as_bytes().ct_eq(given).into())
    }
}

pub fn bearer<B>(request: &Request<B>) -> Option<&[u8]> {
    let (scheme, token) =
        request.headers().get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token.trim_ascii_start())
}

/// The name by which the client knows this server.
pub fn authority(headers: &HeaderMap) -> Option<Authority> {
    Authority::try_from(headers.get(HOST)?.as_bytes()).ok()
}

/// A web page can point its own name at loopback, but the browser still sends that name.
pub fn names_loopback(authority: &Authority) -> bool {
    let host = authority.host().trim_matches(['[', ']']);
    let last_label = host.rsplit('.').next().unwrap_or(host);
    last_label.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}
