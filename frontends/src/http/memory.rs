//! Bodies in memory, within a budget.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::limits::{CLIENT_TIMEOUT, MAX_BUFFERED_BYTES};
use super::reply::Refusal;

/// They are apart, so that a long queue cannot hold up the work that would shorten it.
#[derive(Debug, Default)]
pub struct Budgets {
    pub requests: Budget,
    pub replies: Budget,
}

#[derive(Debug)]
pub struct Budget(Arc<Semaphore>);

/// Bytes, with their share of a budget.
pub struct Held {
    pub bytes: Vec<u8>,
    pub share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)))
    }
}

impl Budget {
    /// Takes the whole share before the first byte, so that half-read bodies never wait for each other.
    pub async fn read(
        &self,
        mut body: Incoming,
        limit_bytes: usize,
        wait: Duration,
    ) -> Result<Held, Refusal> {
        let too_large = || {
            let limit = format!("the body is over the limit of {limit_bytes} bytes");
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, limit)
        };
        let declared = body.size_hint().exact().map(|length| length.try_into().unwrap_or(usize::MAX));
        let most_bytes = declared.unwrap_or(limit_bytes);
        if most_bytes > limit_bytes {
            return Err(too_large());
        }
        let share = timeout(wait, self.0.clone().acquire_many_owned(permits(most_bytes))).await;
        let Ok(Ok(mut share)) = share else {
            return Err(Refusal::try_again("other requests fill the memory for requests"));
        };

        let mut bytes = Vec::with_capacity(declared.unwrap_or(0));
        let read = async {
            while let Some(frame) = body.frame().await {
                let frame =
                    frame.map_err(|error| Refusal::invalid(format!("cannot read the body: {error}")))?;
                let data = frame.into_data().unwrap_or_default();
                if bytes.len() + data.len() > most_bytes {
                    return Err(too_large());
                }
                bytes.extend_from_slice(&data);
            }
            Ok(())
        };
        timeout(CLIENT_TIMEOUT, read).await.map_err(|_| {
            Refusal::new(StatusCode::REQUEST_TIMEOUT, format!("the body took more than {CLIENT_TIMEOUT:?}"))
        })??;
        drop(share.split(most_bytes - bytes.len()));
        Ok(Held { bytes, share })
    }

    /// The share is returned once the last of the bytes has been written.
    pub fn write(&self, value: &impl Serialize) -> Result<Bytes, Refusal> {
        let mut length = Counter(0);
        serde_json::to_writer(&mut length, value).map_err(Refusal::try_again)?;
        let share = self.share_for_reply(length.0)?;
        let mut bytes = Vec::with_capacity(length.0);
        serde_json::to_writer(&mut bytes, value).map_err(Refusal::try_again)?;
        Ok(Bytes::from_owner(Held { bytes, share }))
    }

    /// The same for a small reply that has been made already.
    pub fn hold(&self, bytes: Vec<u8>) -> Result<Bytes, Refusal> {
        Ok(Bytes::from_owner(Held { share: self.share_for_reply(bytes.len())?, bytes }))
    }

    fn share_for_reply(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let share = self.0.clone().try_acquire_many_owned(permits(bytes));
        share.map_err(|_| Refusal::try_again("unread replies fill the memory for replies"))
    }
}

fn permits(bytes: usize) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}

struct Counter(usize);

impl io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
