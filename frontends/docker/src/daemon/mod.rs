//! All that a daemon keeps track of, and what it does to it.
//!
//! | Module | Has |
//! |---|---|
//! | `container`, `record` | One container, and what the node keeps for it |
//! | `create`, `run`, `supervise`, `health`, `remove`, `recover` | Its life |
//! | `network`, `networks`, `ports`, `mounts`, `volumes`, `holders`, `images` | What it uses |
//! | `events`, `execs` | What a restart loses, as under Docker |

pub mod container;
mod create;
pub mod events;
pub mod execs;
mod health;
mod holders;
pub mod images;
mod mounts;
pub mod network;
pub mod networks;
mod ports;
pub mod record;
mod recover;
mod remove;
mod run;
pub mod supervise;
pub mod volumes;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use dsec_sdk::Client;

use self::container::Container;
use self::events::Events;
use self::execs::Execs;
use self::images::Images;
use self::networks::Networks;
use self::volumes::Volumes;
use crate::failure::{Failure, Result};

#[derive(Debug)]
pub struct Daemon {
    pub name: String,
    pub client: Client,
    pub images: Images,
    pub networks: Networks,
    pub volumes: Volumes,
    pub events: Events,
    pub execs: Execs,
    containers: RefCell<BTreeMap<String, Rc<Container>>>,
    /// With their ids. One that is being made has its name already.
    names: RefCell<HashMap<String, String>>,
}

impl Daemon {
    /// By its id, its name, or the start of its id.
    pub fn container(&self, reference: &str) -> Result<Rc<Container>> {
        let (all, names) = (self.containers.borrow(), self.names.borrow());
        let named = || all.get(names.get(reference.trim_start_matches('/'))?);
        if let Some(found) = all.get(reference).or_else(named) {
            return Ok(found.clone());
        }
        let mut later = all.range(reference.to_owned()..).take_while(|(id, _)| id.starts_with(reference));
        match (later.next().filter(|_| !reference.is_empty()), later.next()) {
            (Some((_, only)), None) => Ok(only.clone()),
            (Some(_), Some(_)) => {
                Err(Failure::invalid(format!("multiple IDs found with provided prefix: {reference}")))
            }
            (None, _) => Err(Failure::not_found(format!("No such container: {reference:.256}"))),
        }
    }

    pub fn containers(&self) -> Vec<Rc<Container>> {
        self.containers.borrow().values().cloned().collect()
    }

    pub async fn rename(&self, container: &Rc<Container>, name: &str) -> Result<()> {
        let (name, _turn) = (name.trim_start_matches('/'), container.turn.lock().await);
        self.take_name(name, &container.id)?;
        let old = container.name();
        let saved = container.update(|record| record.name = name.into()).await;
        self.names.borrow_mut().remove(if saved.is_ok() { old.as_str() } else { name });
        saved?;
        let names = container.record().host_names();
        container.station.rename(names).await?;
        self.tell(container, "rename", &[("oldName", format!("/{old}"))]);
        Ok(())
    }

    /// Publishes an event about it.
    pub fn tell(&self, container: &Container, action: &str, more: &[(&str, String)]) {
        let record = container.record();
        let own = [("name", record.name.clone()), ("image", record.config.image.clone())];
        let added = own.iter().chain(more).map(|(name, value)| ((*name).to_owned(), value.clone()));
        self.events.publish(
            "container",
            action,
            &container.id,
            record.config.labels.clone().into_iter().chain(added),
        );
    }

    fn take_name(&self, name: &str, id: &str) -> Result<()> {
        crate::spec::check_name("container", name)?;
        let mut names = self.names.borrow_mut();
        if let Some(other) = names.get(name) {
            return Err(Failure::conflict(format!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{other}\". \
                 You have to remove (or rename) that container to be able to reuse that name."
            )));
        }
        names.insert(name.into(), id.into());
        Ok(())
    }
}
