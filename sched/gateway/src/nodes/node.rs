//! One node, as a gateway sees it.
//!
//! ```text
//!    ┌────────────── it answers a poll ──────────────────────┐
//!    ▼                                                       │
//! linked ── it hangs up ──▶ awaited ── the timeout ──▶ unreachable
//!    └──────────────── it falls silent ──────────────────────▲
//! ```
//!
//! Calls wait for an awaited node, whose engine may be restarting. Those for an unreachable one fail at once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{MoveOutcome, NodeStatus};
use dsec_proto::{Body, Call, Code, Endpoint, Fault, Link, Result};
use dsec_sched::placement::NodeKey;
use dsec_sched::quota::Amount;
use tokio::sync::{Notify, SetOnce, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::key_line::KeyLine;

pub const POLL_PERIOD: Duration = Duration::from_millis(500);

/// On the one link to a node. The rest of what a link carries is kept for polls. Tests fill it quickly.
pub const MAX_CALLS: usize = if cfg!(test) { 1024 } else { dsec_proto::limits::MAX_CALLS - 1024 };

/// A listed node has no lease. It counts as gone for good once it has been unreachable for this long.
const GONE_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Node {
    pub key: NodeKey,
    pub endpoint: Endpoint,
    pub id: Cell<Option<u32>>,
    /// Not for a listed one.
    pub has_lease: Cell<Option<bool>>,
    /// The last that it gave, less the images.
    pub status: RefCell<NodeStatus>,
    /// Its answer to a poll is late.
    pub is_slow: Cell<bool>,
    /// Sandboxes that were made here since the last poll was sent, by project.
    pub unreported: RefCell<Vec<(String, Amount)>>,
    /// Attempts that were repeated without it, and whose first sandbox it may have.
    pub possible_duplicates: RefCell<Vec<String>>,
    /// Of its latest connection.
    pub key_line: RefCell<Rc<KeyLine>>,
    pub moves: watch::Sender<Moves>,
    /// Cuts short the watcher's pause.
    pub poll_now: Notify,
    pub reach: watch::Sender<Reachability>,
    pub polls: watch::Sender<u64>,
    pub was_tried: Cell<bool>,
    pub removed: SetOnce<()>,
}

/// What has come of this gateway's tries to empty it, since it began to drain.
#[derive(Debug, Default)]
pub struct Moves {
    pub outcomes: BTreeMap<String, MoveOutcome>,
    /// Each sandbox that was there at the last look has left, or cannot.
    pub are_settled: bool,
}

#[derive(Clone, Debug)]
pub enum Reachability {
    Linked { link: Link, number: u64 },
    Away { awaited_until: Instant, why: String },
}

/// A connection to a node. Its loss fails each call with a fault that clients repeat.
#[derive(Clone, Debug)]
pub struct Connection {
    pub node: Rc<Node>,
    pub link: Link,
    /// Tells it from the node's earlier ones.
    pub number: u64,
}

impl Node {
    pub(super) fn new(key: NodeKey, endpoint: Endpoint, id: Option<u32>, node_timeout: Duration) -> Self {
        Self {
            key,
            endpoint,
            id: id.into(),
            has_lease: id.map(|_| false).into(),
            status: RefCell::default(),
            is_slow: Cell::new(false),
            unreported: RefCell::default(),
            possible_duplicates: RefCell::default(),
            key_line: RefCell::default(),
            moves: watch::Sender::default(),
            poll_now: Notify::new(),
            reach: watch::Sender::new(Reachability::Away {
                awaited_until: Instant::now() + node_timeout,
                why: "it has not answered".into(),
            }),
            polls: watch::Sender::new(0),
            was_tried: Cell::new(false),
            removed: SetOnce::new(),
        }
    }

    pub fn current_connection(self: &Rc<Self>) -> Option<Connection> {
        match &*self.reach.borrow() {
            Reachability::Linked { link, number } => {
                Some(Connection { node: self.clone(), link: link.clone(), number: *number })
            }
            Reachability::Away { .. } => None,
        }
    }

    pub async fn connection(self: &Rc<Self>) -> Result<Connection> {
        loop {
            if let Some(connection) = self.current_connection() {
                return Ok(connection);
            }
            let until =
                self.awaited_until().filter(|_| self.is_awaited()).ok_or_else(|| self.unreachable())?;
            let _ = timeout_at(until, self.reach.subscribe().changed()).await;
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.awaited_until().is_some_and(|until| until > Instant::now())
    }

    /// Whether it counts as part of the cluster, even if it cannot be reached.
    pub fn is_expected(&self) -> bool {
        self.awaited_until().is_none_or(|until| self.has_lease.get().unwrap_or(until.elapsed() < GONE_AFTER))
    }

    /// The fault for a call that needs it.
    pub fn unreachable(&self) -> Fault {
        let why = match &*self.reach.borrow() {
            Reachability::Away { why, .. } => why.clone(),
            Reachability::Linked { .. } => "it does not answer".into(),
        };
        Fault::new(Code::Unavailable, format!("cannot reach {self}: {why}"))
    }

    pub fn state(&self) -> &'static str {
        match &*self.reach.borrow() {
            Reachability::Away { .. } => "unreachable",
            _ if self.status.borrow().is_draining => "draining",
            _ if self.is_slow.get() => "slow",
            _ => "ready",
        }
    }

    pub fn describe(&self) -> NodeStatus {
        let (endpoint, state) = (Some(self.endpoint.to_string()), Some(self.state().into()));
        NodeStatus { id: self.id.get(), endpoint, state, ..self.status.borrow().clone() }
    }

    /// Whether a sandbox that it has had may be elsewhere, now or in a moment.
    pub fn may_have_lost_sandboxes(&self) -> bool {
        let status = self.status.borrow();
        status.is_draining || status.has_moved_sandboxes
    }

    /// For work that any node can do. Lower is better.
    pub fn rank_for_any_work(&self) -> impl Ord + use<> {
        let status = self.status.borrow();
        (self.is_slow.get(), status.is_burst, status.is_draining)
    }

    /// The first answer may be to a poll that was already on its way.
    pub async fn until_polled_anew(&self) {
        let mut polls = self.polls.subscribe();
        for _ in 0..2 {
            self.poll_now.notify_one();
            let _ = timeout(POLL_PERIOD, polls.changed()).await;
        }
    }

    fn awaited_until(&self) -> Option<Instant> {
        match *self.reach.borrow() {
            Reachability::Away { awaited_until, .. } => Some(awaited_until),
            Reachability::Linked { .. } => None,
        }
    }
}

impl std::fmt::Display for Node {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.id.get() {
            Some(id) => write!(formatter, "the node {id:08x} at {}", self.endpoint),
            None => write!(formatter, "the node at {}", self.endpoint),
        }
    }
}

impl Connection {
    /// Makes a call on behalf of a client's, in its project and on its account.
    pub async fn open(&self, call: &Call, request: impl Into<Body>) -> Result<Call> {
        let onward = call.unless_failed(self.link.call_for(call.project.as_deref(), request)).await?;
        onward.charge_to(call);
        if self.link.open_calls() > MAX_CALLS {
            let message = format!(
                "the gateway has {MAX_CALLS} calls open to {}, and this connection has the most of them",
                self.node
            );
            self.link.cancel_for_busiest(&Fault::new(Code::Overloaded, message));
        }
        Ok(onward)
    }

    pub async fn relay(&self, call: &Call, request: impl Into<Body>) -> Result<Body> {
        call.relay(&self.open(call, request).await?).await
    }
}
