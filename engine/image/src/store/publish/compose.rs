//! Several images, one over the other. What that takes is worked out once, and recorded.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::draft::Draft;
use crate::limits::check_layers;
use crate::objects::IMAGES;
use crate::store::Store;
use crate::{Digest, Error, Image, Layer, stack};

/// Beside the projects, none of which can have this name. So a sweep keeps a fix-up like any image's layer.
const COMPOSED: &str = ".composed";

#[derive(Serialize, Deserialize)]
struct Composition {
    /// Its only layer, if it has one, is the fix-up.
    #[serde(flatten)]
    image: Image,
    inputs: Vec<Digest>,
}

impl Store {
    /// The layers that show `parts` unpacked in order, if they are known. This reads at most one small object.
    pub fn composed(&self, parts: &[Image]) -> Result<Option<Vec<Layer>>, Error> {
        if let Some(disk) = parts.iter().find(|part| part.disk_bytes().is_some()) {
            return Err(Error::IsDisk(disk.name.clone()));
        }
        let layers = layers_of(parts);
        if parts.iter().filter(|part| !part.layers.is_empty()).count() < 2 {
            return Ok(Some(layers));
        }
        let known: Option<Image> = self.read_record(&record_key(&Self::composition_key(parts)))?;
        known.map(|fixup| with_fixup(layers, fixup.layers)).transpose()
    }

    /// Like [`Self::composed`], but works them out if need be, which reads layers' metadata and may add one.
    pub fn compose(&self, parts: &[Image]) -> Result<Vec<Layer>, Error> {
        if let Some(layers) = self.composed(parts)? {
            return Ok(layers);
        }
        let (layers, draft) = (layers_of(parts), Draft::new(self));
        check_layers(stack::distinct(&layers).len())?;
        let fixup = Vec::from_iter(draft.fixup(&layers, parts[0].layers.len())?);

        let name = Self::composition_key(parts);
        let key = record_key(&name);
        let image = Image { name, layers: fixup.clone(), ..Image::default() };
        let inputs = layers.iter().map(|layer| layer.digest).collect();
        draft.write_record(&key, &Composition { image, inputs })?;
        with_fixup(layers, fixup)
    }

    /// Equal for all parts that have the same layers in the same order.
    pub fn composition_key(parts: &[Image]) -> String {
        let mut key = blake3::Hasher::new();
        for layer in parts.iter().flat_map(|part| &part.layers) {
            key.update(layer.digest.0.as_bytes());
        }
        key.finalize().to_string()
    }

    /// Says whether any had a fix-up.
    pub(super) fn forget_compositions(&self) -> Result<bool, Error> {
        let (keys, present) = (self.keys(&format!("{IMAGES}/{COMPOSED}"))?, self.objects.layers()?);
        let present = HashSet::<Digest>::from_iter(present);
        let forget = |key: String| {
            let Some(Composition { image, inputs }) = self.read_record(&key)? else { return Ok(false) };
            for layer in inputs.iter().chain(image.layers.iter().map(|layer| &layer.digest)) {
                if !present.contains(layer) && !self.objects.has_layer(layer)? {
                    return self.objects.delete(&key).map(|()| !image.layers.is_empty());
                }
            }
            Ok(false)
        };
        Ok(self.for_each(keys, forget)?.contains(&true))
    }
}

fn record_key(composition_key: &str) -> String {
    format!("{IMAGES}/{COMPOSED}/{composition_key}.json")
}

fn layers_of(parts: &[Image]) -> Vec<Layer> {
    parts.iter().flat_map(|part| &part.layers).cloned().collect()
}

fn with_fixup(layers: Vec<Layer>, fixup: Vec<Layer>) -> Result<Vec<Layer>, Error> {
    let layers = stack::distinct(&[layers, fixup].concat());
    check_layers(layers.len()).map(|()| layers)
}
