//! Asks all nodes what they know of creates' keys and attempts, and of sandboxes that may have moved.
//!
//! One round is under way at a time, and takes all the names that came during the last. So a burst of creates costs
//! each node a few messages, and not one for each create.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::Result;
use dsec_proto::message::{Locate, Located};
use dsec_sched::placement::NodeKey;
use futures_util::future::join_all;
use tokio::sync::{Notify, SetOnce};
use tokio::time::timeout;

use crate::nodes::{Connection, Node, Nodes};

/// In one round.
pub const MAX_NAMES: usize = 8192;
pub const ROUND_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Key,
    Attempt,
    Sandbox,
}

#[derive(Debug, Default)]
pub struct Locator {
    rounds: RefCell<VecDeque<(Locate, Outcome)>>,
    wanted: Notify,
}

type Outcome = Rc<SetOnce<Rc<Locations>>>;

#[derive(Debug, Default)]
pub struct Locations {
    heard: HashSet<NodeKey>,
    by_name: HashMap<String, Vec<(Rc<Node>, Located)>>,
}

impl Locator {
    pub async fn ask(&self, kind: Kind, name: &str) -> Rc<Locations> {
        let outcome = {
            let mut rounds = self.rounds.borrow_mut();
            let count = |names: &Locate| {
                names.keys.len() + names.attempts.len() + names.sandboxes.as_ref().map_or(0, Vec::len)
            };
            if rounds.back().is_none_or(|(names, _)| count(names) >= MAX_NAMES) {
                rounds.push_back(Default::default());
            }
            let (names, outcome) = rounds.back_mut().expect("one was just added");
            match kind {
                Kind::Key => names.keys.push(name.into()),
                Kind::Attempt => names.attempts.push(name.into()),
                Kind::Sandbox => names.sandboxes.get_or_insert_default().push(name.into()),
            }
            outcome.clone()
        };
        self.wanted.notify_one();
        outcome.wait().await.clone()
    }
}

impl Locations {
    pub fn has_heard(&self, node: &Node) -> bool {
        self.heard.contains(&node.key)
    }

    pub fn holder(&self, name: &str) -> Option<&Rc<Node>> {
        self.by_name.get(name)?.iter().find(|(_, located)| located.sandbox.is_some()).map(|(node, _)| node)
    }

    /// The nodes that its homes have on record.
    pub fn choices(&self, name: &str) -> impl Iterator<Item = u32> {
        self.by_name.get(name).into_iter().flatten().filter_map(|(_, located)| located.node)
    }
}

pub async fn run(locator: &Locator, nodes: &Nodes) {
    loop {
        let round = locator.rounds.borrow_mut().pop_front();
        let Some((names, outcome)) = round else {
            locator.wanted.notified().await;
            continue;
        };
        let connections = nodes.responsive();
        let answers = join_all(
            connections.iter().map(|connection| timeout(ROUND_TIMEOUT, locate(connection, names.clone()))),
        )
        .await;
        let mut locations = Locations::default();
        for (Connection { node, .. }, answer) in connections.into_iter().zip(answers) {
            let Ok(Ok(known)) = answer else { continue };
            locations.heard.insert(node.key);
            for located in known {
                locations.by_name.entry(located.name.clone()).or_default().push((node.clone(), located));
            }
        }
        let _ = outcome.set(locations.into());
    }
}

async fn locate(connection: &Connection, names: Locate) -> Result<Vec<Located>> {
    let (call, mut known) = (connection.link.call(names).await?, Vec::new());
    while let Some(located) = call.next_item().await? {
        known.push(located);
    }
    Ok(known)
}
