//! What a [`Store`](crate::Store) needs of the place that holds its bytes: a folder, or a bucket.
//!
//! A key is a relative path, such as `images/default/debian.json`. An object is written whole and never changed
//! in place. Nothing here assumes a rename, a hard link, a lock, or a time that can be set.

mod folder;
pub(crate) mod temp;

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::{Digest, Error};

pub use folder::Folder;
pub use temp::Temp;

pub const LAYERS: &str = "layers";
pub(crate) const IMAGES: &str = "images";

pub fn layer_key(layer: &Digest) -> String {
    format!("{LAYERS}/{layer}")
}

/// Any number of threads, processes and nodes call it at once, and each sees what the others have finished.
/// Every call may block. A key that is not there is never an error, as another node may delete it at any time.
pub trait ObjectStore: Debug + Send + Sync {
    /// Readies a store that has never been used. Several nodes may do so at once.
    fn initialize(&self) -> Result<(), Error>;

    /// What an error message calls the key. The empty key is the store itself.
    fn locate(&self, key: &str) -> PathBuf;

    /// Reads a small object, or its first `max_bytes`.
    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error>;

    /// Opens an object for ranged reads.
    fn open(&self, key: &str) -> Result<Option<Object>, Error>;

    fn exists(&self, key: &str) -> Result<bool, Error>;

    /// How long ago the object was written. It must not come from a cache.
    fn age(&self, key: &str) -> Result<Option<Duration>, Error>;

    /// The names of the objects and folders directly in `folder`. `page` is an earlier page's `next`.
    fn list(&self, folder: &str, page: Option<&str>) -> Result<Page, Error>;

    /// A local file in which to write an object before it is put. Its name ends in `label`.
    fn stage(&self, label: &str) -> Result<Temp, Error>;

    /// Makes the object appear, whole and durable, in place of any other.
    fn put(&self, key: &str, content: Temp) -> Result<(), Error>;

    /// Like [`Self::put`], but gives the content back if the key exists. Of two that race, one succeeds.
    fn put_new(&self, key: &str, content: Temp) -> Result<Option<Temp>, Error>;

    /// Writes an object of which only the name and the age matter, so it need be neither whole nor durable.
    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error>;

    /// Says whether it was there. A power cut may undo this.
    fn delete(&self, key: &str) -> Result<bool, Error>;

    /// Like [`Self::delete`], and nothing undoes it.
    fn delete_durably(&self, key: &str) -> Result<bool, Error> {
        self.delete(key)
    }

    /// Puts the layer in [`Self::claimed`] until the result is dropped, or its process is found dead.
    fn claim(&self, layer: &Digest) -> Result<Claim, Error>;

    fn claimed(&self) -> Result<Vec<Digest>, Error>;

    /// Removes the claims and staged files of dead processes, and says whether there were any.
    fn remove_abandoned(&self) -> Result<bool, Error>;

    /// Starts to delete a layer: at one instant it leaves its key and joins [`Self::condemned`].
    ///
    /// A folder renames the blob. A bucket can keep the blob under a name that is used once, and at the layer's
    /// key a pointer to it, which conditional writes change.
    fn condemn(&self, layer: &Digest) -> Result<(), Error>;

    fn condemned(&self) -> Result<Vec<Condemned>, Error>;

    fn open_condemned(&self, blob: &Condemned) -> Result<Option<Object>, Error>;

    /// Returns the blob to its layer's key, durably. Of all the calls of this and of [`Self::purge`] for one
    /// `blob`, however late, only the first has any effect.
    fn restore(&self, blob: &Condemned) -> Result<(), Error>;

    /// Deletes the blob for good. Gives its size, if this call had the effect.
    fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error>;
}

/// Part of a list, in no particular order.
#[derive(Debug, Default)]
pub struct Page {
    pub names: Vec<String>,
    /// `None` on the last page.
    pub next: Option<String>,
}

/// Ends a claim as it is dropped.
pub type Claim = Box<dyn Send>;

/// A layer's blob that is halfway deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condemned {
    pub layer: Digest,
    /// Never used again, even for the same layer.
    pub id: String,
}

/// An open object.
#[derive(Debug)]
pub enum Object {
    /// A shard reads this kind through its own ring, with no other thread.
    File(File),
    Remote(Arc<dyn RemoteObject>),
}

/// An object of which each read is a request. Reads fail once it has been replaced or deleted.
pub trait RemoteObject: Debug + Send + Sync {
    fn size_bytes(&self) -> u64;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

impl Object {
    pub fn size_bytes(&self) -> io::Result<u64> {
        match self {
            Self::File(file) => Ok(file.metadata()?.len()),
            Self::Remote(remote) => Ok(remote.size_bytes()),
        }
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self {
            Self::File(file) => file.read_exact_at(buffer, offset),
            Self::Remote(remote) => remote.read_exact_at(buffer, offset),
        }
    }
}

/// The digest that a name ends in, after its last dot if it has one.
pub(crate) fn digest_in(name: &str) -> Option<Digest> {
    name.rsplit('.').next()?.parse().ok()
}
