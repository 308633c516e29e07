//! What one sandbox was refused, step by step.

use std::collections::BTreeMap;

use dsec_proto::journal::Refused;
use dsec_proto::message::{Refusal, RefusalKind};
use dsec_proto::tally::{MAX_TARGETS_PER_KIND, OTHERS};

use crate::Record;

/// With this many records of a kind, later refusals are only counted, under the last step that had any.
const MAX_RECORDS_PER_KIND: usize = 512;

#[derive(Debug, Default)]
pub struct Refusals(BTreeMap<(RefusalKind, u64, String), Record>);

impl Refusals {
    /// The record that adds `refusal` to those of `step`, within the limits.
    pub fn with(&self, sandbox: String, mut step: u64, mut refusal: Refusal) -> Refused {
        let kind = refusal.kind;
        if !self.0.contains_key(&(kind, step, refusal.target.clone())) {
            let steps = || self.0.keys().filter(|(other, ..)| *other == kind).map(|(_, step, _)| *step);
            if steps().count() >= MAX_RECORDS_PER_KIND {
                (step, refusal.target) = (steps().max().unwrap_or(step), OTHERS.into());
            } else if steps().filter(|other| *other == step).count() >= MAX_TARGETS_PER_KIND {
                refusal.target = OTHERS.into();
            }
        }
        if let Some(known) = self.0.get(&(kind, step, refusal.target.clone())) {
            let known = known.read::<Refused>().refusal;
            refusal = Refusal { count: known.count.saturating_add(refusal.count), ..*known };
        }
        Refused { sandbox, step, refusal: refusal.into() }
    }

    /// Those of `steps`, oldest first.
    pub fn during(&self, steps: impl std::ops::RangeBounds<u64>) -> Vec<Refusal> {
        let records = self.0.iter().filter(|((_, step, _), _)| steps.contains(step));
        let mut refusals: Vec<_> = records.map(|(_, record)| *record.read::<Refused>().refusal).collect();
        refusals.sort_by(|a, b| a.unix_s.total_cmp(&b.unix_s));
        refusals
    }

    /// Gives the record that it replaces.
    pub(crate) fn insert(&mut self, refused: &Refused, record: Record) -> Option<Record> {
        self.0.insert((refused.refusal.kind, refused.step, refused.refusal.target.clone()), record)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.values()
    }
}
