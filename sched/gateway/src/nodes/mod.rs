//! The nodes that a gateway knows, and the choice among them.

mod node;
mod watcher;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::{Code, Endpoint, Fault, Result, SandboxId};
use dsec_sched::placement::{Fleet, NodeKey, Policy, Search, Try, Wish};
use tokio::time::sleep;
use tracing::error;

use crate::Gateway;

pub use self::node::{Line, Node};
pub use self::watcher::POLL_PERIOD;

pub const MAX_NODES: usize = 4096;

/// How often a call that waits for any node looks again.
const WAIT_PERIOD: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Nodes {
    by_key: RefCell<BTreeMap<NodeKey, Rc<Node>>>,
    by_id: RefCell<HashMap<u32, Rc<Node>>>,
    added: Cell<NodeKey>,
    pub fleet: RefCell<Fleet>,
    random: RefCell<fastrand::Rng>,
}

/// Starts to watch a node. A listed one tells its id when it is first reached.
pub fn add(gateway: &Rc<Gateway>, endpoint: Endpoint, id: Option<u32>) {
    let nodes = &gateway.nodes;
    if nodes.by_key.borrow().len() >= MAX_NODES {
        return error!(%endpoint, "a cluster has at most {MAX_NODES} nodes, so this one is not used");
    }
    let node = Rc::new(Node::new(
        nodes.added.replace(nodes.added.get() + 1),
        endpoint,
        id,
        gateway.options.node_timeout,
    ));
    nodes.by_key.borrow_mut().insert(node.key, node.clone());
    nodes.by_id.borrow_mut().extend(id.map(|id| (id, node.clone())));
    tokio::task::spawn_local(watcher::watch(gateway.clone(), node));
}

impl Nodes {
    pub fn new(policy: Policy) -> Self {
        Self {
            by_key: RefCell::default(),
            by_id: RefCell::default(),
            added: Cell::new(0),
            fleet: Fleet::new(policy).into(),
            random: RefCell::default(),
        }
    }

    pub fn all(&self) -> Vec<Rc<Node>> {
        self.by_key.borrow().values().cloned().collect()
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

    /// Waits a little for a node that has just gone.
    pub async fn line_to(&self, id: SandboxId) -> Result<Line> {
        loop {
            if let Some(node) = self.get(id.node()) {
                return node.line().await;
            }
            let nameless: Vec<_> = self.all().into_iter().filter(|node| node.id.get().is_none()).collect();
            match nameless.first() {
                None => return Err(id.unknown()),
                Some(_) if nameless.iter().any(|node| node.is_awaited()) => sleep(WAIT_PERIOD).await,
                // It may be that one's.
                Some(node) => return Err(node.absence()),
            }
        }
    }

    /// Those that work, of which there is at least one.
    pub async fn lines(&self) -> Result<Vec<Line>> {
        loop {
            let all = self.all();
            let lines: Vec<_> = all.iter().filter_map(Node::current_line).collect();
            if !lines.is_empty() {
                return Ok(lines);
            }
            if !all.iter().any(|node| node.is_awaited()) {
                let none = || Fault::new(Code::Unavailable, "the cluster has no nodes");
                return Err(all.first().map_or_else(none, |node| node.absence()));
            }
            sleep(WAIT_PERIOD).await;
        }
    }

    /// The same, once each that has just gone has come back or has had its time.
    pub async fn settled_lines(&self) -> Result<Vec<Line>> {
        for node in self.all().iter().filter(|node| node.is_awaited()) {
            let _ = node.line().await;
        }
        self.lines().await
    }

    pub async fn any_line(&self) -> Result<Line> {
        let mut lines = self.lines().await?;
        self.random.borrow_mut().shuffle(&mut lines);
        Ok(lines.into_iter().min_by_key(|line| line.node.rank_for_chores()).expect("there is at least one"))
    }

    pub fn choose(&self, wish: &Wish) -> Option<Line> {
        let key = self.fleet.borrow().choose(wish, &mut self.random.borrow_mut())?;
        self.by_key.borrow().get(&key)?.current_line()
    }

    pub fn next_try(
        &self,
        search: &mut Search,
        wish: Wish,
        left: Duration,
    ) -> Option<(Line, Option<Duration>)> {
        let Try { node, queue_for } =
            search.next(&self.fleet.borrow(), wish, left, &mut self.random.borrow_mut())?;
        Some((self.by_key.borrow().get(&node)?.current_line()?, queue_for))
    }

    /// For when [`Self::choose`] has none: a node that is slow to report, or one that can say why it will not do.
    pub async fn last_resort(&self, wish: &Wish<'_>) -> Result<Line> {
        let is_usable = |line: &Line| {
            let status = line.node.status.borrow();
            !status.is_draining && (wish.may_burst || !status.is_burst)
        };
        loop {
            let lines = self.lines().await?;
            if let Some(line) = self.choose(wish).or_else(|| lines.into_iter().find(is_usable)) {
                return Ok(line);
            }
            if !self.all().iter().any(|node| node.is_awaited()) {
                let message = "every node that can be reached is draining, or is burst capacity";
                return Err(Fault::new(Code::Unavailable, message));
            }
            sleep(WAIT_PERIOD).await;
        }
    }

    /// Notes the id that a node has given.
    fn identify(&self, node: &Rc<Node>, id: u32) -> Result<()> {
        let mut by_id = self.by_id.borrow_mut();
        let problem = match (by_id.get(&id).filter(|other| other.key != node.key), node.id.get()) {
            (_, Some(expected)) if expected != id && node.has_lease.get().is_some() => {
                format!("the node {id:08x} answers there")
            }
            (Some(other), _) if other.current_line().is_some() => {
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
