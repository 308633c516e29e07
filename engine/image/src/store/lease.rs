//! Leases keep a layer in the store for a node that reads it, whatever becomes of its image's name.
//!
//! A lease is an object that its node writes again and again. That needs no lock, and ends by itself with the node.

use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use super::Store;
use crate::objects::{digest_in, nonce};
use crate::{Digest, Error, Image, record};

const LEASES: &str = "leases";

/// How often a lease must be renewed.
pub const LEASE_RENEWAL: Duration = Duration::from_mins(1);
/// Leaves room for a store that stalls, and for clocks that differ.
pub const LEASE_TERM: Duration = Duration::from_mins(10);

#[derive(serde::Serialize, serde::Deserialize)]
struct Lease {
    /// Its node says which images it uses. One of 0.1.0 does not.
    #[serde(default)]
    reports_uses: bool,
}

/// The keys of the leases on each layer.
pub(super) type Leases = HashMap<Digest, Vec<String>>;

impl Store {
    /// Takes or renews a lease. Only [`Self::open_leased`] then tells that it came in time.
    pub fn lease(&self, node: u32, layer: &Digest) -> Result<(), Error> {
        let key = self
            .lease_keys()
            .entry((node, *layer))
            .or_insert_with(|| self.new_lease_key(node, layer))
            .clone();
        self.objects.put_heartbeat(&key, &record::encode(&Lease { reports_uses: true }))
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

    /// Whether a node that reports no uses has a lease on the image's top layer, and so may be running it.
    pub(super) fn may_run_unreported(&self, image: &Image, leases: &Leases) -> Result<bool, Error> {
        for key in image.layers.last().and_then(|top| leases.get(&top.digest)).into_iter().flatten() {
            if self.read_hint::<Lease>(key)?.is_some_and(|lease| !lease.reports_uses) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Those that have not run out.
    pub(super) fn leases(&self, now: SystemTime) -> Result<Leases, Error> {
        let (mut leased, mut expired) = (Leases::new(), Vec::new());
        for (name, written) in self.objects.list_with_times(LEASES)? {
            match digest_in(&name) {
                Some(_) if written + LEASE_TERM < now => expired.push(format!("{LEASES}/{name}")),
                Some(layer) => leased.entry(layer).or_default().push(format!("{LEASES}/{name}")),
                None => {}
            }
        }
        self.for_each(expired, |key| self.objects.delete(&key))?;
        Ok(leased)
    }
}
