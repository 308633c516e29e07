//! Leases keep a layer in the store for a node that reads it, whatever becomes of its image's name.
//!
//! A lease is a file whose time its node keeps fresh. That needs no lock, and ends by itself with the node.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::Store;
use crate::error::IoResultExt;
use crate::{Digest, Error, record};

const LEASES: &str = "leases";

/// How often a lease must be renewed.
pub const LEASE_RENEWAL: Duration = Duration::from_mins(1);
/// Leaves room for a store that stalls, and for clocks that differ.
const LEASE_TERM: Duration = Duration::from_mins(10);

#[derive(serde::Serialize)]
struct Lease {}

impl Store {
    /// Takes or renews a lease. Only [`Self::open_leased`] then tells that it came in time.
    pub fn lease(&self, node: u32, layer: &Digest) -> Result<(), Error> {
        let path = self.lease_path(node, layer);
        let write = || fs::write(&path, record::encode(&Lease {}));
        if write().if_found().during("write", &path)?.is_none() {
            self.create_directory(LEASES)?;
            write().during("write", &path)?;
        }
        Ok(())
    }

    pub fn end_lease(&self, node: u32, layer: &Digest) -> Result<(), Error> {
        let path = self.lease_path(node, layer);
        fs::remove_file(&path).if_found().during("delete", &path).map(drop)
    }

    /// The layers with a lease that has not run out.
    pub(super) fn leased_layers(&self) -> Result<HashSet<Digest>, Error> {
        let mut leased = HashSet::new();
        for (name, digest) in self.labelled(LEASES)? {
            let path = self.root.join(LEASES).join(name);
            // Opening it makes NFS ask the server for the time.
            let renewed = fs::File::open(&path).and_then(|lease| lease.metadata()?.modified());
            match renewed.if_found().during("inspect", &path)? {
                Some(time) if time.elapsed().is_ok_and(|age| age > LEASE_TERM) => {
                    fs::remove_file(&path).if_found().during("delete", &path)?;
                }
                Some(_) => drop(leased.insert(digest)),
                None => {}
            }
        }
        Ok(leased)
    }

    /// Never the store itself, which is missing only if its file system is.
    pub(super) fn create_directory(&self, name: &str) -> Result<(), Error> {
        let path = self.root.join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            outcome => outcome.during("create", &path),
        }
    }

    fn lease_path(&self, node: u32, layer: &Digest) -> PathBuf {
        self.root.join(LEASES).join(format!("{node:08x}.{layer}"))
    }
}
