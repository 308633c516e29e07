//! All links, and the changes that an engine makes to them.
//!
//! Locks are taken in the order of `Router`'s fields, with a link's own before the filter's.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use dsec_linux::{Context, Result};

use crate::addresses::Slot;
use crate::budget::Budget;
use crate::filter::Filter;
use crate::hub::Hub;
use crate::link::{Link, Task};
use crate::lock;
use crate::netlink::Netlink;
use crate::resolver::Resolver;
use crate::rules::Rules;

#[derive(Debug)]
pub struct Router {
    pub hub: Hub,
    pub budget: Budget,
    pub resolver: Resolver,
    /// Held from the reading of a refused packet until it is counted, so that a report misses none.
    pub counting: Mutex<()>,
    links: Mutex<Links>,
    pub filter: Mutex<Filter>,
    /// In the node's own namespace.
    routes: Mutex<Netlink>,
}

#[derive(Debug, Default)]
struct Links {
    by_slot: HashMap<Slot, Arc<Link>>,
    by_sandbox: HashMap<String, Arc<Link>>,
}

impl Router {
    pub fn new(hub: Hub, filter: Filter, descriptors: u64) -> Result<Self> {
        Ok(Self {
            hub,
            budget: Budget::new(descriptors),
            resolver: Resolver::default(),
            counting: Mutex::default(),
            links: Mutex::default(),
            filter: filter.into(),
            routes: Netlink::open().step("open a netlink socket")?.into(),
        })
    }

    pub fn named(&self, sandbox: &str) -> Option<Arc<Link>> {
        lock(&self.links).by_sandbox.get(sandbox).cloned()
    }

    /// The filter has seen to it that a packet's source is true.
    pub fn sender(&self, address: IpAddr) -> Option<Arc<Link>> {
        lock(&self.links).by_slot.get(&Slot::of(address)?).cloned()
    }

    /// The kernel is asked each time, since a host's addresses come and go.
    pub fn is_nodes_own(&self, address: IpAddr) -> std::io::Result<bool> {
        lock(&self.routes).is_own(address)
    }

    /// It blocks.
    pub async fn attach(
        &self,
        sandbox: String,
        slot: Slot,
        rules: Rules,
        container: Option<Netlink>,
    ) -> Result<()> {
        let former = self.named(&sandbox).map(|link| link.slot);
        self.detach(former.into_iter().chain([slot])).await;
        container.map_or(Ok(()), |container| self.hub.plug_in(slot, container))?;
        let link = Arc::new(Link::new(sandbox, slot));
        self.set_rules(&link, rules).await?;
        let mut links = lock(&self.links);
        links.by_sandbox.insert(link.sandbox.clone(), link.clone());
        links.by_slot.insert(slot, link);
        Ok(())
    }

    pub async fn set_rules(&self, link: &Link, rules: Rules) -> Result<()> {
        let withdrawn = {
            let mut state = link.state();
            let table = state.table.with_rules(rules);
            lock(&self.filter).install(link.slot, &table)?;
            state.replace_table(table)
        };
        Task::cut(withdrawn).await;
        Ok(())
    }

    pub fn slots(&self) -> Vec<Slot> {
        lock(&self.links).by_slot.keys().copied().collect()
    }

    pub async fn detach(&self, slots: impl IntoIterator<Item = Slot>) {
        for slot in slots {
            let Some(link) = lock(&self.links).by_slot.remove(&slot) else { continue };
            lock(&self.links).by_sandbox.remove(&link.sandbox);
            // The filter goes last, since it carries the resets.
            let withdrawn = link.state().replace_table(Default::default());
            Task::cut(withdrawn).await;
            lock(&self.filter).remove(slot);
        }
    }
}
