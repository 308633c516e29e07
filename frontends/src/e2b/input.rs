//! A request's headers, and its body as a stream.

use std::io::Write;
use std::mem;
use std::time::Duration;

use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::{Buf, Bytes, Incoming};
use hyper::{HeaderMap, StatusCode};
use tokio::time::timeout;

use super::error::{Error, Result};
use crate::http::client::Client;
use crate::http::limits::CLIENT_TIMEOUT;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The Content-Type without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    let given = header(headers, "content-type").and_then(|value| value.split(';').next());
    given.unwrap_or_default().trim().to_ascii_lowercase()
}

pub struct Input {
    body: Incoming,
    client: Client,
    /// For each piece.
    patience: Duration,
    unread: Bytes,
    gunzip: Option<MultiGzDecoder<Vec<u8>>>,
}

impl Input {
    pub fn new(body: Incoming) -> Self {
        Self { body, client: Client::current(), patience: CLIENT_TIMEOUT, unread: Bytes::new(), gunzip: None }
    }

    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Undoes the Content-Encoding.
    pub fn decoded(self, headers: &HeaderMap) -> Result<Self> {
        match header(headers, "content-encoding") {
            None | Some("identity") => Ok(self),
            Some("gzip") => Ok(self.gunzipped()),
            Some(_) => Err(Error::unsupported("Content-Encoding", "it can only be gzip")),
        }
    }

    /// For a body that may be gzip, with no header to say so.
    pub async fn sniffed(mut self) -> Result<Self> {
        while self.unread.len() < GZIP_MAGIC.len()
            && let Some(more) = self.receive().await?
        {
            self.unread = [&self.unread[..], &more].concat().into();
        }
        Ok(if self.unread.starts_with(&GZIP_MAGIC) { self.gunzipped() } else { self })
    }

    /// A piece may be empty. However well the body was compressed, none is large.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let not_gzip = |error| Error::invalid(format!("the body is not gzip: {error}"));
        if self.unread.is_empty() {
            match self.receive().await? {
                Some(piece) => self.unread = piece,
                None => {
                    let rest = self.gunzip.take().map(MultiGzDecoder::finish).transpose();
                    return Ok(rest.map_err(not_gzip)?.map(Bytes::from));
                }
            }
        }
        let Some(gunzip) = &mut self.gunzip else { return Ok(Some(mem::take(&mut self.unread))) };
        let taken = gunzip.write(&self.unread).map_err(not_gzip)?;
        self.unread.advance(taken);
        // One thread serves all clients.
        tokio::task::consume_budget().await;
        Ok(Some(mem::take(gunzip.get_mut()).into()))
    }

    fn gunzipped(self) -> Self {
        Self { gunzip: Some(MultiGzDecoder::new(Vec::new())), ..self }
    }

    async fn receive(&mut self) -> Result<Option<Bytes>> {
        let patience = self.patience;
        let stalled =
            |_| Error::new(StatusCode::REQUEST_TIMEOUT, format!("the body stalled for {patience:?}"));
        while let Some(frame) =
            timeout(patience, self.client.wait_for(self.body.frame())).await.map_err(stalled)?
        {
            let frame = frame.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?;
            if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
                return Ok(Some(data));
            }
        }
        Ok(None)
    }
}
