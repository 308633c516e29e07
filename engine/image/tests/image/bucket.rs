//! A store on a bucket in memory. It shows that [`ObjectStore`] asks for no more than an object store has.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use dsec_image::objects::{
    Claim, Condemned, LAYERS, Object, ObjectStore, Page, RemoteObject, Temp, layer_key,
};
use dsec_image::{Digest, Error};
use serde::{Deserialize, Serialize};

/// Small, so that most lists have several pages.
const PAGE_NAMES: usize = 2;

/// S3's operations and no others: whole writes that may be conditional, reads, deletes and paged lists.
#[derive(Debug, Default)]
pub struct Bucket(Mutex<BTreeMap<String, Stored>>);

#[derive(Clone, Debug)]
struct Stored {
    bytes: Arc<[u8]>,
    etag: u64,
    written: SystemTime,
}

enum Condition {
    None,
    /// The object has this ETag, or is absent.
    Matches(Option<u64>),
}

impl Bucket {
    fn get(&self, key: &str) -> Option<Stored> {
        self.0.lock().unwrap().get(key).cloned()
    }

    fn put(&self, key: &str, bytes: &[u8], condition: Condition) -> bool {
        let mut objects = self.0.lock().unwrap();
        if matches!(condition, Condition::Matches(etag) if etag != objects.get(key).map(|old| old.etag)) {
            return false;
        }
        objects.insert(key.into(), Stored { bytes: bytes.into(), etag: nonce(), written: SystemTime::now() });
        true
    }

    fn delete(&self, key: &str) {
        self.0.lock().unwrap().remove(key);
    }

    fn list(&self, folder: &str, after: Option<&str>) -> Page {
        let objects = self.0.lock().unwrap();
        let inside = objects.keys().filter_map(|key| key.strip_prefix(folder)?.strip_prefix('/'));
        let names: BTreeSet<_> = inside.filter_map(|rest| rest.split('/').next()).collect();
        let names: Vec<_> =
            names.into_iter().filter(|name| Some(*name) > after).take(PAGE_NAMES).map(String::from).collect();
        Page { next: names.get(PAGE_NAMES - 1).cloned(), names }
    }

    fn list_all(&self, folder: &str) -> impl Iterator<Item = String> {
        let next = move |page: &Page| Some(self.list(folder, Some(page.next.as_ref()?)));
        std::iter::successors(Some(self.list(folder, None)), next).flat_map(|page| page.names)
    }

    /// Stands in for the passing of time.
    pub fn backdate(&self, key: &str, written: SystemTime) {
        self.0.lock().unwrap().get_mut(key).unwrap().written = written;
    }
}

/// What a layer's key holds. It changes only by conditional writes, and a blob's own key is used once, so a
/// sweep that wakes up late can delete nothing that is in use.
#[derive(Clone, Default, Serialize, Deserialize)]
enum Pointer {
    #[default]
    Absent,
    Live {
        blob: String,
    },
    Condemned {
        blob: String,
        id: String,
    },
}

#[derive(Debug)]
pub struct BucketStore {
    pub bucket: Arc<Bucket>,
    staging: PathBuf,
}

impl BucketStore {
    pub fn new(staging: PathBuf) -> Self {
        Self { bucket: Arc::default(), staging }
    }

    fn pointer(&self, key: &str) -> (Pointer, Option<u64>) {
        let read = |stored: Stored| (serde_json::from_slice(&stored.bytes).unwrap(), Some(stored.etag));
        self.bucket.get(key).map(read).unwrap_or_default()
    }

    /// Gives what the pointer was, unless `change` left it so.
    fn update(&self, key: &str, change: impl Fn(Pointer) -> Option<Pointer>) -> Option<Pointer> {
        loop {
            let (old, etag) = self.pointer(key);
            let new = serde_json::to_vec(&change(old.clone())?).unwrap();
            if self.bucket.put(key, &new, Condition::Matches(etag)) {
                return Some(old);
            }
        }
    }

    /// The key that has the bytes of `key`.
    fn follow(&self, key: &str) -> Option<String> {
        if !is_layer(key) {
            return Some(key.into());
        }
        if let (Pointer::Live { blob }, _) = self.pointer(key) { Some(blob) } else { None }
    }

    fn stored(&self, key: &str) -> Option<Stored> {
        self.bucket.get(&self.follow(key)?)
    }

    fn open_bytes(&self, key: String) -> Option<Object> {
        let Stored { bytes, etag, .. } = self.bucket.get(&key)?;
        Some(Object::Remote(Arc::new(Reader {
            bucket: self.bucket.clone(),
            key,
            etag,
            size_bytes: bytes.len() as u64,
        })))
    }

    fn upload_blob(&self, content: &Temp) -> String {
        let blob = format!("blobs/{}", nonce());
        self.bucket.put(&blob, &fs::read(content.path()).unwrap(), Condition::None);
        blob
    }
}

impl ObjectStore for BucketStore {
    fn initialize(&self) -> Result<(), Error> {
        fs::create_dir_all(&self.staging).unwrap();
        Ok(())
    }

    fn locate(&self, key: &str) -> PathBuf {
        format!("memory://{key}").into()
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        let max_bytes = usize::try_from(max_bytes).unwrap();
        Ok(self.stored(key).map(|stored| stored.bytes[..stored.bytes.len().min(max_bytes)].to_vec()))
    }

    fn open(&self, key: &str) -> Result<Option<Object>, Error> {
        Ok(self.follow(key).and_then(|key| self.open_bytes(key)))
    }

    fn exists(&self, key: &str) -> Result<bool, Error> {
        Ok(self.stored(key).is_some())
    }

    fn age(&self, key: &str) -> Result<Option<Duration>, Error> {
        Ok(self.stored(key).map(|stored| stored.written.elapsed().unwrap_or_default()))
    }

    fn list(&self, folder: &str, page: Option<&str>) -> Result<Page, Error> {
        let mut page = self.bucket.list(folder, page);
        page.names.retain(|name| self.follow(&format!("{folder}/{name}")).is_some());
        Ok(page)
    }

    fn stage(&self, label: &str) -> Result<Temp, Error> {
        Temp::create(&self.staging, label)
    }

    fn put(&self, key: &str, content: Temp) -> Result<(), Error> {
        if !is_layer(key) {
            self.bucket.put(key, &fs::read(content.path()).unwrap(), Condition::None);
            return Ok(());
        }
        let blob = self.upload_blob(&content);
        let old = self.update(key, |_| Some(Pointer::Live { blob: blob.clone() }));
        if let Some(Pointer::Live { blob } | Pointer::Condemned { blob, .. }) = old {
            self.bucket.delete(&blob);
        }
        Ok(())
    }

    fn put_new(&self, key: &str, content: Temp) -> Result<Option<Temp>, Error> {
        if !is_layer(key) {
            let is_new = self.bucket.put(key, &fs::read(content.path()).unwrap(), Condition::Matches(None));
            return Ok((!is_new).then_some(content));
        }
        let new = self.upload_blob(&content);
        let old = self.update(key, |old| match old {
            Pointer::Absent => Some(Pointer::Live { blob: new.clone() }),
            // It may have readers, so it is restored and not replaced.
            Pointer::Condemned { blob, .. } => Some(Pointer::Live { blob }),
            Pointer::Live { .. } => None,
        });
        if let Some(Pointer::Absent) = old {
            return Ok(None);
        }
        self.bucket.delete(&new);
        Ok(Some(content))
    }

    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error> {
        self.bucket.put(key, content, Condition::None);
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<bool, Error> {
        self.exists(key).inspect(|_| self.bucket.delete(key))
    }

    fn claim(&self, layer: &Digest) -> Result<Claim, Error> {
        let key = format!("claims/{}.{layer}", nonce());
        self.bucket.put(&key, &[], Condition::None);
        Ok(Box::new(DeleteOnDrop(self.bucket.clone(), key)))
    }

    fn claimed(&self) -> Result<Vec<Digest>, Error> {
        Ok(self.bucket.list_all("claims").filter_map(|name| name.split_once('.')?.1.parse().ok()).collect())
    }

    /// This bucket ends with the only process that uses it.
    fn remove_abandoned(&self) -> Result<bool, Error> {
        Ok(false)
    }

    fn condemn(&self, layer: &Digest) -> Result<(), Error> {
        self.update(&layer_key(layer), |old| match old {
            Pointer::Live { blob } => Some(Pointer::Condemned { blob, id: nonce().to_string() }),
            _ => None,
        });
        Ok(())
    }

    fn condemned(&self) -> Result<Vec<Condemned>, Error> {
        let layers = self.bucket.list_all(LAYERS).filter_map(|name| name.parse().ok());
        let if_condemned = |layer| match self.pointer(&layer_key(&layer)).0 {
            Pointer::Condemned { id, .. } => Some(Condemned { layer, id }),
            _ => None,
        };
        Ok(layers.filter_map(if_condemned).collect())
    }

    fn open_condemned(&self, condemned: &Condemned) -> Result<Option<Object>, Error> {
        let (pointer, _) = self.pointer(&layer_key(&condemned.layer));
        Ok(blob_of(pointer, condemned).and_then(|blob| self.open_bytes(blob)))
    }

    fn restore(&self, condemned: &Condemned) -> Result<(), Error> {
        self.update(&layer_key(&condemned.layer), |old| {
            blob_of(old, condemned).map(|blob| Pointer::Live { blob })
        });
        Ok(())
    }

    fn purge(&self, condemned: &Condemned) -> Result<Option<u64>, Error> {
        let old =
            self.update(&layer_key(&condemned.layer), |old| blob_of(old, condemned).map(|_| Pointer::Absent));
        let Some(blob) = old.and_then(|old| blob_of(old, condemned)) else { return Ok(None) };
        let size_bytes = self.bucket.get(&blob).map(|stored| stored.bytes.len() as u64);
        self.bucket.delete(&blob);
        Ok(size_bytes)
    }
}

#[derive(Debug)]
struct Reader {
    bucket: Arc<Bucket>,
    key: String,
    etag: u64,
    size_bytes: u64,
}

impl RemoteObject for Reader {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let stored = self.bucket.get(&self.key).filter(|stored| stored.etag == self.etag);
        let bytes = stored.ok_or(io::ErrorKind::NotFound)?.bytes;
        io::Read::read_exact(&mut bytes.get(usize::try_from(offset).unwrap()..).unwrap_or_default(), buffer)
    }
}

struct DeleteOnDrop(Arc<Bucket>, String);

impl Drop for DeleteOnDrop {
    fn drop(&mut self) {
        self.0.delete(&self.1);
    }
}

/// The key of the blob, if the pointer is still as `condemned` found it.
fn blob_of(pointer: Pointer, condemned: &Condemned) -> Option<String> {
    match pointer {
        Pointer::Condemned { blob, id } if id == condemned.id => Some(blob),
        _ => None,
    }
}

fn is_layer(key: &str) -> bool {
    key.split_once('/').is_some_and(|(folder, _)| folder == LAYERS)
}

fn nonce() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}
