//! Which layers of a chain of packs are worth merging.
//!
//! A layer is merged only with upper ones that together are about as large. So each byte is copied a logarithmic number
//! of times, and a large layer that many small packs share is left alone.

use std::ops::Range;

use crate::Layer;

/// From so many mergeable layers on, a merge may copy so much. A Dockerfile of a dozen steps copies next to nothing.
const SMALL_MERGES: (usize, u64) = (8, 64 << 20);
const LARGE_MERGES: (usize, u64) = (16, 3 << 30);

/// Copying this much costs less than the layer that it saves.
const NEGLIGIBLE_BYTES: u64 = 4 << 20;

/// The most data that a merge of `run` may have, if `layers` are enough for one.
pub(crate) fn budget_bytes(layers: &[Layer], run: &[Layer]) -> Option<u64> {
    match layers.iter().filter(|layer| layer.is_mergeable).count() {
        // Layers that each replace one huge file are no larger together.
        count if count >= LARGE_MERGES.0 => {
            run.iter().map(|it| it.size_bytes.saturating_add(NEGLIGIBLE_BYTES)).chain([LARGE_MERGES.1]).max()
        }
        count => (count >= SMALL_MERGES.0).then_some(SMALL_MERGES.1),
    }
}

/// Runs of two or more, the topmost first.
pub(crate) fn runs(layers: &[Layer]) -> Vec<Range<usize>> {
    let (mut runs, mut end) = (Vec::new(), layers.len());
    while end > 0 {
        let (mut start, mut bytes) = (end, 0_u64);
        while let Some(layer) = layers[..start].last().filter(|layer| layer.is_mergeable)
            && (start == end || layer.size_bytes <= bytes.saturating_add(NEGLIGIBLE_BYTES))
        {
            (start, bytes) = (start - 1, bytes.saturating_add(layer.size_bytes));
        }
        runs.extend((end - start > 1).then_some(start..end));
        end = start.min(end - 1);
    }
    runs
}
