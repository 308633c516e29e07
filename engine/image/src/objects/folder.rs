//! Objects as files, on a local disk or on a file system that nodes share. A key is a path under the root.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use rustix::io::Errno;

use super::temp::{self, Temp};
use super::{Claim, Condemned, IMAGES, LAYERS, Object, ObjectStore, REMOVALS, digest_in, layer_key, nonce};
use crate::error::IoResultExt;
use crate::{Digest, Error};

const FUSE_MAGIC: rustix::fs::FsWord = 0x6573_5546;

const CONDEMNED: &str = "condemned";
/// Staged files, and claims: empty ones whose label is a digest.
const TMP: &str = "tmp";
/// Any other folder is made when it is first written to.
const FIXED_FOLDERS: [&str; 4] = [IMAGES, LAYERS, CONDEMNED, TMP];

#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
    is_fuse: OnceLock<bool>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), is_fuse: OnceLock::new() }
    }

    /// The path of `key`, which now leads where the file server says. `None` if that has said that nothing is there.
    ///
    /// 3FS lets the kernel keep a name for 30 s and a missing one for 5 s, and its deleted files still open and read.
    /// But the kernel looks up anew a name that is about to be created, and a link to a folder never is.
    fn find(&self, key: &str) -> Result<Option<PathBuf>, Error> {
        let path = self.locate(key);
        if !self.is_fuse() {
            return Ok(Some(path));
        }
        let look_up = || rustix::fs::link(self.root.join("."), &path);
        let mut answer = look_up();
        if let (Err(Errno::NOENT), Some((folder, _))) = (answer, key.rsplit_once('/'))
            && self.find(folder)?.is_some()
        {
            answer = look_up();
        }
        match answer {
            Err(Errno::NOENT | Errno::PERM) => Ok(None),
            // The last two say nothing of the name. Such a user cannot change the store either.
            Ok(()) | Err(Errno::EXIST | Errno::ACCESS | Errno::ROFS) => Ok(Some(path)),
            Err(error) => Err(error).during("look up", &path),
        }
    }

    fn is_fuse(&self) -> bool {
        // Of a folder inside, since the root may be a mount point with nothing on it yet.
        let ask = || rustix::fs::statfs(self.root.join(LAYERS)).map(|about| about.f_type == FUSE_MAGIC);
        self.is_fuse.get().copied().unwrap_or_else(|| ask().is_ok_and(|is| *self.is_fuse.get_or_init(|| is)))
    }

    /// Does `work` on the path of `key`, unless nothing is there.
    fn with_path<T>(
        &self,
        action: &'static str,
        key: &str,
        work: impl FnOnce(&Path) -> std::io::Result<T>,
    ) -> Result<Option<T>, Error> {
        self.find(key)?.map_or(Ok(None), |path| work(&path).if_found().during(action, &path))
    }

    fn open(&self, key: &str) -> Result<Option<Object>, Error> {
        self.with_path("open", key, |path| File::open(path).map(Object::File))
    }

    fn digests_in(&self, folder: &str) -> Result<Vec<Digest>, Error> {
        Ok(self.list(folder)?.iter().filter_map(|name| digest_in(name)).collect())
    }

    /// The path of `key`, in a folder that will survive a power cut.
    fn destination(&self, key: &str) -> Result<PathBuf, Error> {
        if let Some((folder, _)) = key.rsplit_once('/').filter(|(folder, _)| !FIXED_FOLDERS.contains(folder))
        {
            let folder = self.create_folder(folder)?;
            temp::sync_parent(&folder)?;
        }
        Ok(self.locate(key))
    }

    /// Never creates the root, which is missing only if its file system is.
    fn create_folder(&self, folder: &str) -> Result<PathBuf, Error> {
        let mut path = self.root.clone();
        for name in folder.split('/') {
            path.push(name);
            match fs::create_dir(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => outcome.during("create", &path)?,
            }
        }
        Ok(path)
    }
}

impl ObjectStore for Folder {
    fn initialize(&self) -> Result<(), Error> {
        // The last is needed when there is no room left for a folder.
        let mut folders = FIXED_FOLDERS.iter().chain([&REMOVALS]).map(|name| self.root.join(name));
        folders.try_for_each(|folder| fs::create_dir_all(&folder).during("create", &folder))
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn locate(&self, key: &str) -> PathBuf {
        if key.is_empty() { self.root.clone() } else { self.root.join(key) }
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        // Most records fit, and so take one read.
        let mut bytes = Vec::with_capacity(8 << 10);
        self.with_path("read", key, |path| {
            File::open(path)?.take(max_bytes).read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    fn exists(&self, key: &str) -> Result<bool, Error> {
        Ok(self.with_path("inspect", key, |path| path.metadata())?.is_some())
    }

    fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.find(folder)?.map_or(Ok(Vec::new()), |path| temp::list(&path))
    }

    fn list_with_times(&self, folder: &str) -> Result<Vec<(String, SystemTime)>, Error> {
        let with_time = |name: String| {
            // Opening it makes NFS ask the server for the time.
            let written = |path: &Path| File::open(path)?.metadata()?.modified();
            Ok(self.with_path("inspect", &format!("{folder}/{name}"), written)?.map(|time| (name, time)))
        };
        self.list(folder)?.into_iter().map(with_time).filter_map(Result::transpose).collect()
    }

    fn stage(&self, label: &str) -> Result<Temp, Error> {
        Temp::create(&self.root.join(TMP), label)
    }

    fn put(&self, key: &str, content: Temp) -> Result<(), Error> {
        content.publish(&self.destination(key)?)
    }

    fn put_new(&self, key: &str, content: Temp) -> Result<(), Error> {
        content.publish_new(&self.destination(key)?).map(drop)
    }

    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error> {
        // Or the write could go to a file that a sweep has deleted.
        let path = self.find(key).map(|_| self.locate(key))?;
        if fs::write(&path, content).if_found().during("write", &path)?.is_none() {
            fs::write(self.destination(key)?, content).during("write", &path)?;
        }
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        self.with_path("delete", key, |path| fs::remove_file(path)).map(drop)
    }

    fn delete_durably(&self, key: &str) -> Result<bool, Error> {
        if self.with_path("delete", key, |path| fs::remove_file(path))?.is_none() {
            return Ok(false);
        }
        temp::sync_parent(&self.locate(key)).map(|()| true)
    }

    fn claim(&self, layer: &Digest) -> Result<Claim, Error> {
        Ok(Box::new(self.stage(&layer.to_string())?))
    }

    fn claimed(&self) -> Result<Vec<Digest>, Error> {
        self.digests_in(TMP)
    }

    fn remove_abandoned(&self) -> Result<bool, Error> {
        temp::remove_abandoned(&self.root.join(TMP))
    }

    fn layers(&self) -> Result<Vec<Digest>, Error> {
        self.digests_in(LAYERS)
    }

    fn has_layer(&self, layer: &Digest) -> Result<bool, Error> {
        self.exists(&layer_key(layer))
    }

    fn open_layer(&self, layer: &Digest) -> Result<Option<Object>, Error> {
        self.open(&layer_key(layer))
    }

    fn add_layer(&self, layer: &Digest, blob: Temp) -> Result<Option<Temp>, Error> {
        blob.publish_new(&self.locate(&layer_key(layer)))
    }

    fn replace_layer(&self, layer: &Digest, blob: Temp) -> Result<(), Error> {
        self.put(&layer_key(layer), blob)
    }

    fn condemn(&self, layer: &Digest) -> Result<(), Error> {
        let to =
            self.locate(&condemned_key(&Condemned { layer: *layer, id: format!("{}.{layer}", nonce()) }));
        self.with_path("set aside", &layer_key(layer), |from| fs::rename(from, to)).map(drop)
    }

    fn condemned(&self, layer: Option<&Digest>) -> Result<Vec<Condemned>, Error> {
        let all =
            self.list(CONDEMNED)?.into_iter().filter_map(|id| Some(Condemned { layer: digest_in(&id)?, id }));
        Ok(all.filter(|blob| layer.is_none_or(|layer| blob.layer == *layer)).collect())
    }

    fn open_condemned(&self, blob: &Condemned) -> Result<Option<Object>, Error> {
        self.open(&condemned_key(blob))
    }

    fn restore(&self, blob: &Condemned) -> Result<(), Error> {
        let to = self.locate(&layer_key(&blob.layer));
        self.with_path("restore", &condemned_key(blob), |from| fs::rename(from, &to))?;
        temp::sync_parent(&to)
    }

    fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error> {
        self.with_path("delete", &condemned_key(blob), |path| {
            let size_bytes = path.metadata()?.len();
            fs::remove_file(path).map(|()| size_bytes)
        })
    }
}

fn condemned_key(blob: &Condemned) -> String {
    format!("{CONDEMNED}/{}", blob.id)
}
