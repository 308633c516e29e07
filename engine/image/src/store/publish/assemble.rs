//! The layers of an OCI image. Each is converted once, whichever images have it.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};

use super::draft::{Draft, is_intact};
use crate::notation::Notation;
use crate::oci::{Hashing, Reuse, Sha256};
use crate::store::Store;
use crate::{Error, Layer, archive, convert, parallel};

/// Says which layer an OCI tar became. By project, as knowing a digest must not be enough to get a layer.
pub(super) const CONVERTED: &str = "converted";

const LAYERS_AT_ONCE: usize = 3;

/// The folders in which one caller looks for notes. It writes in the first.
pub(super) struct Notes(Vec<String>);

impl Notes {
    /// The notes of a private image are apart, since others in its project may know its digests.
    pub fn new(project: &str, audience: Option<&str>) -> Result<Self, Error> {
        let common = format!("{CONVERTED}/{}", crate::name::project_folder(project)?);
        Ok(Self(
            audience.map(|audience| format!("{common}@{audience}")).into_iter().chain([common]).collect(),
        ))
    }
}

impl Draft<'_> {
    /// `open` gives the tar of the layer at an index of `diff_ids`.
    pub fn assemble<R: Read>(
        &self,
        notes: &Notes,
        diff_ids: &[Sha256],
        reuse: Reuse,
        open: impl Fn(usize) -> Result<R, Error> + Sync,
    ) -> Result<Vec<Layer>, Error> {
        let layers = parallel::try_map(LAYERS_AT_ONCE, 0..diff_ids.len(), |index| {
            let keys = Vec::from_iter(
                notes.0.iter().map(|folder| format!("{folder}/{}.json", diff_ids[index].hex())),
            );
            let _lock = ConversionLock::wait_for(self.store.objects.locate(&keys[0]));
            if let Some(layer) = keys.iter().find_map(|note| self.converted_before(note, reuse)) {
                return Ok(layer);
            }
            let layer = self.convert(open(index)?, diff_ids[index])?;
            self.store.write_record(&keys[0], &layer).map(|()| layer)
        })?;
        self.stack(&layers, 0)
    }

    /// Whatever is wrong with the note or its layer, converting again mends it or says what it is.
    fn converted_before(&self, note: &str, reuse: Reuse) -> Option<Layer> {
        let layer: Layer = self.store.read_record(note).ok()??;
        let blob = self.claim_and_open(&layer.digest).ok()?;
        (reuse == Reuse::IfPresent || is_intact(&blob))
            .then(|| Layer { stored_bytes: blob.stored_bytes(), ..layer })
    }

    fn convert(&self, tar: impl Read, diff_id: Sha256) -> Result<Layer, Error> {
        let mut plain = Hashing::new(archive::decompress(tar)?);
        let (file, layer, _) = self.write(|out| convert::copy_files(&mut plain, Notation::Oci, out))?;
        diff_id.verify(plain.finish())?;
        self.add(file, layer)
    }
}

impl Store {
    pub(super) fn forget_conversions(&self) -> Result<(), Error> {
        let forget = |note: String| match self.read_record::<Layer>(&note)? {
            Some(layer) if !self.objects.has_layer(&layer.digest)? => self.objects.delete(&note),
            _ => Ok(()),
        };
        self.for_each(self.keys_by_project(CONVERTED)?, forget).map(drop)
    }
}

/// The right to convert one layer. Two images that share it and arrive together take turns.
struct ConversionLock(PathBuf);

static TAKEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static RELEASED: Condvar = Condvar::new();

impl ConversionLock {
    fn wait_for(note: PathBuf) -> Self {
        let taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        drop(RELEASED.wait_while(taken, |taken| !taken.insert(note.clone())));
        Self(note)
    }
}

impl Drop for ConversionLock {
    fn drop(&mut self) {
        TAKEN.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
        RELEASED.notify_all();
    }
}
