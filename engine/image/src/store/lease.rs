//! Leases keep a layer in the store for a node that reads it, whatever becomes of its image's name.
//!
//! A lease is an object that its node writes again and again. That needs no lock, and ends by itself with the node.

use std::collections::{HashMap, HashSet};
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use super::Store;
use crate::objects::{digest_in, nonce};
use crate::{Digest, Error, record};

const LEASES: &str = "leases";

/// How often a lease must be renewed.
pub const LEASE_RENEWAL: Duration = Duration::from_mins(1);
/// Leaves room for a store that stalls, and for clocks that differ.
pub const LEASE_TERM: Duration = Duration::from_mins(10);

#[derive(serde::Serialize)]
struct Lease {}

impl Store {
    /// Takes or renews a lease. Only [`Self::open_leased`] then tells that it came in time.
    pub fn lease(&self, node: u32, layer: &Digest) -> Result<(), Error> {
        let key = self
            .lease_keys()
            .entry((node, *layer))
            .or_insert_with(|| self.new_lease_key(node, layer))
            .clone();
        self.objects.put_heartbeat(&key, &record::encode(&Lease {}))
    }

    pub fn end_lease(&self, node: u32, layer: &Digest) -> Result<(), Error> {
        let key = self.lease_keys().remove(&(node, *layer));
        self.objects.delete(&key.unwrap_or_else(|| self.new_lease_key(node, layer)))
    }

    /// In a bucket no two leases have one key, since the delete that ended the last may still be on its way.
    fn new_lease_key(&self, node: u32, layer: &Digest) -> String {
        let unique = if self.is_remote() { format!("{}.", nonce()) } else { String::new() };
        format!("{LEASES}/{node:08x}.{unique}{layer}")
    }

    fn lease_keys(&self) -> MutexGuard<'_, HashMap<(u32, Digest), String>> {
        self.lease_keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The layers with a lease that has not run out.
    pub(super) fn leased_layers(&self, now: SystemTime) -> Result<HashSet<Digest>, Error> {
        let (mut leased, mut expired) = (HashSet::new(), Vec::new());
        for (name, written) in self.objects.list_with_times(LEASES)? {
            match digest_in(&name) {
                Some(_) if written + LEASE_TERM < now => expired.push(format!("{LEASES}/{name}")),
                layer => leased.extend(layer),
            }
        }
        self.for_each(expired, |key| self.objects.delete(&key))?;
        Ok(leased)
    }
}
