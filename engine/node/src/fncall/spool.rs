//! A call's input and output in memory, so that no permit waits for a slow caller. The input is read before the call
//! gets its permit, and the output is sent after it has given that back.
//!
//! What does not fit goes at the caller's pace, with the permit held, and for a short time only.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use dsec_proto::limits::MAX_FNCALL_DATA_BYTES;
use dsec_proto::link::{Call, Received};
use dsec_proto::schema::Protocol;
use dsec_proto::{Body, Code, Fault, Result};

use crate::timer::Timer;

/// On the whole node, for input and as much again for output.
const MAX_BYTES: usize = 512 << 20;
/// What each call may hold besides, so that large ones cannot crowd out the usual ones.
const OWN_BYTES: usize = 256 << 10;
/// About what a message takes beyond its data.
const MESSAGE_BYTES: usize = 128;

/// How long a caller may keep a permit waiting, in all.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long it may leave a message unread that holds only memory.
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);

static INPUT_BYTES: AtomicUsize = AtomicUsize::new(0);
static OUTPUT_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The schema of whoever makes the call: a client, or a shard on its behalf.
pub trait Caller: Protocol + TryFrom<Body, Error: Into<Fault>> + TryInto<Body, Error: Into<Fault>> {}

impl Caller for Body {}
impl Caller for dsec_proto::shard::Body {}

#[derive(Debug)]
pub struct Spool<'a, S: Caller> {
    pub call: &'a Call<S>,
    timer: &'a Timer,
    input: Buffer,
    output: Buffer,
    /// What is left of it.
    patience: Duration,
}

#[derive(Debug)]
struct Buffer {
    messages: VecDeque<Body>,
    bytes: usize,
    /// What all calls hold beyond their own bytes.
    total: &'static AtomicUsize,
}

/// Whether more input follows this message.
pub fn is_input(body: &Body) -> bool {
    matches!(body, Body::Part(_) | Body::Chunk(_))
}

impl<'a, S: Caller> Spool<'a, S> {
    pub fn new(call: &'a Call<S>, timer: &'a Timer, patience: Duration) -> Self {
        Self { call, timer, input: Buffer::new(&INPUT_BYTES), output: Buffer::new(&OUTPUT_BYTES), patience }
    }

    /// Reads to the end of the input, or until there is no room. The request itself takes `request_bytes` meanwhile.
    pub async fn read_ahead(&mut self, request_bytes: usize) -> Result<()> {
        self.input.resize(request_bytes);
        while self.input.has_room()
            && self.input.bytes <= request_bytes + 2 * MAX_FNCALL_DATA_BYTES
            && self.input.messages.back().is_none_or(is_input)
        {
            self.input.push(next(self.call).await?);
        }
        self.input.resize(self.input.bytes - request_bytes);
        Ok(())
    }

    pub async fn receive(&mut self) -> Result<Body> {
        match self.input.pop() {
            Some(body) => Ok(body),
            None => self.wait(next(self.call), "send its input").await,
        }
    }

    pub async fn send(&mut self, body: Body) -> Result<()> {
        self.output.push(body);
        while !self.output.has_room()
            && let Some(body) = self.output.pop()
        {
            self.wait(send(self.call, body), "read the result").await?;
        }
        Ok(())
    }

    /// Sends the rest of the output.
    pub async fn flush(mut self) -> Result<()> {
        while let Some(body) = self.output.pop() {
            self.patience = READ_TIMEOUT;
            self.wait(send(self.call, body), "read the result").await?;
        }
        Ok(())
    }

    async fn wait<T>(&mut self, step: impl Future<Output = Result<T>>, what: &str) -> Result<T> {
        let end = self.timer.now() + self.patience;
        let outcome = self.timer.before(end, step).await;
        self.patience = end.saturating_sub(self.timer.now());
        outcome.unwrap_or_else(|| {
            Err(Fault::new(Code::Unavailable, format!("the caller was too slow to {what}")))
        })
    }
}

async fn next<S: Caller>(call: &Call<S>) -> Result<Body> {
    match call.receive().await? {
        Received::More(body) => body.try_into().map_err(Into::into),
        Received::Last(body) => Err(body.unexpected()),
    }
}

async fn send<S: Caller>(call: &Call<S>, body: Body) -> Result<()> {
    call.send(S::try_from(body).map_err(Into::into)?).await
}

impl Buffer {
    fn new(total: &'static AtomicUsize) -> Self {
        Self { messages: VecDeque::new(), bytes: 0, total }
    }

    fn has_room(&self) -> bool {
        self.bytes <= OWN_BYTES || self.total.load(Relaxed) <= MAX_BYTES
    }

    fn push(&mut self, body: Body) {
        self.resize(self.bytes + size(&body));
        self.messages.push_back(body);
    }

    fn pop(&mut self) -> Option<Body> {
        self.messages.pop_front().inspect(|body| self.resize(self.bytes - size(body)))
    }

    fn resize(&mut self, bytes: usize) {
        let [old, new] = [self.bytes, bytes].map(|bytes| bytes.saturating_sub(OWN_BYTES));
        if old != new {
            self.total.fetch_add(new.wrapping_sub(old), Relaxed);
        }
        self.bytes = bytes;
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.resize(0);
    }
}

fn size(body: &Body) -> usize {
    MESSAGE_BYTES
        + match body {
            Body::Chunk(chunk) => chunk.data.len(),
            Body::Part(part) => part.path.as_ref().map_or(0, String::len),
            _ => 0,
        }
}
