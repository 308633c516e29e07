//! The URLs that `download_url` and `upload_url` make, which have a hash of the access token in place of it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use hyper::{HeaderMap, Method, StatusCode};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

use crate::e2b::context::{Caller, Context};
use crate::e2b::error::{Error, Result};
use crate::e2b::grant::Purpose;
use crate::e2b::instance::Instance;
use crate::e2b::json::now;
use crate::e2b::query::Query;

/// Anyone can start a search, so there is one at a time.
static SEARCH: Mutex<()> = Mutex::const_new(());

pub struct Signed {
    signature: String,
    /// What is hashed ahead of the token.
    subject: String,
    until_unix_s: Option<i64>,
}

impl Signed {
    pub fn of(
        query: &mut Query,
        method: &Method,
        path: Option<&str>,
        user: Option<&str>,
    ) -> Result<Option<Self>> {
        let operation = if method == Method::POST { "write" } else { "read" };
        let subject = format!("{}:{operation}:{}", path.unwrap_or_default(), user.unwrap_or_default());
        let until_unix_s = query.take("signature_expiration")?;
        Ok(query.take("signature")?.map(|signature| Self { signature, subject, until_unix_s }))
    }

    /// Also gives the sandbox. With `E2B_SANDBOX_URL` the URL names none, so it is the one whose token fits.
    pub async fn admit<'a>(
        self,
        context: Context<'a>,
        headers: &HeaderMap,
        sandbox: Option<&str>,
    ) -> Result<(Caller<'a>, String)> {
        if context.access.passes_tokens() {
            return Err(Error::unsupported(
                "signature",
                "where there are projects, send the header X-Access-Token",
            ));
        }
        let refused = |why| Error::new(StatusCode::UNAUTHORIZED, why);
        if self.until_unix_s.is_some_and(|until| until < now().as_secs().cast_signed()) {
            return Err(refused("signature is already expired"));
        }
        let candidates = match sandbox {
            Some(sandbox) => vec![sandbox.to_owned()],
            None => {
                let (_turn, upstream) = (SEARCH.lock().await, context.upstreams.for_token(None).await?);
                Instance::all(upstream.client().await?).await?.into_iter().map(|it| it.info.id).collect()
            }
        };
        let with_grant =
            |sandbox: String| (context.grants.seal(Purpose::Envd { sandbox: &sandbox }, None), sandbox);
        let signer = candidates.into_iter().map(with_grant).find(|(grant, _)| self.is_by(grant));
        let (grant, sandbox) = signer.ok_or_else(|| refused("the signature is that of no sandbox"))?;
        Ok((context.admit_grant(headers, Purpose::Envd { sandbox: &sandbox }, &grant).await?, sandbox))
    }

    fn is_by(&self, grant: &str) -> bool {
        let until = self.until_unix_s.map(|until| format!(":{until}")).unwrap_or_default();
        let hash = digest(&SHA256, format!("{}:{grant}{until}", self.subject).as_bytes());
        format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash))
            .as_bytes()
            .ct_eq(self.signature.as_bytes())
            .into()
    }
}
