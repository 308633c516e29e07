//! The store: immutable layers, and records that give them names.

mod expiry;
mod lease;
mod profile;
mod publish;
mod removal;
mod schedule;
mod sweep;
mod uses;

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::IoResultExt;
use crate::name::{ImageName, SCRATCH, SHARED, project_folder};
use crate::objects::{Folder, IMAGES, ObjectStore, Temp, temp};
use crate::record::{self, StoreMarker};
use crate::{Digest, Error, Image, parallel};

pub use self::expiry::{Expired, Filter};
pub use self::lease::{LEASE_RENEWAL, LEASE_TERM};
pub use self::profile::MAX_PROFILE_CHUNKS;
pub use self::publish::{Checkpoint, CheckpointDraft, CheckpointPart, Copied};
pub use self::sweep::Collected;
pub use self::uses::{Listed, REPORT_PERIOD, Usage, Use, from_unix_ms, to_unix_ms};

const MARKER: &str = "store.json";
/// Far above what the limits on an image's layers and configuration allow. A longer record reads as corrupt.
const MAX_RECORD_BYTES: u64 = 16 << 20;
/// For one call that needs many requests of a remote store.
const REQUESTS_AT_ONCE: usize = 32;

/// A handle on a store. Any number of threads, processes and nodes may use one store at once.
#[derive(Clone, Debug)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// Of the leases that this handle and its clones have taken, by node and layer.
    lease_keys: Arc<Mutex<HashMap<(u32, Digest), String>>>,
    /// Of the images that this handle publishes.
    ttl: Option<Duration>,
}

impl Store {
    /// Opens the store in the folder `dir`, creating it if need be.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        Self::on(Arc::new(Folder::new(dir)))
    }

    /// Opens the store that `objects` holds, creating it if need be.
    pub fn on(objects: Arc<dyn ObjectStore>) -> Result<Self, Error> {
        objects.check()?;
        let store = Self::opened_before(objects);
        if store.read_record::<StoreMarker>(MARKER)?.is_none() {
            store.objects.initialize()?;
            store.objects.put_new(MARKER, store.stage_record(&StoreMarker {})?)?;
        }
        Ok(store)
    }

    /// Opens a store only to read it. It must be there.
    pub fn existing(objects: Arc<dyn ObjectStore>) -> Result<Self, Error> {
        let store = Self::opened_before(objects);
        store.check_marker().map(|()| store)
    }

    /// Another handle on a store that has been opened. This works even while the store does not answer.
    pub fn opened_before(objects: Arc<dyn ObjectStore>) -> Self {
        Self { objects, lease_keys: Arc::default(), ttl: None }
    }

    /// A handle whose images lose their names once they have been unused for `ttl`.
    #[must_use]
    pub fn with_ttl(&self, ttl: Option<Duration>) -> Self {
        Self { ttl, ..self.clone() }
    }

    /// Whether even a lookup takes many milliseconds.
    pub fn is_remote(&self) -> bool {
        self.objects.is_remote()
    }

    /// Looks an image up, at the cost of reading one small object.
    pub fn image(&self, project: &str, name: &str) -> Result<Image, Error> {
        self.record_of(project, name)?.ok_or_else(|| self.why_missing(project, name))
    }

    /// Like [`Self::image`], and knows the shared images and `scratch`, which has no layers.
    pub fn find(&self, project: &str, name: &str) -> Result<Image, Error> {
        if ImageName::parse(name)?.as_str() != SCRATCH {
            let image = match self.record_of(project, name)? {
                None if project != SHARED => self.record_of(SHARED, name)?.filter(|image| !image.is_packed),
                own => own,
            };
            return image.ok_or_else(|| self.why_missing(project, name));
        }
        Ok(Image { name: SCRATCH.into(), ..Image::default() })
    }

    /// The images of a project and the shared ones, sorted by name.
    pub fn images(&self, project: &str) -> Result<Vec<Image>, Error> {
        Ok(self.own_and_shared(project)?.into_iter().map(|(image, _)| image).collect())
    }

    /// Each with whether it is another project's.
    fn own_and_shared(&self, project: &str) -> Result<Vec<(Image, bool)>, Error> {
        let own = self.records(&format!("{IMAGES}/{}", project_folder(project)?))?;
        let mut images = Vec::from_iter(own.into_iter().map(|image| (image, false)));
        if project != SHARED {
            let shared = self.records(&format!("{IMAGES}/{SHARED}"))?.into_iter();
            images.extend(shared.filter(|image| !image.is_packed).map(|image| (image, true)));
        }
        images.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
        images.dedup_by(|(shared, _), (own, _)| shared.name == own.name);
        Ok(images)
    }

    /// Removes a name, then frees the layers that no image names and no node has a lease on.
    ///
    /// If the layers cannot be freed now, that is logged, and a later removal frees them.
    pub fn remove(&self, project: &str, name: &str) -> Result<(), Error> {
        // After a power cut, the name must not come back without its layers.
        if !self.objects.delete_durably(&record_key(project, ImageName::parse(name)?)?)? {
            return Err(missing(project, name));
        }
        self.objects.remove_abandoned()?;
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

    fn record_of(&self, project: &str, name: &str) -> Result<Option<Image>, Error> {
        self.read_record(&record_key(project, ImageName::parse(name)?)?)
    }

    /// A store that has been unmounted lacks every image, and that is no fault of the name.
    fn why_missing(&self, project: &str, name: &str) -> Error {
        self.check_marker().err().unwrap_or_else(|| missing(project, name))
    }

    fn check_marker(&self) -> Result<(), Error> {
        let marker = self.read_record::<StoreMarker>(MARKER)?;
        marker.map(drop).ok_or(Errno::NOENT).during("find the store at", &self.objects.locate(""))
    }

    /// The images in one project's folder.
    fn records(&self, folder: &str) -> Result<Vec<Image>, Error> {
        let keys = self.keys(folder)?.into_iter().filter(|key| key.ends_with(".json"));
        Ok(self.for_each(keys, |key| self.read_record(&key))?.into_iter().flatten().collect())
    }

    fn read_record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let json = self.objects.get(key, MAX_RECORD_BYTES)?;
        json.map(|json| record::decode(&json, &self.objects.locate(key))).transpose()
    }

    /// For a reader that can do without a record that is damaged.
    fn read_hint<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        match self.read_record(key) {
            Err(Error::Corrupt { .. }) => Ok(None),
            read => read,
        }
    }

    fn write_record(&self, key: &str, content: &impl Serialize) -> Result<(), Error> {
        self.objects.put(key, self.stage_record(content)?)
    }

    fn stage_record(&self, content: &impl Serialize) -> Result<Temp, Error> {
        self.stage_json(&record::encode(content))
    }

    fn stage_json(&self, json: &[u8]) -> Result<Temp, Error> {
        let staged = self.objects.stage("json")?;
        staged.file().write_all(json).during("write", staged.path())?;
        Ok(staged)
    }

    /// The keys of all that is directly in `folder`.
    fn keys(&self, folder: &str) -> Result<Vec<String>, Error> {
        Ok(self.objects.list(folder)?.iter().map(|name| format!("{folder}/{name}")).collect())
    }

    /// The keys of all that is in the folders of `folder`, which has one for each project.
    fn keys_by_project(&self, folder: &str) -> Result<Vec<String>, Error> {
        Ok(self.for_each(self.keys(folder)?, |project| self.keys(&project))?.concat())
    }

    /// For work that is mostly waiting, if the store is remote.
    fn for_each<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        parallel::try_map(if self.is_remote() { REQUESTS_AT_ONCE } else { 1 }, items, work)
    }

    fn sweep_or_warn(&self) {
        if let Err(error) = self.free_unnamed(SystemTime::now()) {
            tracing::warn!(%error, "unused layers were not freed");
        }
    }
}

fn missing(project: &str, name: &str) -> Error {
    Error::ImageNotFound { project: project.to_owned(), name: name.to_owned() }
}

fn record_key(project: &str, name: ImageName) -> Result<String, Error> {
    Ok(format!("{IMAGES}/{}/{}", project_folder(project)?, name.file_name()))
}
