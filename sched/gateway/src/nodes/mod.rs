//! The nodes that a gateway knows, and the choice among them.

mod key_line;
mod node;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::{Code, Endpoint, Fault, Result, SandboxId};
use dsec_sched::placement::{Fleet, NodeKey, Policy, Search, Try, Wish};
use tokio::time::sleep;
use tracing::error;

pub use self::key_line::{KeyLine, Ticket};
#[cfg(test)]
pub use self::node::MAX_CALLS;
pub use self::node::{Connection, Moves, Node, POLL_PERIOD, Reachability};

pub const MAX_NODES: usize = 4096;

/// How often a call that waits for any node looks again.
const WAIT_PERIOD: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Nodes {
    by_key: RefCell<BTreeMap<NodeKey, Rc<Node>>>,
    by_id: RefCell<HashMap<u32, Rc<Node>>>,
    added: Cell<NodeKey>,
    node_timeout: Duration,
    pub fleet: RefCell<Fleet>,
    random: RefCell<fastrand::Rng>,
}

impl Nodes {
    pub fn new(policy: Policy, node_timeout: Duration) -> Self {
        Self {
            by_key: RefCell::default(),
            by_id: RefCell::default(),
            added: Cell::new(0),
            node_timeout,
            fleet: Fleet::new(policy).into(),
            random: RefCell::default(),
        }
    }

    /// Gives the node, for the caller to watch. A listed one tells its id when it is first reached.
    pub fn add(&self, endpoint: Endpoint, id: Option<u32>) -> Option<Rc<Node>> {
        if self.by_key.borrow().len() >= MAX_NODES {
            error!(%endpoint, "a cluster has at most {MAX_NODES} nodes, so this one is not used");
            return None;
        }
        let key = self.added.replace(self.added.get() + 1);
        let node = Rc::new(Node::new(key, endpoint, id, self.node_timeout));
        self.by_key.borrow_mut().insert(key, node.clone());
        self.by_id.borrow_mut().extend(id.map(|id| (id, node.clone())));
        Some(node)
    }

    pub fn all(&self) -> Vec<Rc<Node>> {
        self.by_key.borrow().values().cloned().collect()
    }

    /// The `N` members of the cluster whose ids weigh most, in that order.
    pub fn heaviest<const N: usize>(&self, weight: impl Fn(u32) -> u64) -> impl Iterator<Item = Rc<Node>> {
        let (by_id, mut best) = (self.by_id.borrow(), [None::<(u64, &Rc<Node>)>; N]);
        for (id, node) in by_id.iter() {
            let weight = weight(*id);
            let is_lighter = |other: &Option<(u64, _)>| other.is_none_or(|(other, _)| other < weight);
            if is_lighter(&best[N - 1]) && node.is_expected() {
                let place = best.iter().position(is_lighter).expect("the last is");
                best[place..].rotate_right(1);
                best[place] = Some((weight, node));
            }
        }
        best.map(|best| best.map(|(_, node)| node.clone())).into_iter().flatten()
    }

    /// Those to ask in a round, which one node that hangs must not hold up.
    pub fn responsive(&self) -> Vec<Connection> {
        let mut connections: Vec<_> =
            self.by_key.borrow().values().filter_map(Node::current_connection).collect();
        if connections.iter().any(|connection| !connection.node.is_slow.get()) {
            connections.retain(|connection| !connection.node.is_slow.get());
        }
        connections
    }

    pub fn get(&self, id: u32) -> Option<Rc<Node>> {
        self.by_id.borrow().get(&id).cloned()
    }

    pub fn remove(&self, node: &Node) {
        self.by_key.borrow_mut().remove(&node.key);
        self.by_id.borrow_mut().retain(|_, other| other.key != node.key);
        let _ = node.removed.set(());
    }

    pub async fn until_all_are_tried(&self) {
        while self.all().iter().any(|node| node.is_expected() && !node.was_tried.get()) {
            sleep(WAIT_PERIOD).await;
        }
    }

    /// Waits a little for a node that has just gone. One that is unknown cannot have the sandbox `id`.
    pub async fn connection_to(&self, node: u32, id: SandboxId) -> Result<Connection> {
        loop {
            if let Some(node) = self.get(node) {
                return node.connection().await;
            }
            let unidentified: Vec<_> =
                self.all().into_iter().filter(|node| node.id.get().is_none()).collect();
            match unidentified.first() {
                None => return Err(id.unknown()),
                Some(_) if unidentified.iter().any(|node| node.is_awaited()) => sleep(WAIT_PERIOD).await,
                // It may be that one's.
                Some(node) => return Err(node.unreachable()),
            }
        }
    }

    /// Those that work, of which there is at least one.
    pub async fn connections(&self) -> Result<Vec<Connection>> {
        loop {
            let all = self.all();
            let connections: Vec<_> = all.iter().filter_map(Node::current_connection).collect();
            if !connections.is_empty() {
                return Ok(connections);
            }
            if !all.iter().any(|node| node.is_awaited()) {
                let none = || Fault::new(Code::Unavailable, "the cluster has no nodes");
                return Err(all.first().map_or_else(none, |node| node.unreachable()));
            }
            sleep(WAIT_PERIOD).await;
        }
    }

    /// The same, once each that has just gone has come back or has had its time.
    pub async fn settled_connections(&self) -> Result<Vec<Connection>> {
        for node in self.all().iter().filter(|node| node.is_awaited()) {
            let _ = node.connection().await;
        }
        self.connections().await
    }

    pub async fn any_connection(&self) -> Result<Connection> {
        let mut connections = self.connections().await?;
        self.random.borrow_mut().shuffle(&mut connections);
        Ok(connections
            .into_iter()
            .min_by_key(|connection| connection.node.rank_for_any_work())
            .expect("there is at least one"))
    }

    pub fn choose(&self, wish: &Wish) -> Option<Connection> {
        let key = self.fleet.borrow().choose(wish, &mut self.random.borrow_mut())?;
        self.by_key.borrow().get(&key)?.current_connection()
    }

    pub fn next_try(
        &self,
        search: &mut Search,
        wish: Wish,
        left: Duration,
    ) -> Option<(Connection, Option<Duration>)> {
        let Try { node, queue_for } =
            search.next(&self.fleet.borrow(), wish, left, &mut self.random.borrow_mut())?;
        Some((self.by_key.borrow().get(&node)?.current_connection()?, queue_for))
    }

    /// For when [`Self::choose`] has none: a node that is slow to report, or one that can say why it will not do.
    pub async fn fallback(&self, wish: &Wish<'_>) -> Result<Connection> {
        let is_usable = |connection: &Connection| {
            let status = connection.node.status.borrow();
            // A node without GPUs would blame the caller, where one that has them is only away.
            let has_gpus = |node: &Rc<Node>| node.status.borrow().gpus >= wish.work.gpus();
            let fits =
                has_gpus(&connection.node) || !self.all().iter().any(|it| it.is_expected() && has_gpus(it));
            fits && !status.is_draining && (wish.may_burst || !status.is_burst)
        };
        loop {
            let connections = self.connections().await?;
            if let Some(connection) = self.choose(wish).or_else(|| connections.into_iter().find(is_usable)) {
                return Ok(connection);
            }
            if !self.all().iter().any(|node| node.is_awaited()) {
                let message = match wish.work.gpus() {
                    0 => "every node that can be reached is draining, or is burst capacity",
                    _ => "every node that has enough GPUs is away or draining, or is burst capacity",
                };
                return Err(Fault::new(Code::Unavailable, message));
            }
            sleep(WAIT_PERIOD).await;
        }
    }

    /// Notes the id that a node has given.
    pub fn identify(&self, node: &Rc<Node>, id: u32) -> Result<()> {
        let mut by_id = self.by_id.borrow_mut();
        let problem = match (by_id.get(&id).filter(|other| other.key != node.key), node.id.get()) {
            (_, Some(expected)) if expected != id && node.has_lease.get().is_some() => {
                format!("the node {id:08x} answers there")
            }
            (Some(other), _) if other.current_connection().is_some() => {
                format!("it has the id of {}; each node needs a root of its own", other.endpoint)
            }
            _ => {
                by_id.retain(|_, other| other.key != node.key);
                by_id.insert(id, node.clone());
                node.id.set(Some(id));
                return Ok(());
            }
        };
        Err(Fault::new(Code::Unavailable, problem))
    }
}
