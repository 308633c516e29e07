//! Which layers of a chain of packs are worth merging.
//!
//! A layer is merged only with upper ones that together are about as large. So each byte is copied a logarithmic number
//! of times, and a large layer that many small packs share is left alone.

use std::ops::Range;

use crate::Layer;

/// From so many mergeable layers on, a merge may copy so much. A Dockerfile of a dozen steps copies next to nothing.
const BUDGETS: [(usize, u64); 2] = [(16, 3 << 30), (8, 64 << 20)];

/// Copying this much costs less than the layer that it saves.
const NEGLIGIBLE_BYTES: u64 = 4 << 20;

/// The most data that a merged layer may have, if there are enough layers for a merge.
pub(crate) fn budget_bytes(layers: &[Layer]) -> Option<u64> {
    let count = layers.iter().filter(|layer| layer.is_mergeable).count();
    BUDGETS.iter().find(|(least, _)| count >= *least).map(|(_, bytes)| *bytes)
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
