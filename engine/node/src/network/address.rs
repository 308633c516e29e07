//! The addresses of links, which all shards draw from.
//!
//! One is held by its sandbox, and by each rule that names it, so that no rule comes to mean another sandbox.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dsec_network::addresses::Slot;
use dsec_proto::{Code, Fault, Result};

/// For each slot. Pages of it that are never touched cost nothing.
static HOLDERS: [AtomicU32; 1 << 16] = [const { AtomicU32::new(0) }; 1 << 16];

/// They go round, so that an address which a client has kept is long unused.
static NEXT: AtomicU16 = AtomicU16::new(0);

/// The project of the last sandbox that had each slot.
fn owners() -> MutexGuard<'static, BTreeMap<u16, String>> {
    static OWNERS: Mutex<BTreeMap<u16, String>> = Mutex::new(BTreeMap::new());
    OWNERS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub struct Lease(Slot);

impl Lease {
    pub fn take(project: &str) -> Result<Self> {
        let mut owners = owners();
        let claim = |slot: &Slot| {
            Slot::USABLE.contains(&slot.0)
                && holders(*slot).compare_exchange(0, 1, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        let free = HOLDERS.iter().map(|_| Slot(NEXT.fetch_add(1, Ordering::Relaxed))).find(claim);
        owners.extend(free.map(|slot| (slot.0, project.into())));
        free.map(Self).ok_or_else(|| Fault::new(Code::Overloaded, "the node has no network address left"))
    }

    pub fn share(slot: Slot) -> Self {
        holders(slot).fetch_add(1, Ordering::Relaxed);
        Self(slot)
    }

    /// From what [`fmt::Display`] gave an earlier engine.
    pub fn recall(address: &str, project: &str) -> Option<Self> {
        let [.., high, low] = address.parse::<Ipv4Addr>().ok()?.octets();
        let number = u16::from_be_bytes([high, low]);
        NEXT.fetch_max(number, Ordering::Relaxed);
        owners().insert(number, project.into());
        Some(Self::share(Slot(number)))
    }

    /// While it is held, no other project can come to have it.
    pub fn is_of_other_than(&self, project: &str) -> bool {
        owners().get(&self.0.0).is_some_and(|owner| owner != project)
    }

    pub fn slot(&self) -> Slot {
        self.0
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.v4().fmt(formatter)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        holders(self.0).fetch_sub(1, Ordering::Relaxed);
    }
}

fn holders(Slot(number): Slot) -> &'static AtomicU32 {
    &HOLDERS[usize::from(number)]
}
