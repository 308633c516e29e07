//! The layers of an OCI image. Each is converted once, whichever images have it.

use std::io::Read;

use super::draft::Draft;
use super::notes::{CONVERTED, NoteLock};
use crate::notation::Notation;
use crate::oci::{Hashing, Reuse, Sha256};
use crate::{Error, Layer, archive, convert, parallel};

const LAYERS_AT_ONCE: usize = 3;

/// The folders in which one caller looks for notes of OCI tars. It writes in the first. They are by project, as knowing
/// a digest must not be enough to get a layer.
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
            let _lock = NoteLock::wait_for(self.store.objects.locate(&keys[0]));
            if let Some(layer) = keys.iter().find_map(|note| self.noted(note, reuse)) {
                return Ok(layer);
            }
            let layer = self.convert(open(index)?, diff_ids[index])?;
            self.store.write_record(&keys[0], &layer).map(|()| layer)
        })?;
        self.stack(&layers, 0)
    }

    fn convert(&self, tar: impl Read, diff_id: Sha256) -> Result<Layer, Error> {
        let mut plain = Hashing::new(archive::decompress(tar)?);
        let (file, layer, _) = self.write(|out| convert::copy_files(&mut plain, Notation::Oci, out))?;
        diff_id.verify(plain.finish())?;
        self.add(file, layer)
    }
}
