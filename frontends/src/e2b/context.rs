//! What a request may use of the server, and whom it acts for.

use std::sync::Arc;

use dsec_sdk::Client;
use hyper::{HeaderMap, StatusCode};

use super::error::{Error, Result};
use super::grant::{Grants, Purpose};
use super::input::header;
use crate::http::access::Access;
use crate::http::memory::Budgets;
use crate::upstream::{Upstream, Upstreams};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub access: &'a Access,
    pub upstreams: &'a Upstreams,
    pub budgets: &'a Budgets,
    pub grants: &'a Grants,
}

/// A request that has been let in.
pub struct Caller<'a> {
    pub context: Context<'a>,
    pub upstream: Arc<Upstream>,
    pub client: Client,
    /// Its project's, where there are projects.
    token: Option<String>,
}

impl<'a> Context<'a> {
    /// Even where any key will do, one is required: a web page cannot send that header to another site.
    pub async fn admit_key(self, headers: &HeaderMap) -> Result<Caller<'a>> {
        let key = header(headers, "x-api-key");
        let key =
            key.ok_or_else(|| Error::new(StatusCode::UNAUTHORIZED, "the header X-API-Key is missing"))?;
        // The SDKs take only keys of this form.
        let spelt_in_hex = key.strip_prefix("e2b_").and_then(|digits| hex::decode(digits).ok());
        let token = spelt_in_hex.filter(|_| !self.access.is_token(key.as_bytes())).unwrap_or(key.into());
        self.acting_for(self.access.check(headers, &token, "the API key is e2b_ and the token in hex")?).await
    }

    pub async fn admit_grant(
        self,
        headers: &HeaderMap,
        purpose: Purpose<'_>,
        grant: &str,
    ) -> Result<Caller<'a>> {
        let wrong = || Error::new(StatusCode::UNAUTHORIZED, "the access token is missing or wrong");
        let token = self.grants.open(purpose, grant).ok_or_else(wrong)?;
        // Anyone could have sealed such a grant.
        if self.access.is_open() && !self.access.has_token() {
            return self.admit_local(headers).await;
        }
        self.acting_for(token).await
    }

    /// For a request that brings nothing.
    pub async fn admit_local(self, headers: &HeaderMap) -> Result<Caller<'a>> {
        let advice = "send the sandbox's traffic token as E2b-Traffic-Access-Token";
        self.acting_for(self.access.check(headers, &[], advice)?).await
    }

    async fn acting_for(self, token: Option<String>) -> Result<Caller<'a>> {
        let upstream = self.upstreams.for_token(token.clone()).await?;
        Ok(Caller { context: self, client: upstream.client().await?.clone(), upstream, token })
    }
}

impl Caller<'_> {
    pub fn grant(&self, purpose: Purpose) -> String {
        self.context.grants.seal(purpose, self.token.as_deref())
    }
}
