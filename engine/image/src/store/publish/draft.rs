//! The layers of an image that has no record yet.

use std::sync::{Mutex, PoisonError};

use crate::blob::{Blob, BlobWriter};
use crate::limits::check_layers;
use crate::objects::{Claim, Temp};
use crate::stack::Derived;
use crate::store::Store;
use crate::tree::Tree;
use crate::{Digest, Error, Layer, convert, stack};

/// Claims each layer that it is given, so that no sweep takes one meanwhile.
pub(super) struct Draft<'a> {
    pub store: &'a Store,
    claims: Mutex<Vec<Claim>>,
}

impl<'a> Draft<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, claims: Mutex::default() }
    }

    /// Drops the claims, and says whether there were any.
    pub fn release(self) -> bool {
        let claims = self.claims.into_inner().unwrap_or_else(PoisonError::into_inner);
        self.store.for_each(claims, |_claim| Ok(())).is_ok_and(|dropped| !dropped.is_empty())
    }

    /// Publishes the record that takes over from the claims.
    pub fn write_record(&self, key: &str, record: &impl serde::Serialize) -> Result<(), Error> {
        // A write that was given up may still arrive, so the claims stay until they count as abandoned.
        self.store.write_record(key, record).inspect_err(|_| {
            if self.store.is_remote() {
                self.claims
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .drain(..)
                    .for_each(std::mem::forget);
            }
        })
    }

    /// Claims layers that are in the store already.
    pub fn keep(&self, layers: &[Layer]) -> Result<(), Error> {
        self.store.for_each(layers, |layer| self.claim_and_open(&layer.digest).map(drop)).map(drop)
    }

    pub fn claim_and_open(&self, layer: &Digest) -> Result<Blob, Error> {
        self.claim(layer)?;
        self.store.open_leased(layer)
    }

    pub fn temp(&self, label: &str) -> Result<Temp, Error> {
        self.store.objects.stage(label)
    }

    /// Writes a layer to a temporary file.
    pub fn write(
        &self,
        copy_files: impl FnOnce(&mut BlobWriter) -> Result<Tree, Error>,
    ) -> Result<(Temp, Layer, Tree), Error> {
        let file = self.temp("blob")?;
        let (layer, tree) = convert::write_layer(BlobWriter::new(file.file(), file.path())?, copy_files)?;
        Ok((file, layer, tree))
    }

    /// Keeps an intact blob that is already there: a shared file system would fail its readers otherwise.
    pub fn add(&self, file: Temp, layer: Layer) -> Result<Layer, Error> {
        self.claim(&layer.digest)?;
        let Some(spare) = self.store.objects.add_layer(&layer.digest, file)? else { return Ok(layer) };
        match self.store.open_leased(&layer.digest) {
            Ok(old) if is_intact(&old) => Ok(Layer { stored_bytes: old.stored_bytes(), ..layer }),
            Err(newer @ Error::UnknownVersion { .. }) => Err(newer),
            _ => self.store.objects.replace_layer(&layer.digest, spare).map(|()| layer),
        }
    }

    /// What to mount so as to see `layers` unpacked in order. The lowest `sound` need no fix-up themselves.
    pub fn stack(&self, layers: &[Layer], sound: usize) -> Result<Vec<Layer>, Error> {
        let mut stacked = stack::distinct(layers);
        check_layers(stacked.len())?;
        stacked.extend(self.fixup(layers, sound)?);
        // Even a fix-up may be there already, and then it is needed only on top.
        Ok(stack::distinct(&stacked))
    }

    pub fn fixup(&self, layers: &[Layer], sound: usize) -> Result<Option<Layer>, Error> {
        let fixup = stack::fixup(layers, sound, |layer| self.store.open_blob(layer))?;
        fixup.map(|fixup| self.add_derived(fixup)).transpose()
    }

    pub fn add_derived(&self, derived: Derived) -> Result<Layer, Error> {
        let (file, layer, _) =
            self.write(|out| derived.copy_files(|layer| self.store.open_blob(layer), out))?;
        self.add(file, Layer { is_mergeable: true, ..layer })
    }

    fn claim(&self, layer: &Digest) -> Result<(), Error> {
        let claim = self.store.objects.claim(layer)?;
        self.claims.lock().unwrap_or_else(PoisonError::into_inner).push(claim);
        Ok(())
    }
}

pub(super) fn is_intact(blob: &Blob) -> bool {
    blob.read(0..blob.size_bytes(), |_, _| Ok(())).is_ok()
}
