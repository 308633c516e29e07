//! The record of what a sandbox was refused.
//!
//! Whoever refuses something only counts it, in a [`Tally`](dsec_proto::tally::Tally). The engine collects
//! the counts when a command ends, a trajectory is read or the sandbox stops, so no flood reaches a shard.

use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_proto::message::{Refusal, RefusalKind, Refusals, TakeRefusals};
use dsec_proto::tally::{MAX_TARGETS_PER_KIND, Tally};

use super::Sandbox;
use crate::ledger::now_unix_s;
use crate::shard::Shard;

/// An agent answers at once, unless its host is far behind.
const PATIENCE: Duration = Duration::from_secs(5);

/// As many as a full tally has.
const MAX_AT_ONCE: usize = RefusalKind::ENUM_VALUES.len() * (MAX_TARGETS_PER_KIND + 1);

/// Fetches what has been refused since the last command ended.
pub async fn collect(shard: &Shard, sandbox: &Sandbox) {
    if !sandbox.ready.initialized() {
        return;
    }
    let taken = sandbox.agent.ask::<Refusals>(TakeRefusals {});
    if let Some(Ok(taken)) = shard.timer.before(shard.timer.now() + PATIENCE, taken).await {
        record(shard, sandbox.id, taken.refusals);
    }
}

/// Enters each under the step that was the latest when it first happened. They may be an agent's, and untrusted.
pub fn record(shard: &Shard, id: SandboxId, refusals: Vec<Refusal>) {
    let mut tally = Tally::default();
    for Refusal { kind, target, count, unix_s } in refusals.into_iter().take(MAX_AT_ONCE) {
        if kind.variant_name().is_some() {
            tally.add(kind, &target, count, unix_s.min(now_unix_s()).max(0.0));
        }
    }
    for refusal in tally.take() {
        let refused = shard
            .ledger
            .book()
            .page(id)
            .map(|page| page.refusals().with(id.to_string(), page.step_at(refusal.unix_s), refusal));
        if let Some(refused) = refused {
            shard.ledger.append(refused).expect("a record of a refusal is short");
        }
    }
}
