//! The sandboxes of one Compose project, as one.

use std::collections::BTreeMap;
use std::ops::Index;
use std::time::Duration;

use dsec_proto::Fault;
use dsec_proto::message::{self, Inspect};

use crate::{Checkpoint, Client, Paused, Result, Sandbox};

/// A handle. `group["web"]` is a service's sandbox, and panics if there is none of that name.
#[derive(Clone, Debug)]
pub struct Group {
    /// The node takes a call on this for one on the group.
    infra: Sandbox,
    services: BTreeMap<String, Sandbox>,
    warnings: Vec<String>,
}

impl Client {
    /// A new group from a group's checkpoint.
    pub async fn restore_group(&self, checkpoint: &str) -> Result<Group> {
        let info = self.restore_any(checkpoint).await?;
        if info.layout.is_none() {
            self.sandbox(info.id).stop().await?;
            return Err(Fault::invalid(format!(
                "the checkpoint {checkpoint} is of a sandbox, and not of a group"
            ))
            .into());
        }
        Ok(Group::new(self, info))
    }

    /// The group that has this id, or that the sandbox with this id is in.
    pub async fn attach_group(&self, id: &str) -> Result<Group> {
        let inspect = |id: &str| self.ask::<message::SandboxInfo>(Inspect { sandbox: id.to_owned() });
        let info = inspect(id).await?;
        match &info.group {
            None => Err(Fault::invalid(format!("sandbox {id} is in no group")).into()),
            Some(_) if info.layout.is_some() => Ok(Group::new(self, info)),
            Some(group) => Ok(Group::new(self, inspect(group).await?)),
        }
    }
}

impl Group {
    pub(crate) fn new(client: &Client, info: message::SandboxInfo) -> Self {
        let services = info.layout.into_iter().flat_map(|layout| layout.services);
        let services = services.filter_map(|it| Some((it.name, client.sandbox(it.sandbox?))));
        Self { infra: client.sandbox(info.id), services: services.collect(), warnings: info.warnings }
    }

    pub fn id(&self) -> &str {
        self.infra.id()
    }

    pub fn services(&self) -> &BTreeMap<String, Sandbox> {
        &self.services
    }

    /// What was asked for and is not in force.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Replaces what its services may reach outside it.
    pub async fn set_network_rules(&self, rules: &[(&str, bool)]) -> Result<Vec<String>> {
        Ok(self.infra.set_network_rules(rules).await?.warnings)
    }

    /// Any call on one of its services resumes them all.
    pub async fn pause(&self) -> Result<Paused> {
        self.infra.pause().await
    }

    pub async fn resume(&self) -> Result<()> {
        self.infra.resume().await
    }

    /// Starts `count` groups with its files and volumes, all as of one instant. Their services start anew, in order.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>> {
        self.copies(count, false).await
    }

    /// The same, and their services carry on where its own are.
    pub async fn fork_with_processes(&self, count: usize) -> Result<Vec<Self>> {
        self.copies(count, true).await
    }

    /// As [`Sandbox::checkpoint`], for all its services, its volumes and the connections among them.
    pub async fn checkpoint(&self) -> Result<Checkpoint> {
        self.infra.checkpoint().await
    }

    pub async fn durable_checkpoint(&self, ttl: Option<Duration>) -> Result<Checkpoint> {
        self.infra.durable_checkpoint(ttl).await
    }

    pub async fn rollback(&self, checkpoint: &str) -> Result<()> {
        self.infra.rollback(checkpoint).await
    }

    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.infra.checkpoints().await
    }

    async fn copies(&self, count: usize, processes: bool) -> Result<Vec<Self>> {
        let client = self.infra.client();
        Ok(client
            .fork(self.id(), count, processes)
            .await?
            .into_iter()
            .map(|info| Self::new(client, info))
            .collect())
    }

    /// Stopping twice is no error.
    pub async fn stop(&self) -> Result<()> {
        self.infra.stop().await
    }
}

impl Index<&str> for Group {
    type Output = Sandbox;

    fn index(&self, service: &str) -> &Sandbox {
        &self.services[service]
    }
}
