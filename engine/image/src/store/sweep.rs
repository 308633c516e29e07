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
use std::time::SystemTime;

use super::Store;
use crate::blob::Blob;
use crate::objects::{IMAGES, layer_key};
use crate::{Digest, Error, Image};

/// What one sweep deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub layers: u32,
    pub stored_bytes: u64,
}

impl Store {
    /// Frees the layers that no image names and no node has a lease or a claim on, and what dead writers left.
    pub fn collect_garbage(&self) -> Result<Collected, Error> {
        self.collect_garbage_at(SystemTime::now())
    }

    /// `now` decides which leases have run out.
    pub fn collect_garbage_at(&self, now: SystemTime) -> Result<Collected, Error> {
        self.objects.remove_abandoned()?;
        self.sweep(now)
    }

    pub(super) fn sweep(&self, now: SystemTime) -> Result<Collected, Error> {
        let in_use = self.layers_in_use(now)?;
        let unused = self.objects.layers()?.into_iter().filter(|layer| !in_use.contains(layer));
        self.for_each(unused, |layer| self.objects.condemn(&layer))?;
        let collected = self.restore_or_purge(now)?;
        self.remove_stray_profiles().map(|()| collected)
    }

    /// Opens a blob, even while a sweep has it condemned.
    pub(super) fn open_blob(&self, layer: &Digest) -> Result<Blob, Error> {
        if let Some(blob) = self.open_uncondemned(layer)? {
            return Ok(blob);
        }
        for condemned in self.objects.condemned(Some(layer))? {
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
        self.objects
            .condemned(Some(layer))?
            .iter()
            .try_for_each(|condemned| self.objects.restore(condemned))?;
        self.open_blob(layer)
    }

    fn open_uncondemned(&self, layer: &Digest) -> Result<Option<Blob>, Error> {
        let open = |object| Blob::open(object, self.objects.locate(&layer_key(layer)), layer);
        self.objects.open_layer(layer)?.map(open).transpose()
    }

    fn restore_or_purge(&self, now: SystemTime) -> Result<Collected, Error> {
        let condemned = self.objects.condemned(None)?;
        if condemned.is_empty() {
            return Ok(Collected::default());
        }
        let in_use = self.layers_in_use(now)?;
        let purged = self.for_each(condemned, |blob| {
            if in_use.contains(&blob.layer) {
                self.objects.restore(&blob).map(|()| None)
            } else {
                self.objects.purge(&blob)
            }
        })?;
        Ok(purged.into_iter().flatten().fold(Collected::default(), |so_far, stored_bytes| Collected {
            layers: so_far.layers + 1,
            stored_bytes: so_far.stored_bytes + stored_bytes,
        }))
    }

    /// Fails on a record that it cannot read, as that record might name any layer.
    fn layers_in_use(&self, now: SystemTime) -> Result<HashSet<Digest>, Error> {
        // In the order in which they pass a layer on: a pack claims it under a lease, and then names it.
        let mut in_use = self.leased_layers(now)?;
        in_use.extend(self.objects.claimed()?);
        let records = self.keys_by_project(IMAGES)?.into_iter().filter(|key| key.ends_with(".json"));
        let named = self.for_each(records, |key| {
            let layers = self.read_record::<Image>(&key)?.into_iter().flat_map(|image| image.layers);
            Ok(Vec::from_iter(layers.map(|layer| layer.digest)))
        })?;
        in_use.extend(named.into_iter().flatten());
        Ok(in_use)
    }
}
