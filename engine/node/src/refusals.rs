//! The record of what a sandbox was refused.
//!
//! Whoever refuses something only counts it, in a [`Tally`](dsec_proto::tally::Tally). The engine collects
//! the counts when a command ends, a trajectory is read or the sandbox stops, so no flood reaches a shard.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_proto::message::{Exit, Refusal, RefusalKind, Refusals, TakeRefusals};
use dsec_proto::tally::{MAX_TARGETS_PER_KIND, Tally};

use super::Sandbox;
use crate::ledger::now_unix_s;
use crate::network;
use crate::shard::Shard;

/// An agent answers at once, unless its host is far behind.
const PATIENCE: Duration = Duration::from_secs(5);

/// As many as a full tally has.
const MAX_AT_ONCE: usize = RefusalKind::ENUM_VALUES.len() * (MAX_TARGETS_PER_KIND + 1);

/// Writes may be failing with less than this free, or less than an eighth of a small limit.
const DISK_FULL_BELOW_BYTES: u64 = 1 << 20;

/// Fetches what has been refused since the last command ended.
pub async fn collect(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) {
    if sandbox.ready.initialized() {
        collect_from_agent(shard, sandbox).await;
        shard.timer.before(shard.timer.now() + PATIENCE, network::collect(shard, sandbox)).await;
    }
}

/// Enough for a sandbox that is about to end, whose link gives a last report.
pub async fn collect_from_agent(shard: &Shard, sandbox: &Sandbox) {
    // It was asked just before that.
    if sandbox.machine.as_ref().is_some_and(|machine| machine.is_saved()) {
        return;
    }
    let taken = async { sandbox.agent().ask::<Refusals>(TakeRefusals {}).await };
    if let Some(Ok(taken)) = shard.timer.before(shard.timer.now() + PATIENCE, taken).await {
        record(shard, sandbox.id, taken.refusals);
    }
}

/// Takes those that an agent has sent with a command's end, and adds those that show in it.
pub fn take_from(shard: &Shard, sandbox: &Sandbox, exit: &mut Exit) {
    // Nothing counts the writes that a quota refuses, so this looks for a cause when a command has failed.
    let is_disk_full = || {
        let limit_bytes = sandbox.description.disk_limit_mb << 20;
        let used = shard.settings.site.disk_used_bytes(&sandbox.description.id);
        used.is_ok_and(|bytes| limit_bytes.saturating_sub(bytes) < DISK_FULL_BELOW_BYTES.min(limit_bytes / 8))
    };
    let was_cut = exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0;
    let reached = [("output", was_cut), ("disk", exit.exit_code != 0 && is_disk_full())];
    let limits = reached.into_iter().filter(|(_, is_reached)| *is_reached).map(|(name, _)| Refusal {
        kind: RefusalKind::Limit,
        target: name.into(),
        count: 1,
        unix_s: now_unix_s(),
    });
    record(shard, sandbox.id, limits.chain(exit.refusals.take().into_iter().flatten()).collect());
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
