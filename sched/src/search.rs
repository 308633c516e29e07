//! One create's way from node to node: a few for a permit at once, then a wait in one's queue, and so on.
//!
//! The waits grow, so that a create finds a permit that comes free elsewhere, and a long queue costs few messages.

use std::time::Duration;

use fastrand::Rng;

use crate::placement::{Fleet, NodeKey, Wish, Work};

const QUICK_TRIES: usize = 3;
const MAX_REFUSALS: usize = 5;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug)]
pub struct Try {
    pub node: NodeKey,
    /// How long to wait there for a permit. Without a time, for as long as the caller does.
    pub queue_for: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct Search {
    /// Those that have refused it, and then those that have had no permit since its last wait.
    avoid: Vec<NodeKey>,
    refusals: usize,
    waits: u32,
}

impl Search {
    /// `left` is what remains of the caller's timeout. Gives nothing if no node fits.
    pub fn next(&mut self, fleet: &Fleet, wish: Wish, left: Duration, random: &mut Rng) -> Option<Try> {
        if fleet.open_nodes() > self.refusals + 1
            && self.avoid.len() < self.refusals + QUICK_TRIES
            && let Some(node) = fleet.choose(&Wish { avoid: &self.avoid, ..wish }, random)
        {
            return Some(Try { node, queue_for: Some(Duration::ZERO) });
        }
        self.avoid.truncate(self.refusals);
        let node = fleet.choose(&Wish { avoid: &self.avoid, ..wish }, random)?;
        Some(Try { node, queue_for: self.next_wait(fleet, wish.work, left) })
    }

    /// For a try that queues. It has no end only if no other node is open, or is about to be.
    pub fn next_wait(&mut self, fleet: &Fleet, work: Work, left: Duration) -> Option<Duration> {
        let has_choice = fleet.open_nodes() + fleet.awaited_nodes() > self.refusals + 1;
        // Each try joins its queue at the back, and one turn at a GPU can take minutes.
        let longest = if work.gpus() > 0 { Duration::MAX } else { LONGEST_WAIT };
        let wait = FIRST_WAIT.saturating_mul(2_u32.saturating_pow(self.waits)).min(longest);
        self.waits += 1;
        (has_choice && wait + FIRST_WAIT < left).then_some(wait)
    }

    pub fn had_no_permit(&mut self, node: NodeKey) {
        self.avoid.push(node);
    }

    /// For any other refusal. Returns whether to go on.
    pub fn was_refused(&mut self, node: NodeKey) -> bool {
        self.avoid.insert(self.refusals, node);
        self.refusals += 1;
        self.refusals <= MAX_REFUSALS
    }
}
