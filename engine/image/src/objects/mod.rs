//! What a [`Store`](crate::Store) needs of the place that holds its bytes: a folder, or a bucket.
//!
//! A key is a relative path, such as `images/default/debian.json`. An object is written whole and never changed
//! in place. Layers' blobs have calls of their own, since each kind of place has its own way to delete one safely.
//! Nothing here assumes a rename, a hard link, a lock, or a time that can be set.

mod bucket;
mod folder;
mod location;
pub(crate) mod temp;

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use crate::{Digest, Error};

pub use bucket::{Bucket, BucketName};
pub use folder::Folder;
pub use location::Location;
pub use temp::Temp;

const LAYERS: &str = "layers";
pub(crate) const IMAGES: &str = "images";
pub(crate) const REMOVALS: &str = "removals";

pub(crate) fn layer_key(layer: &Digest) -> String {
    format!("{LAYERS}/{layer}")
}

/// Any number of threads, processes and nodes call it at once, and each sees what the others have finished.
/// Every call may block. A key that is not there is never an error, as another node may delete it at any time.
pub trait ObjectStore: Debug + Send + Sync {
    /// Names what would keep the store from being used safely.
    fn check(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Readies a store that has never been used. Several nodes may do so at once.
    fn initialize(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Whether each call takes a round trip of many milliseconds, so that calls are best made side by side.
    fn is_remote(&self) -> bool;

    /// What an error message calls the key. The empty key is the store itself.
    fn locate(&self, key: &str) -> PathBuf;

    /// Reads a small object, or its first `max_bytes`.
    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error>;

    fn exists(&self, key: &str) -> Result<bool, Error>;

    /// The names of the objects and folders directly in `folder`, in no particular order.
    fn list(&self, folder: &str) -> Result<Vec<String>, Error>;

    /// The names of the objects in `folder`, and when each was last written.
    fn list_with_times(&self, folder: &str) -> Result<Vec<(String, SystemTime)>, Error>;

    /// A local file in which to write an object before it is put. Its name ends in `label`.
    fn stage(&self, label: &str) -> Result<Temp, Error>;

    /// Makes the object appear, whole and durable, in place of any other.
    fn put(&self, key: &str, content: Temp) -> Result<(), Error>;

    /// Like [`Self::put`], but leaves alone an object that is there.
    fn put_new(&self, key: &str, content: Temp) -> Result<(), Error>;

    /// Writes an object of which only the name and the time matter, so it need be neither whole nor durable.
    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error>;

    /// A power cut may undo this.
    fn delete(&self, key: &str) -> Result<(), Error>;

    /// Says whether it was there.
    fn delete_durably(&self, key: &str) -> Result<bool, Error>;

    /// Puts the layer in [`Self::claimed`] until the result is dropped, or its process is found dead.
    fn claim(&self, layer: &Digest) -> Result<Claim, Error>;

    fn claimed(&self) -> Result<Vec<Digest>, Error>;

    /// Removes the claims and staged files of dead processes, and says whether there were any.
    fn remove_abandoned(&self) -> Result<bool, Error>;

    /// Those that have a blob which is not condemned. The next three calls see only such blobs.
    fn layers(&self) -> Result<Vec<Digest>, Error>;

    fn has_layer(&self, layer: &Digest) -> Result<bool, Error>;

    /// Opens a blob for ranged reads.
    fn open_layer(&self, layer: &Digest) -> Result<Option<Object>, Error>;

    /// Stores the blob of a claimed layer, durably. Gives it back if the layer has one.
    fn add_layer(&self, layer: &Digest, blob: Temp) -> Result<Option<Temp>, Error>;

    /// Like [`Self::add_layer`], but in place of the blob that it has.
    fn replace_layer(&self, layer: &Digest, blob: Temp) -> Result<(), Error>;

    /// Starts to delete a layer: at one instant its blob leaves [`Self::layers`] and joins [`Self::condemned`].
    fn condemn(&self, layer: &Digest) -> Result<(), Error>;

    /// Of one layer, or of all.
    fn condemned(&self, layer: Option<&Digest>) -> Result<Vec<Condemned>, Error>;

    fn open_condemned(&self, blob: &Condemned) -> Result<Option<Object>, Error>;

    /// Takes the blob back, durably. Of all the calls of this and of [`Self::purge`] for one `blob`, however late,
    /// only the first has any effect.
    fn restore(&self, blob: &Condemned) -> Result<(), Error>;

    /// Deletes the blob for good. Gives its size, if this call had the effect.
    fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error>;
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

/// An object of which each read is a request. Reads fail once it has been deleted.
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

/// A word for a name that is used once, by anyone.
pub(crate) fn nonce() -> String {
    let mut bytes = [0; 12];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .expect("a short read cannot fail");
    hex::encode(bytes)
}
