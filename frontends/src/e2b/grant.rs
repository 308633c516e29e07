//! Tokens that reach one thing. The SDKs send the API key only to the API, and one of these everywhere else.
//!
//! A grant is the project's token, sealed for its purpose. So no server need remember it, its holder cannot read it,
//! and it ends when that token is revoked.

use std::{fmt, io};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// A sandbox's commands, files and ports.
    Envd { sandbox: &'a str },
    /// Only its ports.
    Traffic { sandbox: &'a str },
    /// The files of one step of a build.
    Upload { hash: &'a str, until_unix_s: u64 },
}

impl fmt::Display for Purpose<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Envd { sandbox } => write!(formatter, "envd {sandbox}"),
            Self::Traffic { sandbox } => write!(formatter, "traffic {sandbox}"),
            Self::Upload { hash, until_unix_s } => write!(formatter, "upload {until_unix_s} {hash}"),
        }
    }
}

pub struct Grants {
    key: LessSafeKey,
    nonce_key: [u8; 32],
}

impl Grants {
    /// With no token of the operator's, the keys are no secret. That will do only while grants hold none either.
    pub fn new(operator_token: Option<&str>, passes_tokens: bool) -> io::Result<Self> {
        let secret = match operator_token {
            None if passes_tokens => dsec_sdk::wire::random_key().map_err(io::Error::other)?,
            token => token.unwrap_or_default().to_owned(),
        };
        let derive = |context| blake3::derive_key(context, secret.as_bytes());
        let key = UnboundKey::new(&CHACHA20_POLY1305, &derive("dsec E2B grant")).expect("it has 32 bytes");
        Ok(Self { key: LessSafeKey::new(key), nonce_key: derive("dsec E2B grant nonce") })
    }

    /// The nonce is a keyed hash of all that is sealed. So it is never used for two messages, and a grant is the same
    /// each time, as a signed URL needs.
    pub fn seal(&self, purpose: Purpose, token: Option<&str>) -> String {
        let (purpose, mut sealed) = (purpose.to_string(), token.unwrap_or_default().as_bytes().to_vec());
        let (mut hasher, mut nonce) = (blake3::Hasher::new_keyed(&self.nonce_key), [0; NONCE_LEN]);
        hasher
            .update(blake3::hash(purpose.as_bytes()).as_bytes())
            .update(&sealed)
            .finalize_xof()
            .fill(&mut nonce);
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut sealed)
            .expect("a token is short");
        BASE64_URL_SAFE_NO_PAD.encode([&nonce[..], &sealed].concat())
    }

    /// Gives what [`Self::seal`] was given, if that made `grant` for this purpose.
    pub fn open(&self, purpose: Purpose, grant: &str) -> Option<Option<String>> {
        let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(grant).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let token = self.key.open_in_place(nonce, Aad::from(purpose.to_string()), sealed).ok()?;
        Some((!token.is_empty()).then(|| String::from_utf8_lossy(token).into()))
    }
}

/// Leaves out the keys.
impl fmt::Debug for Grants {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Grants").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_opens_only_for_its_purpose_and_under_its_key() {
        let [ours, after_restart, others] =
            ["a", "a", "b"].map(|token| Grants::new(Some(token), true).unwrap());
        let purpose = Purpose::Envd { sandbox: "one" };
        let grant = ours.seal(purpose, Some("secret"));
        assert_eq!(after_restart.open(purpose, &grant), Some(Some("secret".into())));
        assert_eq!(others.open(purpose, &grant), None);
        assert_eq!(ours.open(Purpose::Envd { sandbox: "two" }, &grant), None);
        assert_eq!(ours.open(Purpose::Traffic { sandbox: "one" }, &grant), None);
        assert_eq!(ours.open(purpose, ""), None);
    }
}
