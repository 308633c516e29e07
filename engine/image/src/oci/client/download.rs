//! A blob as a reader, which resumes where a connection broke.

use std::io::{self, Read};
use std::mem;

use bytes::{Buf, Bytes};
use reqwest::header::{CONTENT_RANGE, HeaderMap, HeaderValue, RANGE};
use reqwest::{Method, Response, StatusCode};

use super::retries::Retries;
use super::{Client, Failure, answers, header};
use crate::ArchiveError;
use crate::oci::manifest::{Descriptor, bad};
use crate::oci::sha256::{Hasher, Sha256};

/// It gives no more than the size in the blob's descriptor, and ends without an error only if the digest matches.
pub struct Download<'a> {
    client: &'a Client,
    digest: Sha256,
    size: u64,
    retries: Retries,
    body: Option<Body>,
    received: u64,
    hasher: Hasher,
    unread: Bytes,
    is_complete: bool,
}

struct Body {
    response: Response,
    /// Of its next byte in the blob. A registry that ignores `Range` starts again at 0.
    offset: u64,
}

impl<'a> Download<'a> {
    pub(super) fn new(
        client: &'a Client,
        &Descriptor { digest, size, .. }: &Descriptor,
        retries: Retries,
    ) -> Self {
        let (hasher, unread) = Default::default();
        Self { client, digest, size, retries, body: None, received: 0, hasher, unread, is_complete: false }
    }

    /// Takes one step: a piece, the end, or a pause after a failure.
    fn advance(&mut self) -> Result<(), Failure> {
        let mut body = self.body.take().map_or_else(|| self.request_rest(), Ok)?;
        let mut piece = match self.client.transport.next_piece(&mut body.response, self.retries.deadline()) {
            Ok(Some(piece)) => piece,
            _ if self.hasher.digest() == self.digest => {
                self.is_complete = true;
                return Ok(());
            }
            _ if self.received == self.size => return Err(self.wrong_digest()),
            Ok(None) => return self.retries.absorb(Failure::Transient("a download broke off".into())),
            Err(failure) => return self.retries.absorb(failure),
        };
        let end = body.offset + piece.len() as u64;
        if end > self.size {
            return Err(Failure::BadImage(bad("a blob is larger than its manifest says")));
        }
        let start = mem::replace(&mut body.offset, end);
        if end > self.received {
            piece.advance(usize::try_from(self.received - start).expect("it is within the piece"));
            self.hasher.update(&piece);
            (self.unread, self.received) = (piece, end);
            self.retries.note_progress();
        }
        self.body = Some(body);
        Ok(())
    }

    /// Asks by digest alone. The `urls` of a descriptor could send the node anywhere.
    fn request_rest(&mut self) -> Result<Body, Failure> {
        let (client, path, mut headers) = (self.client, format!("blobs/{}", self.digest), HeaderMap::new());
        if self.received > 0 {
            let range = HeaderValue::try_from(format!("bytes={}-", self.received));
            headers.insert(RANGE, range.expect("it is ASCII"));
        }
        let response = self.retries.run(|deadline| client.ask(Method::GET, &path, &headers, deadline))?;
        let offset = match response.status() {
            // It has no more than what did not match.
            StatusCode::RANGE_NOT_SATISFIABLE => return Err(self.wrong_digest()),
            StatusCode::PARTIAL_CONTENT => header(&response, CONTENT_RANGE).and_then(answers::range_start),
            _ => Some(0),
        };
        match offset {
            Some(offset) if offset <= self.received => Ok(Body { response, offset }),
            _ => Err(Failure::Unavailable("it sent another range than was asked for".into())),
        }
    }

    fn wrong_digest(&self) -> Failure {
        ArchiveError::WrongDigest(self.digest.to_string()).into()
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !self.is_complete {
            self.advance().map_err(|failure| {
                io::Error::other(match failure {
                    Failure::Absent => bad(format!("the registry lacks its blob {}", self.digest)),
                    failure => self.client.explain(failure),
                })
            })?;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
