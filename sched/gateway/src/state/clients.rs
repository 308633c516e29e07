//! The clients that are connected, and what they hold between them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use dsec_proto::limits::MAX_CALLS;
use dsec_proto::message::SandboxInfo;
use dsec_proto::{Code, Fault, Link, Result, SandboxId};
use tokio::time::Instant;

use crate::iam::Caller;
use crate::nodes::Connection;

/// How long a client that is being dropped has to take the reason.
pub const CLOSE_TIMEOUT: Duration = Duration::from_millis(250);

/// What a client has for its handshake even when the gateway is short of connections.
const GREETING_TIME: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Client {
    pub caller: Caller,
    pub handovers: Handovers,
}

#[derive(Debug, Default)]
pub struct Clients {
    /// With those that have not yet greeted.
    pub count: Cell<usize>,
    /// Those that have not, oldest first, with when each came.
    strangers: RefCell<BTreeMap<u64, (Link, Instant)>>,
    /// Those that have, with their projects.
    links: RefCell<HashMap<u64, (Link, Option<String>)>>,
    served: Cell<u64>,
}

/// What came of [`Clients::make_room`].
#[derive(Debug, PartialEq, Eq)]
pub enum Room {
    /// A connection is about to end, or to have had its time.
    Soon,
    /// All have calls under way.
    None,
}

impl Clients {
    pub fn held_bytes(&self) -> usize {
        self.links.borrow().values().map(|(link, _)| link.held_bytes()).sum()
    }

    pub fn links(&self) -> Vec<Link> {
        self.links.borrow().values().map(|(link, _)| link.clone()).collect()
    }

    /// Gives the number by which to remove it.
    pub fn add_stranger(&self, link: Link) -> u64 {
        let number = self.served.replace(self.served.get() + 1);
        self.strangers.borrow_mut().insert(number, (link, Instant::now()));
        number
    }

    /// The same for one that has greeted.
    pub fn add(&self, link: Link, caller: &Caller) -> u64 {
        let number = self.served.replace(self.served.get() + 1);
        self.links.borrow_mut().insert(number, (link, caller.project().map(Into::into)));
        number
    }

    pub fn remove(&self, number: u64) {
        self.strangers.borrow_mut().remove(&number);
        self.links.borrow_mut().remove(&number);
    }

    /// Closes the connections that are late to greet. If all have greeted, it closes some that have no call, of the
    /// project that has the most of those. Their clients connect again when they next need to.
    pub fn make_room(&self) -> Room {
        let reason =
            Fault::new(Code::Unavailable, "the gateway needs this silent connection for another client");
        let (strangers, links) = (self.strangers.borrow(), self.links.borrow());
        if !strangers.is_empty() {
            let late = strangers.values().take_while(|(_, since)| since.elapsed() > GREETING_TIME);
            late.for_each(|(link, _)| link.close(reason.clone()));
            return Room::Soon;
        }
        let mut idle = HashMap::<_, Vec<_>>::new();
        for (number, (link, project)) in links.iter().filter(|(_, (link, _))| link.open_calls() == 0) {
            idle.entry(project).or_default().push((number, link));
        }
        let Some(mut idle) = idle.into_values().max_by_key(Vec::len) else { return Room::None };
        idle.sort_unstable_by_key(|(number, _)| **number);
        idle.iter().take(idle.len().div_ceil(8)).for_each(|(_, link)| link.close(reason.clone()));
        Room::Soon
    }
}

/// The connection by which each new sandbox was handed to a client.
///
/// A client confirms a create and then inspects the sandbox, taking an answer as proof that the node has read that.
/// That holds only if both went by one connection.
#[derive(Debug, Default)]
pub struct Handovers(RefCell<HashMap<SandboxId, u64>>);

impl Handovers {
    pub fn check(&self, id: SandboxId, connection: &Connection) -> Result<()> {
        match self.0.borrow_mut().remove(&id) {
            Some(number) if number != connection.number => {
                Err(Fault::new(Code::Unavailable, format!("the gateway had lost {}", connection.node))
                    .into_loss())
            }
            _ => Ok(()),
        }
    }

    pub fn note(&self, info: &SandboxInfo, connection: &Connection) {
        let mut handed = self.0.borrow_mut();
        if handed.len() >= MAX_CALLS {
            handed.clear();
        }
        handed.extend(info.id.parse().map(|id| (id, connection.number)));
    }
}
