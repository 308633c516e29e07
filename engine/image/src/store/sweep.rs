//! Frees layers that no image names, with no lock between the nodes that share the store.
//!
//! ```text
//! import:  claim the digest ─▶ ensure layers/<digest> ─▶ publish the record ─▶ drop the claim
//! sweep:   condemn unused blobs ─▶ read claims, then records ─▶ restore or purge each
//! ```
//!
//! An import that found its blob in `layers/` made its claim before the blob was condemned. So the sweep's
//! second look sees that claim, or the record that followed it, and restores the blob. An import that
//! claims later finds no blob and publishes its own. A condemned blob is restored or purged once, so any sweep may
//! finish the work of another, dead or alive. A reader's lease counts as a claim.

use std::collections::HashSet;

use super::Store;
use crate::blob::Blob;
use crate::objects::{Condemned, IMAGES, LAYERS, layer_key};
use crate::{Digest, Error};

/// What one sweep deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub layers: u32,
    pub stored_bytes: u64,
}

impl Store {
    /// Frees the layers that no image names and no node has a lease or a claim on, and what dead writers left.
    pub fn collect_garbage(&self) -> Result<Collected, Error> {
        self.objects.remove_abandoned()?;
        self.sweep()
    }

    pub(super) fn sweep(&self) -> Result<Collected, Error> {
        let in_use = self.layers_in_use()?;
        for (_, layer) in self.keys_with_digests(LAYERS)? {
            if !in_use.contains(&layer) {
                self.objects.condemn(&layer)?;
            }
        }
        let collected = self.restore_or_purge()?;
        self.remove_stray_profiles().map(|()| collected)
    }

    /// Opens a blob, even while a sweep has it condemned.
    pub(super) fn open_blob(&self, layer: &Digest) -> Result<Blob, Error> {
        if let Some(blob) = self.open_uncondemned(layer)? {
            return Ok(blob);
        }
        for condemned in self.condemned_copies(layer)? {
            if let Some(object) = self.objects.open_condemned(&condemned)? {
                return Blob::open(object, self.objects.locate(&layer_key(layer)), layer);
            }
        }
        // It may have been restored in the meantime.
        self.open_uncondemned(layer)?.ok_or(Error::LayerNotFound(*layer))
    }

    /// Opens a blob that the caller has a lease or a claim on, and which therefore stays.
    ///
    /// A sweep that has condemned the blob may have missed the lease. Of its purge and this restore,
    /// only one can succeed.
    pub fn open_leased(&self, layer: &Digest) -> Result<Blob, Error> {
        if let Some(blob) = self.open_uncondemned(layer)? {
            return Ok(blob);
        }
        self.condemned_copies(layer)?.iter().try_for_each(|condemned| self.objects.restore(condemned))?;
        self.open_blob(layer)
    }

    fn open_uncondemned(&self, layer: &Digest) -> Result<Option<Blob>, Error> {
        let key = layer_key(layer);
        self.objects
            .open(&key)?
            .map(|object| Blob::open(object, self.objects.locate(&key), layer))
            .transpose()
    }

    fn condemned_copies(&self, layer: &Digest) -> Result<Vec<Condemned>, Error> {
        Ok(self.objects.condemned()?.into_iter().filter(|blob| blob.layer == *layer).collect())
    }

    fn restore_or_purge(&self) -> Result<Collected, Error> {
        let mut collected = Collected::default();
        let condemned = self.objects.condemned()?;
        if condemned.is_empty() {
            return Ok(collected);
        }
        let in_use = self.layers_in_use()?;
        for blob in condemned {
            if in_use.contains(&blob.layer) {
                self.objects.restore(&blob)?;
            } else if let Some(stored_bytes) = self.objects.purge(&blob)? {
                collected.layers += 1;
                collected.stored_bytes += stored_bytes;
            }
        }
        Ok(collected)
    }

    /// Fails on a record that it cannot read, as that record might name any layer.
    fn layers_in_use(&self) -> Result<HashSet<Digest>, Error> {
        // In the order in which they pass a layer on: a pack claims it under a lease, and then names it.
        let mut in_use = self.leased_layers()?;
        in_use.extend(self.objects.claimed()?);
        for project in self.keys(IMAGES)? {
            in_use.extend(self.records(&project)?.iter().flat_map(|image| &image.layers).map(|l| l.digest));
        }
        Ok(in_use)
    }
}
