//! Bodies in memory, within a budget.

use std::io;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Incoming};
use serde::Serialize;
use tokio::time::{Instant, timeout};

use super::client::Client;
use super::limits::{CLIENT_TIMEOUT, MAX_BUFFERED_BYTES};
use super::pool::{Pool, Share};
use super::reply::Refusal;

const SMALL_REPLY_BYTES: usize = 16 << 10;
/// A body that has come this far takes all of its share. Or large ones could each hold a part, and none finish.
const EARNEST_BYTES: usize = 1 << 20;

/// They are apart, so that a long queue cannot hold up the work that would shorten it.
#[derive(Debug)]
pub struct Budgets {
    pub requests: Budget,
    pub replies: Budget,
}

#[derive(Clone, Debug)]
pub struct Budget(Pool);

/// Bytes, with their share of a budget.
pub struct Held {
    pub bytes: Vec<u8>,
    pub share: Share,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Default for Budgets {
    fn default() -> Self {
        let budget = |what| Budget(Pool::new(what, MAX_BUFFERED_BYTES));
        Self { requests: budget("memory for requests"), replies: budget("memory for replies") }
    }
}

impl Budget {
    /// A body takes its share as it comes, so that one which is only announced holds nothing.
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
        if body.size_hint().lower() > limit_bytes as u64 {
            return Err(too_large());
        }
        let (client, announced) =
            (Client::current(), usize::try_from(body.size_hint().lower()).unwrap_or_default());
        let mut shared = 0;
        let (mut bytes, mut share, mut wait) = (Vec::new(), self.0.share_for(client.clone()), wait);
        let read = async {
            while let Some(frame) = client.wait_for(body.frame()).await {
                let frame =
                    frame.map_err(|error| Refusal::invalid(format!("cannot read the body: {error}")))?;
                let (data, start) = (frame.into_data().unwrap_or_default(), Instant::now());
                let arrived = bytes.len() + data.len();
                if arrived > limit_bytes {
                    return Err(too_large());
                }
                let needed = if arrived > EARNEST_BYTES { arrived.max(announced) } else { arrived };
                if needed > shared {
                    let grown = timeout(wait, share.grow(needed - shared)).await;
                    grown.map_err(|_| Refusal::try_again("other requests fill the memory for requests"))?;
                    shared = needed;
                }
                wait = wait.saturating_sub(start.elapsed());
                bytes.extend_from_slice(&data);
            }
            Ok(())
        };
        timeout(CLIENT_TIMEOUT, read).await.map_err(|_| {
            Refusal::new(StatusCode::REQUEST_TIMEOUT, format!("the body took more than {CLIENT_TIMEOUT:?}"))
        })??;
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

    /// A reply cannot wait for room, so slow readers go while half is still free, which takes any one reply. A small one
    /// is soon in the kernel's buffer, and takes no share.
    fn share_for_reply(&self, bytes: usize) -> Result<Share, Refusal> {
        let mut share = self.0.share_for(Client::current());
        let has_room = bytes <= SMALL_REPLY_BYTES || share.try_grow(bytes);
        if self.0.is_half_used() {
            self.0.shed();
        }
        has_room
            .then_some(share)
            .ok_or_else(|| Refusal::try_again("unread replies fill the memory for replies"))
    }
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::http::client::CURRENT;
    use crate::http::limits::MAX_LAG;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn only_a_reader_that_is_behind_gives_up_its_reply() {
        let budget = Budget(Pool::new("memory", 8 * MIB));
        let clients = <[Client; 4]>::default();
        let [deaf, quick, served, newcomer] = &clients;
        let reply_to = |client: &Client| CURRENT.sync_scope(client.clone(), || budget.hold(vec![0; MIB]));
        let dropped = || clients.each_ref().map(|client| client.dropped().now_or_never().is_some());

        let mut replies = [deaf, quick, served].map(|client| reply_to(client).unwrap()).to_vec();
        let _waits = [deaf.wait(), quick.wait()];
        tokio::time::sleep(MAX_LAG + Duration::from_millis(50)).await;
        deaf.note_moved(1000);
        quick.note_moved(1000 * MIB);
        replies.push(reply_to(newcomer).unwrap());
        assert_eq!(dropped(), [false; 4]);
        replies.push(reply_to(newcomer).unwrap());
        assert_eq!(dropped(), [true, false, false, false]);
    }
}
