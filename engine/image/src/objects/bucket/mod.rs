//! Objects in a bucket of S3, or of a server that speaks its API and has conditional writes.

mod batch;
mod check;
mod client;
mod driver;
mod layers;
mod name;
mod upload;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use object_store::PutMode;

use self::batch::Batches;
use self::client::Client;
use self::layers::Layers;
use super::temp::{self, ABANDONED_AFTER, Temp};
use super::{Claim, Condemned, Object, ObjectStore, digest_in, nonce};
use crate::error::IoResultExt;
use crate::{Digest, Error};

pub use self::name::BucketName;

/// Empty objects, each named by a nonce and a digest.
const CLAIMS: &str = "claims";

/// An object's bytes, or why they cannot be read.
type Read = Result<Option<Vec<u8>>, String>;

#[derive(Debug)]
pub struct Bucket {
    client: Arc<Client>,
    layers: Layers,
    reads: Batches<(String, u64), Read>,
    staging: PathBuf,
}

impl Bucket {
    /// `variables` are the usual `AWS_*` ones. Objects are written in the local folder `staging`, and then uploaded.
    pub fn new(
        name: BucketName,
        variables: impl IntoIterator<Item = (String, String)>,
        staging: &Path,
    ) -> Result<Self, Error> {
        let client = Arc::new(Client::new(name, variables)?);
        Ok(Self {
            layers: Layers(client.clone()),
            client,
            reads: Batches::new(),
            staging: staging.to_owned(),
        })
    }
}

impl ObjectStore for Bucket {
    fn check(&self) -> Result<(), Error> {
        self.client.check(CLAIMS)
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn locate(&self, key: &str) -> PathBuf {
        self.client.locate(key)
    }

    fn get(&self, key: &str, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        let read = || match self.client.get(key, max_bytes) {
            Ok(object) => Ok(object.map(|(bytes, _)| bytes)),
            Err(Error::Io { cause, .. }) => Err(cause.to_string()),
            Err(other) => Err(other.to_string()),
        };
        self.reads
            .get((key.to_owned(), max_bytes), read)
            .map_err(io::Error::other)
            .during("read", &self.locate(key))
    }

    fn exists(&self, key: &str) -> Result<bool, Error> {
        Ok(self.client.size_bytes(key)?.is_some())
    }

    fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        let listing = self.client.list(folder, "")?;
        Ok(listing.objects.into_iter().map(|object| object.name).chain(listing.folders).collect())
    }

    fn list_with_times(&self, folder: &str) -> Result<Vec<(String, SystemTime)>, Error> {
        Ok(self
            .client
            .list(folder, "")?
            .objects
            .into_iter()
            .map(|object| (object.name, object.written))
            .collect())
    }

    fn stage(&self, label: &str) -> Result<Temp, Error> {
        // The folder may be everyone's.
        Temp::with_mode(&self.staging, label, 0o600)
    }

    fn put(&self, key: &str, content: Temp) -> Result<(), Error> {
        self.client.put(key, read_whole(&content)?, PutMode::Overwrite).map(drop)
    }

    fn put_new(&self, key: &str, content: Temp) -> Result<(), Error> {
        self.client.put(key, read_whole(&content)?, PutMode::Create).map(drop)
    }

    fn put_heartbeat(&self, key: &str, content: &[u8]) -> Result<(), Error> {
        self.client.put(key, Bytes::copy_from_slice(content), PutMode::Overwrite).map(drop)
    }

    fn delete(&self, key: &str) -> Result<(), Error> {
        self.client.delete(key)
    }

    fn delete_durably(&self, key: &str) -> Result<bool, Error> {
        if self.exists(key)? { self.delete(key).map(|()| true) } else { Ok(false) }
    }

    fn claim(&self, layer: &Digest) -> Result<Claim, Error> {
        let key = format!("{CLAIMS}/{}.{layer}", nonce());
        self.client.put(&key, Bytes::new(), PutMode::Overwrite)?;
        Ok(Box::new(HeldClaim { client: self.client.clone(), key }))
    }

    fn claimed(&self) -> Result<Vec<Digest>, Error> {
        Ok(self.list(CLAIMS)?.iter().filter_map(|name| digest_in(name)).collect())
    }

    fn remove_abandoned(&self) -> Result<bool, Error> {
        temp::remove_abandoned(&self.staging)?;
        let mut claims = self.list_with_times(CLAIMS)?;
        claims.retain(|(_, written)| written.elapsed().is_ok_and(|age| age > ABANDONED_AFTER));
        claims.iter().try_for_each(|(name, _)| self.delete(&format!("{CLAIMS}/{name}")))?;
        Ok(!claims.is_empty())
    }

    fn layers(&self) -> Result<Vec<Digest>, Error> {
        self.layers.all()
    }

    fn has_layer(&self, layer: &Digest) -> Result<bool, Error> {
        self.layers.has(layer)
    }

    fn open_layer(&self, layer: &Digest) -> Result<Option<Object>, Error> {
        self.layers.open(layer)
    }

    fn add_layer(&self, layer: &Digest, blob: Temp) -> Result<Option<Temp>, Error> {
        self.layers.add(layer, blob)
    }

    fn replace_layer(&self, layer: &Digest, blob: Temp) -> Result<(), Error> {
        self.layers.replace(layer, &blob)
    }

    fn condemn(&self, layer: &Digest) -> Result<(), Error> {
        self.layers.condemn(layer)
    }

    fn condemned(&self, layer: Option<&Digest>) -> Result<Vec<Condemned>, Error> {
        self.layers.condemned(layer)
    }

    fn open_condemned(&self, blob: &Condemned) -> Result<Option<Object>, Error> {
        self.layers.open_condemned(blob)
    }

    fn restore(&self, blob: &Condemned) -> Result<(), Error> {
        self.layers.restore(blob)
    }

    fn purge(&self, blob: &Condemned) -> Result<Option<u64>, Error> {
        self.layers.purge(blob)
    }
}

struct HeldClaim {
    client: Arc<Client>,
    key: String,
}

impl Drop for HeldClaim {
    fn drop(&mut self) {
        if let Err(error) = self.client.delete(&self.key) {
            tracing::warn!(%error, "a claim stays until it counts as abandoned");
        }
    }
}

fn read_whole(file: &Temp) -> Result<Bytes, Error> {
    Ok(std::fs::read(file.path()).during("read", file.path())?.into())
}
