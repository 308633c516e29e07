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
//!
//! A layer that only leases keep is marked as unnamed. Nodes then give it up once it is idle, and sweep again.

use std::collections::HashSet;
use std::time::SystemTime;

use super::Store;
use super::uses::USED;
use crate::blob::Blob;
use crate::objects::{IMAGES, digest_in, layer_key};
use crate::{Digest, Error, Image};

const UNNAMED: &str = "unnamed";

/// What one sweep deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub layers: u32,
    pub stored_bytes: u64,
}

impl std::ops::Add for Collected {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { layers: self.layers + other.layers, stored_bytes: self.stored_bytes + other.stored_bytes }
    }
}

/// What one look at the store has found to keep layers.
struct Holders {
    leased: HashSet<Digest>,
    claimed: HashSet<Digest>,
    named: HashSet<Digest>,
    /// The key of each record, and when its name expires if it is never used.
    records: Vec<(String, Option<SystemTime>)>,
}

impl Holders {
    fn keep(&self, layer: &Digest) -> bool {
        [&self.leased, &self.claimed, &self.named].iter().any(|layers| layers.contains(layer))
    }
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
        // These follow records, so they are listed first: one that is then found to have none is a stray.
        let (marked, scheduled, used) =
            (self.unnamed_layers()?, self.scheduled()?, self.keys_by_project(USED)?);
        let (holders, layers) = (self.holders(now)?, self.objects.layers()?);
        self.for_each(layers.iter().filter(|layer| !holders.keep(layer)), |layer| {
            self.objects.condemn(layer)
        })?;
        let collected = self.restore_or_purge(now)?;
        self.remove_stray_profiles()?;

        let is_unnamed = |layer: &Digest| holders.leased.contains(layer) && !holders.named.contains(layer);
        let (unnamed, key) =
            (HashSet::from_iter(layers.into_iter().filter(is_unnamed)), |it| format!("{UNNAMED}/{it}"));
        self.for_each(unnamed.difference(&marked), |layer| self.objects.put_heartbeat(&key(*layer), b""))?;
        self.for_each(marked.difference(&unnamed), |layer| self.objects.delete(&key(*layer)))?;

        let records = holders.records.iter().map(|(key, due)| (key.as_str(), *due));
        self.remove_stray_uses(used, &records.clone().map(|(key, _)| key).collect())?;
        self.settle_abandoned_reports(now)?;
        // Last, since the entry of a name that has expired is what has another node finish this sweep.
        self.mend_schedule(&scheduled, &Vec::from_iter(records.filter_map(|(key, due)| Some((key, due?)))))?;
        Ok(collected)
    }

    /// Those that the last sweep kept only for their leases.
    pub fn unnamed_layers(&self) -> Result<HashSet<Digest>, Error> {
        Ok(self.objects.list(UNNAMED)?.iter().filter_map(|name| digest_in(name)).collect())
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
        let holders = self.holders(now)?;
        let purged = self.for_each(condemned, |blob| {
            if holders.keep(&blob.layer) {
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
    fn holders(&self, now: SystemTime) -> Result<Holders, Error> {
        // In the order in which they pass a layer on: a pack claims it under a lease, and then names it.
        let leased = self.leases(now)?.into_keys().collect();
        let claimed = self.objects.claimed()?.into_iter().collect();
        let keys = self.keys_by_project(IMAGES)?.into_iter().filter(|key| key.ends_with(".json"));
        let read = |key: String| {
            let digests = |image: &Image| Vec::from_iter(image.layers.iter().map(|layer| layer.digest));
            Ok(self.read_record::<Image>(&key)?.map(|image| (digests(&image), (key, image.expires(None)))))
        };
        let (named, records): (Vec<_>, _) = self.for_each(keys, read)?.into_iter().flatten().unzip();
        Ok(Holders { leased, claimed, named: named.into_iter().flatten().collect(), records })
    }
}
