//! Refusals, counted until they are reported. However many there are, a tally stays small.

use crate::message::{Refusal, RefusalKind};

/// Each kind has room of its own, so that a flood of one cannot hide another.
pub const MAX_TARGETS_PER_KIND: usize = 32;
pub const MAX_TARGET_CHARS: usize = 255;

/// Stands for the targets that there was no room for.
pub const OTHERS: &str = "(others)";

#[derive(Debug, Default)]
pub struct Tally(Vec<Refusal>);

impl Tally {
    pub fn note(&mut self, kind: RefusalKind, target: &str, unix_s: f64) {
        self.add(kind, target, 1, unix_s);
    }

    /// `target` may be the sandbox's own words, so all but printable ASCII is replaced.
    pub fn add(&mut self, kind: RefusalKind, target: &str, count: u64, unix_s: f64) {
        let printable = |letter: char| if matches!(letter, ' '..='~') { letter } else { '?' };
        let mut target: String = target.chars().take(MAX_TARGET_CHARS).map(printable).collect();
        let of_kind = || self.0.iter().filter(|refusal| refusal.kind == kind);
        if of_kind().count() >= MAX_TARGETS_PER_KIND && of_kind().all(|refusal| refusal.target != target) {
            target = OTHERS.into();
        }
        match self.0.iter_mut().find(|refusal| refusal.kind == kind && refusal.target == target) {
            Some(known) => known.count = known.count.saturating_add(count),
            None => self.0.push(Refusal { kind, target, count, unix_s }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// In the order that they first came.
    pub fn take(&mut self) -> Vec<Refusal> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_whole_and_hides_no_other_kind() {
        let mut tally = Tally::default();
        for port in 0..10_000 {
            tally.note(RefusalKind::Connection, &format!("tcp 192.0.2.1:{port}"), 1.0);
        }
        tally.note(RefusalKind::Connection, "tcp 192.0.2.1:0", 2.0);
        tally.note(RefusalKind::Lookup, "a\x1b[0m\n", 3.0);
        let refusals = tally.take();
        assert_eq!(refusals.len(), MAX_TARGETS_PER_KIND + 2);
        assert_eq!(refusals.iter().map(|refusal| refusal.count).sum::<u64>(), 10_002);
        assert_eq!((refusals[0].count, refusals[0].unix_s), (2, 1.0));
        assert_eq!(refusals[MAX_TARGETS_PER_KIND].target, OTHERS);
        assert_eq!(refusals.last().unwrap().target, "a?[0m?");
        assert!(tally.is_empty());
    }
}
