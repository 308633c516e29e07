//! The one call on which a gateway locks and records all new keys at a node.
//!
//! One batch is under way at a time, and the next takes all that has come meanwhile. So under load a key costs a part
//! of a message, and not messages of its own.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{KeyBatch, KeyChoice, KeyLock, KeyReply};
use dsec_proto::{Call, Link, Result};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, timeout};
use tracing::debug;

/// Of each kind in one batch. A create has one of each at most, and none while the line [is stalled](KeyLine::works).
const MAX_STEPS: usize = 4096;
/// How long a step that nobody waits for yet may wait for company.
const LINGER: Duration = Duration::from_millis(10);
/// A batch waits for the node's journal, which takes well under a millisecond.
const STALL: Duration = Duration::from_secs(1);

/// What a batch is answered, or `None` if the call has ended.
pub type Reply = Rc<SetOnce<Option<KeyReply>>>;

#[derive(Debug, Default)]
pub struct KeyLine {
    /// The oldest first. None has been sent.
    batches: RefCell<VecDeque<(KeyBatch, Reply)>>,
    under_way: RefCell<Option<Reply>>,
    sent: Cell<Option<Instant>>,
    has_steps: Notify,
    is_urgent: Cell<bool>,
    has_ended: Cell<bool>,
    tickets: Cell<u64>,
}

/// A key's lock, if the node has granted it, until this is dropped.
#[derive(Debug)]
pub struct Ticket {
    line: Rc<KeyLine>,
    number: u64,
    lock: Reply,
}

struct EndOnDrop<'a>(&'a KeyLine);

impl KeyLine {
    pub fn works(&self) -> bool {
        !self.has_ended.get() && self.sent.get().is_none_or(|sent| sent.elapsed() < STALL)
    }

    /// Asks which of `hashes` the node knows.
    pub fn screen(&self, hashes: &[u64]) -> Reply {
        self.add(true, |batch| batch.hashes.extend(hashes))
    }

    /// It goes out with the question about its hash.
    pub fn lock(self: &Rc<Self>, key: &str, hash: u64) -> Ticket {
        let number = self.tickets.replace(self.tickets.get() + 1) << 16 | hash & 0xffff;
        let lock = self.add(false, |batch| batch.locks.push(KeyLock { ticket: number, key: key.into() }));
        Ticket { line: self.clone(), number, lock }
    }

    /// It never resolves. If the node ends the call, all later steps fail, and keys take the slow way.
    pub async fn run<T>(&self, link: &Link) -> T {
        let end = EndOnDrop(self);
        let Err(fault) = self.exchange(link).await;
        debug!(%fault, "a node takes no batches of keys");
        drop(end);
        std::future::pending().await
    }

    async fn exchange(&self, link: &Link) -> Result<std::convert::Infallible> {
        let mut open: Option<Call> = None;
        loop {
            let batch = self.next_batch().await;
            self.sent.set(Some(Instant::now()));
            let call = match open.take() {
                Some(call) => call.send(batch).await.map(|()| call)?,
                None => link.call(batch).await?,
            };
            let answer = open.insert(call).expect().await?;
            self.sent.set(None);
            let _ = self.under_way.take().expect("a batch was sent").set(Some(answer));
        }
    }

    async fn next_batch(&self) -> KeyBatch {
        while self.batches.borrow().is_empty() {
            self.has_steps.notified().await;
        }
        let urgency = async {
            while !self.is_urgent.get() {
                self.has_steps.notified().await;
            }
        };
        let _ = timeout(LINGER, urgency).await;
        let mut batches = self.batches.borrow_mut();
        let (batch, reply) = batches.pop_front().expect("there is one");
        self.is_urgent.set(!batches.is_empty());
        self.under_way.replace(Some(reply));
        batch
    }

    fn add(&self, is_urgent: bool, step: impl FnOnce(&mut KeyBatch)) -> Reply {
        if self.has_ended.get() {
            return Rc::new(SetOnce::new_with(Some(None)));
        }
        let mut batches = self.batches.borrow_mut();
        if batches.is_empty() || (is_urgent && !self.is_urgent.get()) {
            self.has_steps.notify_one();
        }
        self.is_urgent.update(|was| was || is_urgent);
        let is_full = |KeyBatch { hashes, locks, choices, unlocks }: &KeyBatch| {
            hashes.len().max(locks.len()).max(choices.len()).max(unlocks.len()) >= MAX_STEPS
        };
        if batches.back().is_none_or(|(batch, _)| is_full(batch)) {
            batches.push_back(Default::default());
        }
        let (batch, reply) = batches.back_mut().expect("one was just added");
        step(batch);
        reply.clone()
    }
}

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        let KeyLine { batches, under_way, has_ended, .. } = self.0;
        has_ended.set(true);
        for reply in batches.take().into_iter().map(|(_, reply)| reply).chain(under_way.take()) {
            let _ = reply.set(None);
        }
    }
}

impl Ticket {
    pub async fn is_granted(&self) -> bool {
        self.is_accepted(&self.lock).await
    }

    /// Tells whether the node has journalled where the key's sandbox is going.
    pub async fn record(&self, node: Option<u32>) -> bool {
        let choice = KeyChoice { ticket: self.number, node };
        self.is_accepted(&self.line.add(true, |batch| batch.choices.push(choice))).await
    }

    /// For a caller that is about to wait for this very lock.
    pub fn unlock_now(self) {
        let line = self.line.clone();
        drop(self);
        line.add(true, |_| ());
    }

    async fn is_accepted(&self, reply: &Reply) -> bool {
        reply.wait().await.as_ref().is_some_and(|reply| !reply.refused.contains(&self.number))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.line.add(false, |batch| batch.unlocks.push(self.number));
    }
}
