//! What a client sent.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, StatusCode};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::peer::Peer;
use crate::failure::{Failure, Result};

/// How long a client may be silent in the middle of a request.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Linux takes 2 MiB of arguments and variables, which JSON may write longer.
const MAX_JSON_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub struct Request {
    pub method: Method,
    /// Decoded, and without the API's version.
    pub path: String,
    pub headers: HeaderMap,
    query: Vec<(String, String)>,
    body: Incoming,
    pub(super) upgrade: Option<OnUpgrade>,
    pub(super) peer: Arc<Peer>,
}

impl Request {
    pub(super) fn new(request: hyper::Request<Incoming>, peer: Arc<Peer>) -> Self {
        let (mut head, body) = request.into_parts();
        let path = percent_decode_str(head.uri.path()).decode_utf8_lossy();
        let is_version = |rest: &&str| rest.starts_with(|first: char| first.is_ascii_digit());
        let versioned =
            path.strip_prefix("/v").filter(is_version).and_then(|rest| Some(&rest[rest.find('/')?..]));
        Self {
            path: versioned.unwrap_or(&path).into(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            upgrade: head.extensions.remove(),
            method: head.method,
            headers: head.headers,
            body,
            peer,
        }
    }

    pub fn parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.query
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()))
            .filter(|(_, value)| !value.is_empty())
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.parameters().filter(|(own, _)| *own == name).map(|(_, value)| value).collect()
    }

    /// An empty one counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        self.text(name).ok_or_else(|| Failure::invalid(format!("the parameter {name} is missing")))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| !["0", "no", "false", "none"].contains(&&*value.to_lowercase()))
    }

    pub fn parsed<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        self.read(name, |text| text.parse().ok())
    }

    pub fn time(&self, name: &str) -> Result<Option<f64>> {
        Ok(self.read(name, crate::time::parse)?.filter(|unix_s| *unix_s != 0.0))
    }

    pub fn json_parameter<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        Ok(self
            .read(name, |text| serde_json::from_str::<Option<T>>(text).ok())?
            .flatten()
            .unwrap_or_default())
    }

    /// An empty body is an empty object.
    pub async fn json(&mut self) -> Result<Map<String, Value>> {
        let mut bytes = Vec::new();
        while let Some(more) = self.next_bytes(bytes.len() as u64, MAX_JSON_BYTES).await? {
            bytes.extend_from_slice(&more);
        }
        if bytes.trim_ascii().is_empty() {
            return Ok(Map::new());
        }
        let parsed = serde_json::from_slice::<Option<_>>(&bytes);
        Ok(parsed
            .map_err(|error| Failure::invalid(format!("the body is no JSON object: {error}")))?
            .unwrap_or_default())
    }

    /// All of it comes first, so that a client that vanishes has changed nothing.
    pub async fn spool(&mut self) -> Result<NamedTempFile> {
        let spool = NamedTempFile::new()?;
        let (mut file, mut length) = (tokio::fs::File::from_std(spool.reopen()?), 0);
        while let Some(more) = self.next_bytes(length, dsec_archive::MAX_BYTES).await? {
            file.write_all(&more).await?;
            length += more.len() as u64;
        }
        file.flush().await?;
        Ok(spool)
    }

    async fn next_bytes(&mut self, so_far: u64, most: u64) -> Result<Option<Bytes>> {
        if so_far.saturating_add(self.body.size_hint().lower()) > most {
            return Err(Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {most} bytes"),
            ));
        }
        let silent = |_| {
            Failure::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("no more of the body came for {CLIENT_TIMEOUT:?}"),
            )
        };
        let frame = timeout(CLIENT_TIMEOUT, self.body.frame()).await.map_err(silent)?.transpose();
        let frame = frame.map_err(|error| Failure::invalid(format!("cannot read the body: {error}")))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    fn read<T>(&self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let read = |text| {
            parse(text).ok_or_else(|| Failure::invalid(format!("invalid value for {name}: {text:.200}")))
        };
        self.text(name).map(read).transpose()
    }
}
