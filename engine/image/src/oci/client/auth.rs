//! Answering a registry's challenge, with a password or with a token from the service that it names.

use std::time::Instant;

use docker_credential::DockerCredential::{IdentityToken, UsernamePassword};
use reqwest::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};

use super::answers::{self, Challenge};
use super::transport::is_loopback;
use super::{Client, Failure, check_status};

const MAX_TOKEN_BYTES: u64 = 256 << 10;

/// What goes with each request to the registry.
#[derive(Clone, PartialEq, Eq)]
pub enum Authorization {
    None,
    Password,
    Token(String),
}

impl Client {
    /// The answer to `refusal`, which must be the registry's own, and not that of a host it redirects to.
    pub(super) fn authorize(&self, refusal: &Response, deadline: Instant) -> Result<Authorization, Failure> {
        let offers = refusal.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|it| it.to_str().ok());
        match answers::challenge(offers) {
            Some(Challenge::Bearer { realm, service }) => {
                self.token(realm, service, deadline).map(Authorization::Token)
            }
            _ if self.has_credentials() => Ok(Authorization::Password),
            _ => Ok(Authorization::None),
        }
    }

    pub(super) fn sign(&self, request: RequestBuilder, authorization: &Authorization) -> RequestBuilder {
        match (authorization, &self.credential) {
            (Authorization::Token(token), _) => request.bearer_auth(token),
            (Authorization::Password, Some(UsernamePassword(user, password))) => {
                request.basic_auth(user, Some(password))
            }
            _ => request,
        }
    }

    fn token(&self, mut realm: Url, service: Option<String>, deadline: Instant) -> Result<String, Failure> {
        if self.has_credentials() && !keeps_secrets(&self.root, &realm) {
            return Err(Failure::Unavailable(
                "its token service is not HTTPS, so it gets no credentials".into(),
            ));
        }
        // Never the challenge's own scope, which could be wider.
        let scope = format!("repository:{}:pull", self.repository.path.join("/"));
        let mut fields = vec![("scope", &*scope)];
        fields.extend(service.as_deref().map(|service| ("service", service)));
        let response = if let Some(IdentityToken(token)) = &self.credential {
            fields.extend([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "dsec")]);
            let mut form = self.root.clone();
            form.query_pairs_mut().extend_pairs(fields);
            let with_form = |request: RequestBuilder| {
                let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                request.body(form.query().unwrap_or_default().to_owned())
            };
            self.follow(Method::POST, realm, &Default::default(), with_form, deadline)?
        } else {
            realm.query_pairs_mut().extend_pairs(fields);
            let with_password = |request| self.sign(request, &Authorization::Password);
            self.follow(Method::GET, realm, &Default::default(), with_password, deadline)?
        };
        // That is how OAuth refuses a grant.
        if response.status() == StatusCode::BAD_REQUEST {
            return Err(Failure::Denied);
        }
        let json = self.transport.body(check_status(response)?, MAX_TOKEN_BYTES, deadline)?;
        let too_long = || Failure::Unavailable(format!("its token is over {} KiB", MAX_TOKEN_BYTES >> 10));
        answers::token(&json.ok_or_else(too_long)?)
            .ok_or_else(|| Failure::Unavailable("it sent a malformed token".into()))
    }
}

fn keeps_secrets(registry: &Url, realm: &Url) -> bool {
    realm.scheme() == "https" || (is_loopback(registry) && is_loopback(realm))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_never_cross_a_network_in_the_clear() {
        for (registry, realm, expected) in [
            ("https://registry.example", "https://auth.example", true),
            ("http://localhost:5000", "http://127.0.0.1:5001", true),
            ("https://registry.example", "http://registry.example", false),
            ("https://registry.example", "http://localhost", false),
            ("http://localhost:5000", "http://auth.example", false),
        ] {
            assert_eq!(
                keeps_secrets(&registry.parse().unwrap(), &realm.parse().unwrap()),
                expected,
                "{realm}"
            );
        }
    }
}
