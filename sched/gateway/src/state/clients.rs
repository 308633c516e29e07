//! The clients that are connected, and how much memory they hold between them.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use dsec_proto::limits::MAX_CALLS;
use dsec_proto::message::SandboxInfo;
use dsec_proto::{Code, Fault, Link, Result, SandboxId};

use crate::iam::Caller;
use crate::nodes::Connection;

#[derive(Debug)]
pub struct Client {
    pub caller: Caller,
    pub handovers: Handovers,
}

#[derive(Debug, Default)]
pub struct Clients {
    /// With those that have not yet greeted.
    pub count: Cell<usize>,
    links: RefCell<HashMap<u64, Link>>,
    served: Cell<u64>,
}

impl Clients {
    pub fn held_bytes(&self) -> usize {
        self.links.borrow().values().map(Link::held_bytes).sum()
    }

    /// Gives the number by which to remove it.
    pub fn add(&self, link: Link) -> u64 {
        let number = self.served.replace(self.served.get() + 1);
        self.links.borrow_mut().insert(number, link);
        number
    }

    pub fn remove(&self, number: u64) {
        self.links.borrow_mut().remove(&number);
    }

    /// By the memory that they hold.
    pub fn smallest_first(&self) -> Vec<Link> {
        let mut links: Vec<_> = self.links.borrow().values().cloned().collect();
        links.sort_by_cached_key(Link::held_bytes);
        links
    }
}

/// The connection by which each new sandbox was handed to a client.
///
/// A client confirms a create and then inspects the sandbox, taking an answer as proof that the confirmation arrived.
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
