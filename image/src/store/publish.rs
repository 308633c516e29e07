//! Adding layers and names to the store.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::temp::{self, Temp};
use super::{Store, TMP};
use crate::blob::{Blob, BlobWriter};
use crate::convert::{self, Notation};
use crate::error::IoResultExt;
use crate::limits::MAX_LAYERS;
use crate::name::{ImageName, SCRATCH};
use crate::{Config, Error, Image, Layer, record};

impl Store {
    /// Like [`Self::image`], and knows `scratch`, the image with no layers.
    pub fn find(&self, project: &str, name: &str) -> Result<Image, Error> {
        if ImageName::parse(name)?.as_str() != SCRATCH {
            return self.image(project, name);
        }
        Ok(Image { name: SCRATCH.into(), layers: Vec::new(), config: Config::default(), created_unix_s: 0 })
    }

    /// Makes an image from a root tar (plain, gzip or zstd), in place of any image of that name.
    ///
    /// Nothing is published unless `tar` reaches a clean end of input.
    pub fn import(&self, project: &str, name: &str, tar: impl Read, config: Config) -> Result<Image, Error> {
        self.publish(project, name, config, |claims| Ok(vec![self.convert(tar, Notation::Root, claims)?]))
    }

    /// Makes an image of `below` and one more layer.
    ///
    /// `tar` is trusted: it is in overlayfs's own notation, with whiteouts as character devices 0:0 and the
    /// xattrs `trusted.overlay.opaque` and `.redirect`.
    pub fn add_layer(
        &self,
        project: &str,
        name: &str,
        below: &[Layer],
        tar: impl Read,
        config: Config,
    ) -> Result<Image, Error> {
        self.publish(project, name, config, |claims| {
            self.keep(below, claims)?;
            let top = self.convert(tar, Notation::Overlay, claims)?;
            let others = below.iter().filter(|layer| layer.digest != top.digest);
            Ok(others.chain([&top]).cloned().collect())
        })
    }

    /// Gives the layers of `source` another name. Without `config`, it keeps that of `source`.
    pub fn tag(
        &self,
        project: &str,
        source: &str,
        name: &str,
        config: Option<Config>,
    ) -> Result<Image, Error> {
        let Image { layers, config: inherited, .. } = self.find(project, source)?;
        self.publish(project, name, config.unwrap_or(inherited), |claims| {
            self.keep(&layers, claims).map(|()| layers)
        })
    }

    fn publish(
        &self,
        project: &str,
        name: &str,
        config: Config,
        layers: impl FnOnce(&mut Vec<Temp>) -> Result<Vec<Layer>, Error>,
    ) -> Result<Image, Error> {
        let name = ImageName::parse(name)?;
        if name.as_str() == SCRATCH {
            let rule = "it stands for the image with no layers";
            return Err(Error::InvalidName { what: "image", name: SCRATCH.into(), rule });
        }
        let path = self.record_path(project, name)?;
        if temp::remove_abandoned(&self.root.join(TMP))? {
            self.sweep_or_warn();
        }
        let (mut claims, replaces) = (Vec::new(), path.exists());
        let published = layers(&mut claims).and_then(|layers| {
            if layers.len() > MAX_LAYERS {
                return Err(Error::TooManyLayers(layers.len()));
            }
            let created_unix_s = UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
            let image = Image { name: name.as_str().to_owned(), layers, config, created_unix_s };
            self.publish_record(&image, &path).map(|()| image)
        });
        // A sweep reads every record, so it runs only when a layer may have lost its last name.
        let orphans = if published.is_ok() { replaces } else { !claims.is_empty() };
        drop(claims);
        if orphans {
            self.sweep_or_warn();
        }
        published
    }

    fn keep(&self, layers: &[Layer], claims: &mut Vec<Temp>) -> Result<(), Error> {
        layers.iter().try_for_each(|layer| {
            claims.push(self.claim(&layer.digest)?);
            self.open_blob(&layer.digest).map(drop)
        })
    }

    fn convert(&self, tar: impl Read, notation: Notation, claims: &mut Vec<Temp>) -> Result<Layer, Error> {
        let blob = Temp::create(&self.root.join(TMP), "blob")?;
        let layer = convert::tar_to_layer(tar, notation, BlobWriter::new(blob.file(), blob.path())?)?;
        claims.push(self.claim(&layer.digest)?);
        self.publish_layer(blob, layer)
    }

    /// Keeps an intact blob that is already there: a shared file system would fail its readers otherwise.
    fn publish_layer(&self, blob: Temp, layer: Layer) -> Result<Layer, Error> {
        let path = self.layer_path(&layer.digest);
        let Some(spare) = blob.publish_new(&path)? else { return Ok(layer) };
        match Blob::open(path.clone(), &layer.digest) {
            Ok(Some(old)) if old.read(0..old.size_bytes(), |_, _| Ok(())).is_ok() => {
                Ok(Layer { stored_bytes: old.stored_bytes(), ..layer })
            }
            Err(newer @ Error::UnknownVersion { .. }) => Err(newer),
            _ => spare.publish(&path).map(|()| layer),
        }
    }

    fn publish_record(&self, image: &Image, path: &Path) -> Result<(), Error> {
        let project = temp::parent(path);
        fs::create_dir_all(project).during("create", project)?;
        temp::sync_parent(project)?;
        Temp::with_content(&self.root.join(TMP), &record::encode(image))?.publish(path)
    }
}
