//! Who may call.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::uri::Authority;
use hyper::{Request, StatusCode};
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
        if let Some((path, token)) = offers.find(|(_, token)| self.passes_tokens || self.is_token(token)) {
            Ok((path, self.passes_tokens.then(|| String::from_utf8_lossy(&token).into())))
        } else if !self.on_loopback || self.passes_tokens {
            let advice = "give the token as `Authorization: Bearer TOKEN`, or as in /TOKEN/run_code";
            Err(Refusal::new(StatusCode::UNAUTHORIZED, format!("the token is missing or wrong: {advice}")))
        } else if names_loopback(request) {
            Ok((path, None))
        } else {
            let rule = "without the node's token, the Host header must be localhost or a loopback address";
            Err(Refusal::new(StatusCode::FORBIDDEN, rule))
        }
    }

    fn is_token(&self, given: &[u8]) -> bool {
        self.token.as_ref().is_some_and(|token| token.as_bytes().ct_eq(given).into())
    }
}

fn bearer<B>(request: &Request<B>) -> Option<&[u8]> {
    let (scheme, token) =
        request.headers().get(AUTHORIZATION)?.as_bytes().split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token.trim_ascii_start())
}

/// A web page can point its own name at loopback, but the browser still sends that name.
fn names_loopback<B>(request: &Request<B>) -> bool {
    let authority = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}
