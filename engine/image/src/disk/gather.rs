//! A read of many short runs, copied from mappings of the layers. A system call for each would take most of its time.

use dsec_linux::mapping::Mapping;

use super::extents::{Run, Source};
use super::format::MAGIC;
use super::{Disk, Error};

/// With fewer, a mapping's page faults would cost more than the calls that it saves.
pub(super) const MIN_RUNS: usize = 8;
/// The same goes for a longer run.
const MAX_RUN_BYTES: usize = 128 << 10;
/// The processor cannot guess where the next runs are, so it is told of this many.
const RUNS_AHEAD: usize = 3;

impl Disk {
    /// Gives `false` if a mapping has failed. Only system calls can then tell what is wrong.
    pub(super) fn gather(&self, runs: &[Run], buffer: &mut [u8]) -> Result<bool, Error> {
        let sources: Vec<_> = runs.iter().map(|run| self.mapped(*run)).collect();
        let prefetch = |index: usize| {
            if let Some(Some((mapping, at))) = sources.get(index) {
                mapping.prefetch(*at);
            }
        };
        (1..RUNS_AHEAD).for_each(prefetch);
        for (index, (run, part)) in parts(runs, buffer).enumerate() {
            prefetch(index + RUNS_AHEAD);
            let Some((mapping, at)) = sources[index] else {
                self.read_run(run, part)?;
                continue;
            };
            self.check(run.source, run.range())?;
            // A file that was cut within a page gives zeros for the rest of that page, and no fault.
            if !mapping.copy_to(part, at) || (part.ends_with(&[0]) && !is_whole(mapping)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn mapped(&self, run: Run) -> Option<(&Mapping, u64)> {
        let Source { level, at } = run.source.filter(|_| run.bytes <= MAX_RUN_BYTES)?;
        at.and_then(|at| Some((self.layers.get(level)?.mapping()?, at)))
    }
}

/// Each run, with its part of `buffer`.
pub(super) fn parts<'a>(runs: &[Run], mut buffer: &'a mut [u8]) -> impl Iterator<Item = (Run, &'a mut [u8])> {
    runs.iter().map(move |run| (*run, buffer.split_off_mut(..run.bytes).expect("the runs add up to it")))
}

fn is_whole(mapping: &Mapping) -> bool {
    let mut end = [0; MAGIC.len()];
    mapping.copy_to(&mut end, mapping.size_bytes().saturating_sub(MAGIC.len() as u64)) && end == MAGIC
}
