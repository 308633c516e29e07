//! One exchange on a link.

use std::sync::Arc;

use event_listener::Event as Signal;
use futures_lite::future;

use super::{BACKLOG_BYTES, Link, MESSAGE_BYTES, Received};
use crate::limits::CHUNK_BYTES;
use crate::message::{Chunk, Stream};
use crate::mux::CallId;
use crate::schema::{Control, Protocol};
use crate::{Code, Fault, Result};

#[derive(Debug)]
pub struct Call<S: Protocol> {
    pub(super) link: Link<S>,
    pub(super) id: CallId,
    pub(super) changed: Arc<Signal>,
    /// The project that a call from the peer is confined to.
    pub project: Option<String>,
}

impl<S: Protocol> Call<S> {
    /// Counts what waits in this call as held for the peer of `other`, on whose behalf it was made.
    pub fn charge_to(&self, other: &Self) {
        let meter = other.link.0.meter.clone();
        self.link.lock().inbox(self.id).charge.move_to(meter);
    }

    /// The peer's next message. A fault that it sends, or the loss of the link, is the error.
    pub async fn receive(&self) -> Result<Received<S>> {
        self.link
            .wait(&self.changed, |state| {
                let inbox = state.inbox(self.id);
                if let Some((body, cost)) = inbox.messages.pop_front() {
                    inbox.charge.remove(MESSAGE_BYTES + cost);
                    state.mux.consumed(self.id, cost);
                    return Some(Ok(Received::More(body)));
                }
                inbox.last.clone().map(|last| last.map(Received::Last))
            })
            .await
    }

    /// The peer's next message, which must be a `T`.
    pub async fn expect<T: TryFrom<S, Error = Fault>>(&self) -> Result<T> {
        self.receive().await?.into_body().try_into()
    }

    /// The next of a series of `T`s, or `None` after the last.
    pub async fn next_item<T: TryFrom<S, Error = Fault>>(&self) -> Result<Option<T>> {
        match self.receive().await? {
            Received::More(body) if matches!(body.control(), Some(Control::EndOfInput)) => Ok(None),
            Received::Last(body) if matches!(body.control(), Some(Control::Done)) => Ok(None),
            Received::More(body) => body.try_into().map(Some),
            Received::Last(body) => Err(body.unexpected()),
        }
    }

    /// Sends a message once the peer has room for it. If the peer has ended the call the message is
    /// dropped, since a command need not read all its input; it is an error only if the call failed.
    pub async fn send(&self, body: impl Into<S>) -> Result<()> {
        let mut body = Some(body.into());
        future::or(self.link.has_room(BACKLOG_BYTES), async { Err(self.failed().await) }).await?;
        self.link
            .wait(&self.changed, |state| match &state.inbox(self.id).last {
                Some(Ok(_)) => Some(Ok(())),
                Some(Err(fault)) => Some(Err(fault.clone())),
                None => state
                    .mux
                    .can_send(self.id)
                    .then(|| body.take())?
                    .map(|body| state.mux.send(self.id, body)),
            })
            .await
    }

    /// Sends bytes of any length, as chunks.
    pub async fn send_bytes(&self, stream: Stream, bytes: &[u8]) -> Result<()> {
        for data in bytes.chunks(CHUNK_BYTES) {
            self.send(Chunk { stream, data: data.to_vec() }).await?;
        }
        Ok(())
    }

    /// Resolves if the peer cancels or fails the call, or the link is lost, even with messages unread.
    pub async fn failed(&self) -> Fault {
        self.link
            .wait(&self.changed, |state| state.inbox(self.id).last.as_ref()?.as_ref().err().cloned())
            .await
    }

    /// Whether any message has come from the peer.
    pub fn was_answered(&self) -> bool {
        let mut state = self.link.lock();
        let inbox = state.inbox(self.id);
        inbox.answered || inbox.last.is_some()
    }

    /// Does `work`, and drops it if the call fails first.
    pub async fn unless_failed<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        future::or(async { Err(self.failed().await) }, work).await
    }

    /// Joins this call to one made on its behalf, and gives that one's last message. Between two schemas, a
    /// message that only one of them has fails both calls.
    pub async fn relay<T>(&self, onward: &Call<T>) -> Result<S>
    where
        T: Protocol + TryFrom<S, Error: Into<Fault>>,
        S: TryFrom<T, Error: Into<Fault>>,
    {
        self.relay_showing(onward, async |_| ()).await
    }

    /// The same, and `observer` sees each answer but the last before it is passed on.
    pub async fn relay_showing<T>(&self, onward: &Call<T>, mut observer: impl AsyncFnMut(&T)) -> Result<S>
    where
        T: Protocol + TryFrom<S, Error: Into<Fault>>,
        S: TryFrom<T, Error: Into<Fault>>,
    {
        let answers = async {
            loop {
                match onward.receive().await? {
                    Received::More(body) => {
                        observer(&body).await;
                        self.send(S::try_from(body).map_err(Into::into)?).await?;
                    }
                    Received::Last(body) => return S::try_from(body).map_err(Into::into),
                }
            }
        };
        let input = async {
            loop {
                match self.receive().await? {
                    Received::More(body) => onward.send(T::try_from(body).map_err(Into::into)?).await?,
                    Received::Last(body) => {
                        onward.end(T::try_from(body.clone()).map_err(Into::into)?);
                        return Ok(body);
                    }
                }
            }
        };
        let outcome = self.unless_failed(future::or(answers, input)).await;
        // The callee must be able to tell a lost caller from one that cancelled.
        outcome.inspect_err(|fault| onward.end(fault.clone().into()))
    }

    /// Ends the call with its answer, or with the fault that prevented one.
    pub fn finish(self, outcome: Result<impl Into<S>>) {
        self.end(outcome.map_or_else(S::from, Into::into));
    }

    fn end(&self, body: S) {
        self.link.update(|state| state.mux.finish(self.id, body));
    }
}

impl<S: Protocol> Drop for Call<S> {
    fn drop(&mut self) {
        self.link.update(|state| {
            if state.inboxes.remove(&self.id).is_some_and(|inbox| inbox.last.is_none()) {
                state.mux.finish(self.id, Fault::new(Code::Cancelled, "the call was cancelled").into());
            }
        });
    }
}
