//! The store: a directory of immutable layers, and of records that give them names.

mod lease;
mod profile;
mod publish;
mod sweep;
mod temp;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use self::temp::Temp;
use crate::error::IoResultExt;
use crate::name::{ImageName, SCRATCH, SHARED, project_folder};
use crate::record::{self, StoreMarker};
use crate::{Config, Digest, Error, Image};

pub use self::lease::LEASE_RENEWAL;
pub use self::profile::MAX_PROFILE_CHUNKS;
pub use self::sweep::Collected;

const MARKER: &str = "store.json";
const IMAGES: &str = "images";
const LAYERS: &str = "layers";
const CONDEMNED: &str = "condemned";
const TMP: &str = "tmp";

/// A handle on a store. Any number of threads, processes and nodes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens the store in `dir`, creating it if need be.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let marker = dir.join(MARKER);
        if read_record::<StoreMarker>(&marker)?.is_none() {
            for directory in [IMAGES, LAYERS, CONDEMNED, TMP].map(|name| dir.join(name)) {
                fs::create_dir_all(&directory).during("create", &directory)?;
            }
            Temp::with_content(&dir.join(TMP), &record::encode(&StoreMarker {}))?.publish_new(&marker)?;
        }
        Ok(Self { root: dir.to_owned() })
    }

    /// Looks an image up, at the cost of reading one small file.
    pub fn image(&self, project: &str, name: &str) -> Result<Image, Error> {
        if let Some(image) = read_record(&self.record_path(project, ImageName::parse(name)?)?)? {
            return Ok(image);
        }
        // A store that has been unmounted lacks every image, and that is no fault of the name.
        fs::metadata(self.root.join(MARKER)).during("find the store at", &self.root)?;
        Err(missing(project, name))
    }

    /// Like [`Self::image`], and knows the shared images and `scratch`, which has no layers.
    pub fn find(&self, project: &str, name: &str) -> Result<Image, Error> {
        if ImageName::parse(name)?.as_str() != SCRATCH {
            return match self.image(project, name) {
                Err(missing @ Error::ImageNotFound { .. }) if project != SHARED => {
                    match self.image(SHARED, name) {
                        Ok(Image { is_packed: true, .. }) | Err(Error::ImageNotFound { .. }) => Err(missing),
                        shared => shared,
                    }
                }
                own => own,
            };
        }
        Ok(Image {
            name: SCRATCH.into(),
            layers: Vec::new(),
            config: Config::default(),
            created_unix_s: 0,
            is_packed: false,
        })
    }

    /// The images of a project and the shared ones, sorted by name.
    pub fn images(&self, project: &str) -> Result<Vec<Image>, Error> {
        let mut images = self.records(&project_folder(project)?)?;
        if project != SHARED {
            images.extend(self.records(SHARED)?.into_iter().filter(|image| !image.is_packed));
        }
        images.sort_by(|a, b| a.name.cmp(&b.name));
        images.dedup_by(|shared, own| shared.name == own.name);
        Ok(images)
    }

    /// Removes a name, then frees the layers that no image names and no node has a lease on.
    ///
    /// If the layers cannot be freed now, that is logged, and a later removal frees them.
    pub fn remove(&self, project: &str, name: &str) -> Result<(), Error> {
        let path = self.record_path(project, ImageName::parse(name)?)?;
        fs::remove_file(&path).if_found().during("delete", &path)?.ok_or_else(|| missing(project, name))?;
        // After a power cut, the name must not come back without its layers.
        temp::sync_parent(&path)?;
        temp::remove_abandoned(&self.root.join(TMP))?;
        self.sweep_or_warn();
        Ok(())
    }

    /// Writes a layer's plain EROFS file to `to`, atomically and durably, verifying every chunk.
    /// The directory of `to` must exist.
    pub fn extract(&self, layer: &Digest, to: &Path) -> Result<(), Error> {
        let blob = self.open_blob(layer)?;
        let directory = temp::parent(to);
        temp::remove_abandoned(directory)?;
        let plain = Temp::create(directory, "erofs")?;
        plain.file().set_len(blob.size_bytes()).during("write", to)?;
        blob.read(0..blob.size_bytes(), |offset, chunk| {
            // What was a hole in a sparse file is one again.
            if chunk.iter().all(|&byte| byte == 0) {
                return Ok(());
            }
            plain.file().write_all_at(chunk, offset).during("write", to)
        })?;
        plain.publish(to)
    }

    fn records(&self, folder: &str) -> Result<Vec<Image>, Error> {
        let directory = self.root.join(IMAGES).join(folder);
        let names = list(&directory)?.into_iter().filter(|name| name.ends_with(".json"));
        names.filter_map(|name| read_record(&directory.join(name)).transpose()).collect()
    }

    fn sweep_or_warn(&self) {
        if let Err(error) = self.sweep() {
            tracing::warn!(%error, "unused layers were not freed");
        }
    }

    fn record_path(&self, project: &str, name: ImageName) -> Result<PathBuf, Error> {
        Ok(self.root.join(IMAGES).join(project_folder(project)?).join(name.file_name()))
    }

    fn layer_path(&self, layer: &Digest) -> PathBuf {
        self.root.join(LAYERS).join(layer.to_string())
    }
}

fn missing(project: &str, name: &str) -> Error {
    Error::ImageNotFound { project: project.to_owned(), name: name.to_owned() }
}

fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    fs::read(path).if_found().during("read", path)?.map(|json| record::decode(&json, path)).transpose()
}

/// The names in a directory, less those that are not UTF-8 and so not ours. A missing directory is empty.
fn list(directory: &Path) -> Result<Vec<String>, Error> {
    let entries = fs::read_dir(directory).if_found().during("list", directory)?.into_iter().flatten();
    let names = entries.map(|entry| entry.map(|entry| entry.file_name().into_string().ok()));
    names.filter_map(Result::transpose).collect::<Result<_, _>>().during("list", directory)
}
