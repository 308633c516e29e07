//! Frees layers that no image names, with no lock between the nodes that share the store.
//!
//! ```text
//! import:  claim the digest ─▶ ensure layers/<digest> ─▶ publish the record ─▶ drop the claim
//! sweep:   move unused blobs to condemned/ ─▶ read claims, then records ─▶ restore or delete each
//! ```
//!
//! An import that found its blob in `layers/` made its claim before the blob was moved. So the sweep's
//! second look sees that claim, or the record that followed it, and restores the blob. An import that
//! claims later finds no blob and publishes its own. Each condemned name is used once, so any sweep may
//! finish the work of another, dead or alive. A reader's lease counts as a claim.

use std::collections::HashSet;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use super::temp::{self, Temp};
use super::{CONDEMNED, IMAGES, LAYERS, Store, TMP, list};
use crate::blob::Blob;
use crate::error::IoResultExt;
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
        temp::remove_abandoned(&self.root.join(TMP))?;
        self.sweep()
    }

    /// Keeps a layer from being deleted until the result is dropped.
    pub(super) fn claim(&self, layer: &Digest) -> Result<Temp, Error> {
        Temp::create(&self.root.join(TMP), &layer.to_string())
    }

    pub(super) fn sweep(&self) -> Result<Collected, Error> {
        self.condemn(&self.layers_in_use()?)?;
        let collected = self.settle()?;
        self.remove_stray_profiles().map(|()| collected)
    }

    /// Opens a blob, even while a sweep has it set aside.
    pub(super) fn open_blob(&self, layer: &Digest) -> Result<Blob, Error> {
        if let Some(blob) = Blob::open(self.layer_path(layer), layer)? {
            return Ok(blob);
        }
        let set_aside = self.labelled(CONDEMNED)?.into_iter().filter(|(_, digest)| digest == layer);
        let paths = set_aside.map(|(name, _)| self.root.join(CONDEMNED).join(name));
        // It may have been restored in the meantime.
        let mut blobs = paths.chain([self.layer_path(layer)]).map(|path| Blob::open(path, layer));
        blobs.find_map(Result::transpose).unwrap_or(Err(Error::LayerNotFound(*layer)))
    }

    /// Opens a blob that the caller has a lease or a claim on, and which therefore stays.
    ///
    /// A sweep that has set the blob aside may have missed the lease. Of its deletion and this rename,
    /// only one can succeed.
    pub fn open_leased(&self, layer: &Digest) -> Result<Blob, Error> {
        if let Some(blob) = Blob::open(self.layer_path(layer), layer)? {
            return Ok(blob);
        }
        for (name, _) in self.labelled(CONDEMNED)?.iter().filter(|(_, digest)| digest == layer) {
            self.restore(&self.root.join(CONDEMNED).join(name), layer)?;
        }
        self.open_blob(layer)
    }

    fn restore(&self, condemned: &Path, layer: &Digest) -> Result<(), Error> {
        let home = self.layer_path(layer);
        fs::rename(condemned, &home).if_found().during("restore", condemned)?;
        temp::sync_parent(&home)
    }

    fn condemn(&self, in_use: &HashSet<Digest>) -> Result<(), Error> {
        for (_, digest) in self.labelled(LAYERS)?.iter().filter(|(_, digest)| !in_use.contains(digest)) {
            let nonce = RandomState::new().hash_one(digest);
            let (from, to) = (self.layer_path(digest), format!("{nonce:016x}.{digest}"));
            fs::rename(&from, self.root.join(CONDEMNED).join(to)).if_found().during("set aside", &from)?;
        }
        Ok(())
    }

    fn settle(&self) -> Result<Collected, Error> {
        let mut collected = Collected::default();
        let condemned = self.labelled(CONDEMNED)?;
        if condemned.is_empty() {
            return Ok(collected);
        }
        let in_use = self.layers_in_use()?;
        for (name, digest) in condemned {
            let path = self.root.join(CONDEMNED).join(name);
            if in_use.contains(&digest) {
                self.restore(&path, &digest)?;
                continue;
            }
            let deleted = fs::metadata(&path).and_then(|blob| fs::remove_file(&path).map(|()| blob.len()));
            if let Some(stored_bytes) = deleted.if_found().during("delete", &path)? {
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
        in_use.extend(self.labelled(TMP)?.into_iter().map(|(_, digest)| digest));
        for project in list(&self.root.join(IMAGES))? {
            in_use.extend(self.records(&project)?.iter().flat_map(|image| &image.layers).map(|l| l.digest));
        }
        Ok(in_use)
    }

    /// The files in one of the store's directories whose names end in a digest.
    pub(super) fn labelled(&self, directory: &str) -> Result<Vec<(String, Digest)>, Error> {
        let with_digest = |name: String| name.rsplit('.').next()?.parse().ok().map(|digest| (name, digest));
        Ok(list(&self.root.join(directory))?.into_iter().filter_map(with_digest).collect())
    }
}

/// The interleavings that matter, a step at a time.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    fn store_with_an_image() -> (tempfile::TempDir, Store, Digest) {
        let (folder, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut tar = Vec::new();
        crate::pack_folder(folder.path(), &mut tar).unwrap();
        let store = Store::open(root.path()).unwrap();
        let digest = store.import("default", "a", &tar[..], Config::default()).unwrap().layers[0].digest;
        (root, store, digest)
    }

    #[test]
    fn a_claim_keeps_a_layer_that_no_image_names() {
        let (_root, store, digest) = store_with_an_image();
        let claim = store.claim(&digest).unwrap();
        store.remove("default", "a").unwrap();
        assert!(store.layer_path(&digest).exists());
        drop(claim);
        store.sweep().unwrap();
        assert!(matches!(store.open_blob(&digest), Err(Error::LayerNotFound(_))));
    }

    #[test]
    fn a_layer_condemned_on_a_stale_view_stays_readable_and_is_restored() {
        let (_root, store, digest) = store_with_an_image();
        store.condemn(&HashSet::new()).unwrap();
        assert!(!store.layer_path(&digest).exists());
        assert!(store.open_blob(&digest).is_ok());
        store.sweep().unwrap();
        assert!(store.layer_path(&digest).exists());
    }

    #[test]
    fn a_lease_keeps_a_layer_until_it_ends() {
        let (_root, store, digest) = store_with_an_image();
        let stored_bytes = store.open_blob(&digest).unwrap().stored_bytes();
        store.lease(7, &digest).unwrap();
        store.save_profile(&digest, &[0]).unwrap();
        store.remove("default", "a").unwrap();
        assert_eq!(store.collect_garbage().unwrap(), Collected::default());
        assert_eq!(store.profile(&digest), Some(vec![0]));

        store.end_lease(7, &digest).unwrap();
        assert_eq!(store.collect_garbage().unwrap(), Collected { layers: 1, stored_bytes });
        assert_eq!(store.profile(&digest), None);
    }

    #[test]
    fn a_reader_takes_its_layer_from_a_sweep_that_missed_its_lease() {
        let (root, store, digest) = store_with_an_image();
        store.condemn(&HashSet::new()).unwrap();
        store.lease(7, &digest).unwrap();
        store.open_leased(&digest).unwrap();
        assert!(list(&root.path().join(CONDEMNED)).unwrap().is_empty());
        assert!(store.layer_path(&digest).exists());
    }
}
