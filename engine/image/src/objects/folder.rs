//! Objects as files, on a local disk or on a file system that nodes share. A key is a path under the root.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::temp::{self, Temp, list};
use super::{Claim, Condemned, IMAGES, LAYERS, Object, ObjectStore, Page, digest_in, layer_key};
use crate::error::IoResultExt;
use crate::{Digest, Error};

const CONDEMNED: &str = "condemned";
/// Staged files, and claims: empty ones whose label is a digest.
const TMP: &str = "tmp";
/// Any other folder is made when it is first written to.
const FIXED_FOLDERS: [&str; 4] = [IMAGES, LAYERS, CONDEMNED, TMP];

#[derive(Debug)]
pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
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

    fn condemned_path(&self, blob: &Condemned) -> PathBuf {
        self.root.join(CONDEMNED).join(&blob.id)
    }
}

impl ObjectStore for Folder {
    fn initialize(&self) -> Result<(), Error> {
        let mut folders = FIXED_FOLDERS.iter().map(|name| self.root.join(name));
        folders.try_for_each(|folder| fs::create_dir_all(&folder).during("create", &folder))
    }

    fn locate(&self, key: &str) -> PathBuf {
        if key.is_empty() { self.root.clone() } else { self.root.join(key) }
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        // Most records fit, and so take one read.
        let (path, mut bytes) = (self.locate(key), Vec::with_capacity(8 << 10));
        let read = File::open(&path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes));
        Ok(read.if_found().during("read", &path)?.map(|_| bytes))
    }

    fn open(&self, key: &str) -> Result<Option<Object>, Error> {
        open(&self.locate(key))
    }

    fn exists(&self, key: &str) -> Result<bool, Error> {
        let path = self.locate(key);
        path.try_exists().during("inspect", &path)
    }

    fn age(&self, key: &str) -> Result<Option<Duration>, Error> {
        let path = self.locate(key);
        // Opening it makes NFS ask the server for the time.
        let written = File::open(&path).and_then(|file| file.metadata()?.modified());
        Ok(written.if_found().during("inspect", &path)?.map(|time| time.elapsed().unwrap_or_default()))
    }

    fn list(&self, folder: &str, _: Option<&str>) -> Result<Page, Error> {
        Ok(Page { names: list(&self.locate(folder))?, next: None })
    }

    fn stage(&self, label: &str) -> Result<Temp, Error> {
        Temp::create(&self.root.join(TMP), label)
    }

    fn put(&self, key: &str, content: Temp) -> Result<(), Error> {
        content.publish(&self.destination(key)?)
    }

    fn put_new(&self, key: &str, content: Temp) -> Result<Option<Temp>, Error> {
        content.publish_new(&self.destination(key)?)
    }

    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error> {
        let path = self.locate(key);
        if fs::write(&path, content).if_found().during("write", &path)?.is_none() {
            fs::write(self.destination(key)?, content).during("write", &path)?;
        }
        Ok(())
    }

    fn delete(&self, key: &str) -> Result<bool, Error> {
        let path = self.locate(key);
        Ok(fs::remove_file(&path).if_found().during("delete", &path)?.is_some())
    }

    fn delete_durably(&self, key: &str) -> Result<bool, Error> {
        if !self.delete(key)? {
            return Ok(false);
        }
        temp::sync_parent(&self.locate(key)).map(|()| true)
    }

    fn claim(&self, layer: &Digest) -> Result<Claim, Error> {
        Ok(Box::new(self.stage(&layer.to_string())?))
    }

    fn claimed(&self) -> Result<Vec<Digest>, Error> {
        Ok(list(&self.root.join(TMP))?.iter().filter_map(|name| digest_in(name)).collect())
    }

    fn remove_abandoned(&self) -> Result<bool, Error> {
        temp::remove_abandoned(&self.root.join(TMP))
    }

    fn condemn(&self, layer: &Digest) -> Result<(), Error> {
        let nonce = RandomState::new().hash_one(layer);
        let from = self.locate(&layer_key(layer));
        let to = self.condemned_path(&Condemned { layer: *layer, id: format!("{nonce:016x}.{layer}") });
        fs::rename(&from, to).if_found().during("set aside", &from).map(drop)
    }

    fn condemned(&self) -> Result<Vec<Condemned>, Error> {
        let names = list(&self.root.join(CONDEMNED))?.into_iter();
        Ok(names.filter_map(|id| Some(Condemned { layer: digest_in(&id)?, id })).collect())
    }

    fn open_condemned(&self, blob: &Condemned) -> Result<Option<Object>, Error> {
        open(&self.condemned_path(blob))
    }

    fn restore(&self, blob: &Condemned) -> Result<(), Error> {
        let (from, to) = (self.condemned_path(blob), self.locate(&layer_key(&blob.layer)));
        fs::rename(&from, &to).if_found().during("restore", &from)?;
        temp::sync_parent(&to)
    }

    fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error> {
        let path = self.condemned_path(blob);
        let deleted = fs::metadata(&path).and_then(|file| fs::remove_file(&path).map(|()| file.len()));
        deleted.if_found().during("delete", &path)
    }
}

fn open(path: &Path) -> Result<Option<Object>, Error> {
    Ok(File::open(path).if_found().during("open", path)?.map(Object::File))
}
