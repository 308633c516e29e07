//! Notes of which layer some work has made, so that it is done once. A note keeps no layer from being freed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};

use super::draft::{Draft, is_intact};
use crate::oci::Reuse;
use crate::store::Store;
use crate::{Error, Layer};

pub(super) const CONVERTED: &str = "converted";
/// Among the projects' folders of notes, none of which can have this name.
pub(super) const MERGED: &str = "converted/.merged";

impl Draft<'_> {
    /// Whatever is wrong with the note or its layer, doing the work again mends it or says what it is.
    pub fn noted(&self, note: &str, reuse: Reuse) -> Option<Layer> {
        let layer: Layer = self.store.read_record(note).ok()??;
        let blob = self.claim_and_open(&layer.digest).ok()?;
        (reuse == Reuse::IfPresent || is_intact(&blob))
            .then(|| Layer { stored_bytes: blob.stored_bytes(), ..layer })
    }
}

impl Store {
    pub(super) fn forget_conversions(&self) -> Result<(), Error> {
        self.forget_stale(self.keys_by_project(CONVERTED)?)
    }

    pub(super) fn forget_merges(&self) -> Result<(), Error> {
        self.forget_stale(self.keys(MERGED)?)
    }

    fn forget_stale(&self, notes: Vec<String>) -> Result<(), Error> {
        let forget = |note: String| match self.read_record::<Layer>(&note)? {
            Some(layer) if !self.objects.has_layer(&layer.digest)? => self.objects.delete(&note),
            _ => Ok(()),
        };
        self.for_each(notes, forget).map(drop)
    }
}

/// The right to do the work of one note. Two images that need it and arrive together take turns.
pub(super) struct NoteLock(PathBuf);

static TAKEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static RELEASED: Condvar = Condvar::new();

impl NoteLock {
    pub fn wait_for(note: PathBuf) -> Self {
        let taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        drop(RELEASED.wait_while(taken, |taken| !taken.insert(note.clone())));
        Self(note)
    }
}

impl Drop for NoteLock {
    fn drop(&mut self) {
        TAKEN.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
        RELEASED.notify_all();
    }
}
