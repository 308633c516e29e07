//! The layers of an OCI image. Each is converted once, whichever images have it.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use super::draft::{Draft, is_intact};
use crate::error::IoResultExt;
use crate::notation::Notation;
use crate::oci::{Hashing, Reuse, Sha256};
use crate::store::{Store, list, read_record};
use crate::{Error, Layer, archive, convert};

/// Says which layer an OCI tar became. By project, as knowing a digest must not be enough to get a layer.
const CONVERTED: &str = "converted";

const LAYERS_AT_ONCE: usize = 3;
/// Before each further attempt at a download that broke off.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(2)];

impl Draft<'_> {
    /// `open` gives the tar of the layer at an index of `diff_ids`.
    pub fn assemble<R: Read>(
        &self,
        project: &str,
        diff_ids: &[Sha256],
        reuse: Reuse,
        open: impl Fn(usize) -> Result<R, Error> + Sync,
    ) -> Result<Vec<Layer>, Error> {
        let directory = self.store.root.join(CONVERTED).join(crate::name::project_folder(project)?);
        let layers = in_parallel(diff_ids.len(), &directory, |index| {
            let note = directory.join(format!("{}.json", diff_ids[index].hex()));
            let _turn = Turn::wait_for(note.clone());
            if let Some(layer) = self.converted_before(&note, reuse) {
                return Ok(layer);
            }
            let mut pauses = PAUSES.into_iter();
            let layer = loop {
                match (open(index).and_then(|tar| self.convert(tar, diff_ids[index])), pauses.next()) {
                    (Err(Error::Registry { .. }), Some(pause)) => thread::sleep(pause),
                    (outcome, _) => break outcome?,
                }
            };
            self.store.publish_record(&layer, &note).map(|()| layer)
        })?;
        self.stack(&layers, 0)
    }

    /// Whatever is wrong with the note or its layer, converting again mends it or says what it is.
    fn converted_before(&self, note: &Path, reuse: Reuse) -> Option<Layer> {
        let layer: Layer = read_record(note).ok()??;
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
        for project in list(&self.root.join(CONVERTED))? {
            let directory = self.root.join(CONVERTED).join(project);
            for note in list(&directory)?.into_iter().map(|name| directory.join(name)) {
                if read_record::<Layer>(&note)?.is_some_and(|layer| !self.layer_path(&layer.digest).exists())
                {
                    fs::remove_file(&note).if_found().during("delete", &note)?;
                }
            }
        }
        Ok(())
    }
}

/// Starts no more work after the first failure.
fn in_parallel(
    count: usize,
    place: &Path,
    work: impl Fn(usize) -> Result<Layer, Error> + Sync,
) -> Result<Vec<Layer>, Error> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let layers = vec![OnceLock::new(); count];
    let worker = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < count
            && failure.get().is_none()
        {
            match work(index) {
                Ok(layer) => drop(layers[index].set(layer)),
                Err(error) => drop(failure.set(error)),
            }
        }
    };
    thread::scope(|scope| {
        (0..LAYERS_AT_ONCE.min(count))
            .try_for_each(|_| thread::Builder::new().spawn_scoped(scope, worker).map(drop))
    })
    .during("start a thread to fill", place)?;
    failure
        .into_inner()
        .map_or_else(|| Ok(layers.into_iter().filter_map(OnceLock::into_inner).collect()), Err)
}

/// The right to convert one layer. Two images that share it and arrive together take turns.
struct Turn(PathBuf);

static TAKEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static RETURNED: Condvar = Condvar::new();

impl Turn {
    fn wait_for(note: PathBuf) -> Self {
        let taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        drop(RETURNED.wait_while(taken, |taken| !taken.insert(note.clone())));
        Self(note)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        TAKEN.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
        RETURNED.notify_all();
    }
}
