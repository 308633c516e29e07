//! A pack's layer, and the merging of those beneath it.
//!
//! A merge only adds a layer, which the new image has in place of several. Earlier images and the sandboxes on them keep
//! theirs. It leaves the new layer out, so all packs of one parent share its result.

use std::io::Read;

use tracing::warn;

use super::draft::Draft;
use super::notes::{MERGED, NoteLock};
use crate::notation::Notation;
use crate::oci::Reuse;
use crate::stack::{self, policy};
use crate::{Error, Layer, archive, convert};

impl Draft<'_> {
    /// `below`, and a layer of `tar`, which is in overlayfs's own notation.
    pub fn add_over(&self, below: &[Layer], tar: impl Read, may_merge: bool) -> Result<Vec<Layer>, Error> {
        self.keep(below)?;
        let (file, layer, _) =
            self.write(|out| convert::copy_files(archive::decompress(tar)?, Notation::Overlay, out))?;
        let own = self.add(file, Layer { is_mergeable: true, ..layer })?;
        let mut layers = if may_merge { self.shorten(below) } else { below.to_vec() };
        layers.push(own);
        if below.is_empty() { Ok(layers) } else { self.stack(&layers, layers.len() - 1) }
    }

    /// A merge that fails costs no pack, and the next generation tries again.
    fn shorten(&self, below: &[Layer]) -> Vec<Layer> {
        let mut layers = below.to_vec();
        for run in policy::runs(below) {
            let Some(budget_bytes) = policy::budget_bytes(below, &below[run.clone()]) else { break };
            match self.merge(&below[run.clone()], budget_bytes) {
                Ok(Some((merged, count))) => drop(layers.splice(run.end - count..run.end, [merged])),
                Ok(None) => {}
                Err(error) => warn!(%error, "cannot merge the layers beneath a pack"),
            }
        }
        layers
    }

    /// Gives one layer for so many of the upper ones.
    fn merge(&self, run: &[Layer], budget_bytes: u64) -> Result<Option<(Layer, usize)>, Error> {
        let open = |layer: &_| self.store.open_blob(layer);
        let Some((squashed, count)) = stack::squash_upper(run, budget_bytes, open)? else { return Ok(None) };
        let mut name = blake3::Hasher::new();
        run[run.len() - count..].iter().for_each(|layer| _ = name.update(layer.digest.0.as_bytes()));
        let note = format!("{MERGED}/{}.json", name.finalize());
        let _lock = NoteLock::wait_for(self.store.objects.locate(&note));
        if let Some(merged) = self.noted(&note, Reuse::IfPresent) {
            return Ok(Some((merged, count)));
        }
        let merged = self.add_derived(squashed)?;
        self.store.write_record(&note, &merged).map(|()| Some((merged, count)))
    }
}
