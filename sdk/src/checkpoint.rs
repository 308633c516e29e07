//! A sandbox's files and processes as of one instant, and the ways back to them.

use std::time::{Duration, SystemTime};

use dsec_proto::Fault;
use dsec_proto::message::{
    self, Create, Done, ListCheckpoints, ReadMarks, RemoveCheckpoint, Rollback, SandboxInfo, TakeCheckpoint,
};

use crate::info::{after_epoch, seconds};
use crate::{Client, Result, Sandbox};

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    pub id: String,
    /// The sandbox or the group that it is of.
    pub sandbox: String,
    /// The checkpoint that its sandbox had last taken, or had last been brought back to.
    pub parent: Option<String>,
    pub created: SystemTime,
    /// Whether anything was running.
    pub has_processes: bool,
    /// Of a durable one. Any other ends with its sandbox.
    pub expires: Option<SystemTime>,
    /// What it added to the store.
    pub stored_bytes: u64,
}

/// A place in a trajectory where the sandbox's state was saved or replaced, or where it came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mark {
    /// `fork`, `restore`, `checkpoint`, `rollback` or `move`; or `other`, from a newer node.
    pub kind: String,
    /// The number of the last step that had begun by then, or 0.
    pub after_step: u64,
    pub time: SystemTime,
    /// The one that it took, or that it was made from or brought back to.
    pub checkpoint: Option<String>,
    /// Of a fork or a restore, the sandbox that it is a copy of. Of a checkpoint, its [parent](Checkpoint::parent).
    pub parent: Option<String>,
    /// That it has moved to.
    pub node: Option<String>,
}

impl Sandbox {
    /// Saves its files, processes and sessions on its node, for as long as it lives. It runs on.
    pub async fn checkpoint(&self) -> Result<Checkpoint> {
        self.take_checkpoint(TakeCheckpoint::default()).await
    }

    /// The same, and also in the store, where any node finds it for `ttl`, or for a week.
    pub async fn durable_checkpoint(&self, ttl: Option<Duration>) -> Result<Checkpoint> {
        let ttl_s = ttl.map(|ttl| ttl.as_secs_f64());
        self.take_checkpoint(TakeCheckpoint { is_durable: true, ttl_s, ..TakeCheckpoint::default() }).await
    }

    /// Brings it back to a checkpoint of its own, or to the one that it was restored from.
    pub async fn rollback(&self, checkpoint: &str) -> Result<()> {
        let request =
            Rollback { sandbox: self.id().into(), checkpoint: checkpoint.into(), attempt: attempt()? };
        self.client().ask::<SandboxInfo>(request).await.map(drop)
    }

    /// Those that it has taken and that are left, oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.client()
            .collect(ListCheckpoints { sandbox: Some(self.id().into()) }, Checkpoint::from_wire)
            .await
    }

    /// In order. They can be read for as long as its trajectory can.
    pub async fn marks(&self) -> Result<Vec<Mark>> {
        self.client().collect(ReadMarks { sandbox: self.id().into() }, Mark::from_wire).await
    }

    async fn take_checkpoint(&self, terms: TakeCheckpoint) -> Result<Checkpoint> {
        let request = TakeCheckpoint { sandbox: self.id().into(), attempt: attempt()?, ..terms };
        self.client().ask(request).await.map(Checkpoint::from_wire)
    }
}

impl Client {
    /// A new sandbox from a checkpoint.
    pub async fn restore(&self, checkpoint: &str) -> Result<Sandbox> {
        Ok(self.sandbox(self.restore_any(checkpoint).await?.id))
    }

    /// The project's durable ones.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.collect(ListCheckpoints { sandbox: None }, Checkpoint::from_wire).await
    }

    /// Removing it twice is no error. Sandboxes that were made from it live on.
    pub async fn remove_checkpoint(&self, checkpoint: &str) -> Result<()> {
        self.ask::<Done>(RemoveCheckpoint { checkpoint: checkpoint.into() }).await.map(drop)
    }

    pub(crate) async fn restore_any(&self, checkpoint: &str) -> Result<SandboxInfo> {
        self.create_one(Create { checkpoint: Some(checkpoint.into()), ..Create::default() }).await
    }
}

impl Checkpoint {
    fn from_wire(wire: message::Checkpoint) -> Self {
        Self {
            sandbox: wire.sandboxes.into_iter().next().unwrap_or_default().id,
            id: wire.id,
            parent: wire.parent,
            created: after_epoch(seconds(wire.created_unix_s)),
            has_processes: wire.has_processes,
            expires: wire.expires_unix_s.map(|time| after_epoch(seconds(time))),
            stored_bytes: wire.stored_bytes,
        }
    }
}

impl Mark {
    fn from_wire(
        message::Mark { kind, after_step, unix_s, checkpoint, parent, node }: message::Mark,
    ) -> Self {
        let node = node.map(|node| format!("{node:08x}"));
        Self { kind: kind.label(), after_step, time: after_epoch(seconds(unix_s)), checkpoint, parent, node }
    }
}

/// By which the node knows a repeat.
fn attempt() -> Result<u64> {
    Ok(getrandom::u64().map_err(Fault::internal)?)
}
