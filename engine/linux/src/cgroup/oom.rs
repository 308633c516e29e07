//! Whether a cgroup's kills for memory were for its own limit.
//!
//! The kernel counts every kill in the victim's cgroup, whoever was short of memory. It records a shortage in the cgroup
//! whose limit was reached, just before the kill. So a kill with no shortage of the cgroup's own to answer for it is the
//! host's.

use std::time::{Duration, Instant};

/// How long after a shortage its kill may come, if the process that is to do it gets no core.
const KILL_LAG: Duration = Duration::from_secs(10);

/// A sandbox's shortages of memory so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutOfMemory {
    /// Processes killed for memory, whether the sandbox or the whole host lacked it.
    pub kills: u64,
    /// Whether its own limit cannot account for them.
    pub by_host: bool,
}

/// What the kernel has recorded, in all.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub kills: u64,
    pub own_shortages: u64,
    /// Of the cgroups above it, on version 1.
    pub shared_shortages: u64,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    seen: Counts,
    /// Own shortages that no kill has answered yet, and when the latest was seen.
    unanswered: Option<(u64, Instant)>,
    shared_at: Option<Instant>,
    by_host: bool,
}

impl Ledger {
    /// Version 1 `merges` the shortages of processes that run out together, so there one can answer for several kills.
    pub fn update(&mut self, counts: Counts, merges: bool, now: Instant) -> OutOfMemory {
        if counts.shared_shortages > self.seen.shared_shortages {
            (self.shared_at, self.unanswered) = (Some(now), None);
        }
        if let new @ 1.. = counts.own_shortages.saturating_sub(self.seen.own_shortages) {
            self.unanswered = Some((new + self.unanswered.map_or(0, |(count, _)| count), now));
        }
        let kills = counts.kills.saturating_sub(self.seen.kills);
        let is_one_each = !merges || self.shared_at.is_some_and(|at| now < at + KILL_LAG);
        match &mut self.unanswered {
            Some((count, _)) if is_one_each => {
                self.by_host |= kills > *count;
                *count = count.saturating_sub(kills);
            }
            Some(_) => {}
            None => self.by_host |= kills > 0,
        }
        self.unanswered.take_if(|(_, since)| now >= *since + KILL_LAG);
        self.seen = Counts { own_shortages: counts.own_shortages.max(self.seen.own_shortages), ..counts };
        OutOfMemory { kills: counts.kills, by_host: self.by_host }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look is its time in seconds, and then the kills, own shortages and shared shortages so far.
    fn is_hosts(merges: bool, looks: &[[u64; 4]]) -> bool {
        let (mut ledger, start) = (Ledger::default(), Instant::now());
        let look = |&[time, kills, own_shortages, shared_shortages]: &[u64; 4]| {
            let counts = Counts { kills, own_shortages, shared_shortages };
            ledger.update(counts, merges, start + Duration::from_secs(time)).by_host
        };
        looks.iter().map(look).fold(false, |_, last| last)
    }

    #[test]
    fn a_kill_after_the_cgroups_own_shortage_is_its_own() {
        for merges in [false, true] {
            assert!(!is_hosts(merges, &[[0, 1, 1, 0], [60, 2, 2, 0]]));
            assert!(!is_hosts(merges, &[[0, 0, 1, 0], [600, 1, 1, 0]]), "a look came in between");
        }
        assert!(!is_hosts(true, &[[0, 3, 1, 0]]));
    }

    #[test]
    fn a_kill_with_no_shortage_is_the_hosts_for_good() {
        for merges in [false, true] {
            assert!(is_hosts(merges, &[[0, 1, 0, 0], [1, 2, 5, 0]]));
        }
    }

    #[test]
    fn earlier_shortages_do_not_answer_for_a_later_kill() {
        for merges in [false, true] {
            assert!(is_hosts(merges, &[[0, 1, 4, 0], [20, 1, 4, 0], [21, 2, 4, 0]]));
        }
        assert!(is_hosts(false, &[[0, 1, 1, 0], [1, 2, 1, 0]]));
        assert!(is_hosts(true, &[[0, 1, 1, 0], [1, 2, 1, 1]]));
        assert!(is_hosts(true, &[[0, 2, 1, 1]]));
    }
}
