//! The record of what a sandbox was refused.
//!
//! Whoever refuses something only counts it, in a [`Tally`]. The engine collects the counts when a command ends, a
//! trajectory is read or the sandbox stops, so no flood reaches a shard.

use dsec_proto::SandboxId;
use dsec_proto::message::{Refusal, RefusalKind};
use dsec_proto::tally::{MAX_TARGETS_PER_KIND, Tally};
use dsec_sched::sandbox::Event;

use crate::state::{State, now_unix_s};

/// As many as a full tally has.
const MAX_AT_ONCE: usize = RefusalKind::ENUM_VALUES.len() * (MAX_TARGETS_PER_KIND + 1);

/// Enters each under the step that was the latest when it first happened. They may be an agent's, and untrusted.
pub fn record(state: &State, id: SandboxId, refusals: Vec<Refusal>) {
    let mut tally = Tally::default();
    for Refusal { kind, target, count, unix_s } in refusals.into_iter().take(MAX_AT_ONCE) {
        if kind.variant_name().is_some() {
            tally.add(kind, &target, count, unix_s.min(now_unix_s()).max(0.0));
        }
    }
    for refusal in tally.take() {
        let refused = state
            .index()
            .history(id)
            .map(|history| history.refusals().with(id.to_string(), history.step_at(refusal.unix_s), refusal));
        refused.into_iter().for_each(|refused| state.send(Event::Record(refused.into())));
    }
}
