//! Which shard makes a sandbox, and so answers its calls for life.

use std::cell::Cell;

use dsec_proto::frame::Frame;
use dsec_proto::{Body, CheckpointId, Result, SandboxId, project};
use dsec_sched::keys;

/// A shard with fewer sandboxes and calls has little to do.
const FEW: usize = 2;

/// One shard's turns.
#[derive(Debug)]
pub struct Spread {
    own: u16,
    shards: u16,
    next: Cell<u16>,
    /// The creates that it has kept out of turn, each of which costs it a later turn.
    ahead: Cell<usize>,
}

impl Spread {
    pub fn new(own: u16, shards: u16) -> Self {
        Self { own, shards, next: own.into(), ahead: 0.into() }
    }

    /// The shard that a request names, through a sandbox or a checkpoint.
    pub fn named_by(&self, request: &Body) -> Option<Result<u16>> {
        let of_checkpoint = || request.checkpoint().map(|id| Ok(id.parse::<CheckpointId>()?.sandbox));
        let id: Result<SandboxId> = request.sandbox().map(str::parse).or_else(of_checkpoint)?;
        Some(id.map(|id| id.shard(self.shards)))
    }

    /// The shard that gets a client's call. This one gets those that take more than a look to route, or that fail.
    pub fn lane_of(&self, Frame { body, project, .. }: &Frame<Body>, load: impl FnOnce() -> usize) -> u16 {
        match (self.named_by(body), body) {
            (Some(named), _) => named.unwrap_or(self.own),
            (None, Body::Create(create)) => match &create.key {
                Some(key) => {
                    keys::home(&project::scoped(project.as_deref().unwrap_or(project::DEFAULT), key))
                        % self.shards
                }
                None if create.is_repeat => self.own,
                None => self.place(load()),
            },
            _ => self.own,
        }
    }

    /// An idle shard handles a create itself, which saves waking another core for it and for every later call. A busy
    /// shard spreads creates round-robin. `load` counts its sandboxes and the caller's other calls.
    pub fn place(&self, load: usize) -> u16 {
        if load < FEW {
            self.ahead.update(|ahead| (ahead + 1).min(FEW));
            return self.own;
        }
        let turn = || self.next.replace((self.next.get() + 1) % self.shards);
        match turn() {
            shard if shard == self.own && self.ahead.get() > 0 => {
                self.ahead.update(|ahead| ahead - 1);
                turn()
            }
            shard => shard,
        }
    }
}
