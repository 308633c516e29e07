//! Makes a stack of layers show what unpacking them in order would give.
//!
//! A layer is converted with no regard to what is below it, so that any number of images can share it.
//! overlayfs then differs from unpacking in a few cases:
//!
//! - A directory that a layer only implied hides the mode, owner and xattrs of the one below, or a symlink.
//! - A hard link cannot reach a file below.
//! - The root cannot be opaque.
//! - No layer may occur twice.
//!
//! So both results are worked out from the layers' metadata. Their difference, if any, is the *fix-up*:
//! one more layer on top.
//!
//! A long chain of packs is also [squashed](squash) here, as a [`policy`] says.

mod derived;
mod fixup;
mod merge;
pub(crate) mod policy;
mod squash;

use std::collections::HashSet;

use self::merge::{Merged, Rules};
use crate::blob::Blob;
use crate::erofs::{self, block_at};
use crate::tree::{ROOT, Tree};
use crate::{ArchiveError, Digest, Error, Layer, Limit};

pub(crate) use derived::Derived;

/// `layers` with only the highest occurrence of each.
pub(crate) fn distinct(layers: &[Layer]) -> Vec<Layer> {
    let mut seen = HashSet::new();
    let mut distinct: Vec<_> =
        layers.iter().rev().filter(|layer| seen.insert(layer.digest)).cloned().collect();
    distinct.reverse();
    distinct
}

/// The fix-up that goes on top of [`distinct`]. The lowest `sound` layers are known to need none themselves.
pub(crate) fn fixup(
    layers: &[Layer],
    sound: usize,
    open: impl Fn(&Digest) -> Result<Blob, Error>,
) -> Result<Option<Derived>, Error> {
    check_metadata(layers)?;
    let stacked = distinct(layers);
    let mut entries = 0;
    let mut read = |layers: &[Layer]| {
        let read_one = |layer: &Layer| {
            let tree = read_tree(&open(&layer.digest)?, &layer.digest)?;
            entries += tree.entries();
            Limit::StackEntries.check(entries)?;
            Ok(tree)
        };
        layers.iter().map(read_one).collect::<Result<Vec<_>, Error>>()
    };

    // Usually this settles it, and the base image, which is by far the largest part, is never read.
    let upper = read(&layers[sound..])?;
    if stacked.len() == layers.len() && upper.iter().all(stands_alone) {
        return Ok(None);
    }
    let mut trees = read(&layers[..sound])?;
    trees.extend(upper);

    let highest = |layer: &Layer| layers.iter().rposition(|other| other.digest == layer.digest);
    let unpacked = Merged::new(&trees, layers.iter().filter_map(highest), Rules::Unpack)?;
    let overlaid = Merged::new(&trees, stacked.iter().filter_map(highest), Rules::Overlay)?;
    fixup::between(&unpacked, &overlaid, layers)
}

/// The most of the upper `layers` that make one within the limits and `budget_bytes`, if that is two or more, and how many.
pub(crate) fn squash_upper(
    layers: &[Layer],
    budget_bytes: u64,
    open: impl Fn(&Digest) -> Result<Blob, Error>,
) -> Result<Option<(Derived, usize)>, Error> {
    let mut layers = layers;
    while check_metadata(layers).is_err() {
        layers = &layers[1..];
    }
    let trees = layers.iter().map(|layer| read_tree(&open(&layer.digest)?, &layer.digest));
    let trees = trees.collect::<Result<Vec<_>, _>>()?;
    for start in 0..layers.len().saturating_sub(1) {
        match squash::squash(&trees[start..], &layers[start..]) {
            Ok(squashed) if squashed.data_bytes() <= budget_bytes => {
                return Ok(Some((squashed, layers.len() - start)));
            }
            Ok(_) | Err(Error::BadArchive(ArchiveError::OverLimit(_))) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

fn check_metadata(layers: &[Layer]) -> Result<(), ArchiveError> {
    Limit::StackMetadataBytes.check(layers.iter().map(|it| it.metadata.end - it.metadata.start).sum::<u64>())
}

/// Whether overlayfs does with this layer what unpacking would, whatever is below.
fn stands_alone(tree: &Tree) -> bool {
    let mut others = tree.nodes.iter().skip(ROOT + 1);
    !tree.nodes[ROOT].is_opaque() && !others.any(|node| node.is_implied() || node.target_below().is_some())
}

fn read_tree(blob: &Blob, digest: &Digest) -> Result<Tree, Error> {
    let sections = blob.sections();
    let metadata = blob.read_range(sections.metadata.clone())?;
    let implied = blob.read_range(sections.implied_directories.clone())?;
    erofs::read_tree(&metadata, block_at(sections.metadata.start), &implied)
        .ok_or_else(|| Error::corrupt(digest.to_string().as_ref(), "its metadata is not as dsec writes it"))
}
