//! All that the supervisor has decided, as an engine is told of it.

use std::path::PathBuf;
use std::time::SystemTime;

use dsec_container::Containers;
use dsec_image::Location;
use dsec_proto::shard::Permit;
use dsec_sched::spec::Defaults;
use serde::{Deserialize, Serialize};

use super::{Fetch, Tls, fncall, journal, memory, microvm, network, registries};

/// The supervisor may be of an older build: see [`interface`](crate::interface) before adding a field.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub node_id: u32,
    pub shards: u16,
    /// The cores that the node may run on.
    pub cores: Vec<usize>,
    /// How many of them it can keep busy, which is fewer under a CPU limit of its own.
    pub usable_cores: usize,
    #[serde(rename = "seats")]
    pub max_sandboxes: u32,
    #[serde(rename = "queue")]
    pub max_queued: u32,
    pub defaults: Defaults,
    pub fncall: fncall::Config,
    pub journal: journal::Config,
    pub memory: memory::Settings,
    pub orphan_timeout_s: f64,
    pub root: PathBuf,
    pub token: Option<String>,
    #[serde(rename = "site")]
    pub containers: Containers,
    pub store: Location,
    pub cache_bytes: u64,
    pub fetch: Fetch,
    #[serde(default)]
    pub reserve_scratch: bool,
    /// Random, and never 0. Lazy layers end with the cache that serves them.
    #[serde(rename = "keeper_id")]
    pub cache_id: u64,
    /// When the last engine was found to have ended, if this supervisor had one.
    pub engine_ended: Option<SystemTime>,
    pub network: network::Config,
    #[serde(default)]
    pub registries: registries::Config,
    pub microvm: microvm::Config,
    /// Whether a router runs, which may have links of the last engine's.
    pub has_router: bool,
    /// No router has died since this time.
    pub router_ended: Option<SystemTime>,
    pub is_burst: bool,
    /// Each engine reads the files anew, so an upgrade also renews the certificate.
    pub tls: Option<Tls>,
    /// The indices of the listeners that speak it.
    pub tls_listeners: Vec<usize>,
    /// Each engine reads the specs anew.
    #[serde(default = "default_cdi_dirs")]
    pub cdi_dirs: Vec<PathBuf>,
}

pub(super) fn default_cdi_dirs() -> Vec<PathBuf> {
    vec!["/etc/cdi".into(), "/var/run/cdi".into()]
}

impl Settings {
    /// A limit of all that the node has is none.
    pub fn cpu_quota(&self, millis: u32) -> Option<u64> {
        Some(millis.into()).filter(|millis| *millis < 1000 * self.usable_cores as u64)
    }

    /// A new supervisor may have fewer cores than an adopted permit was given.
    pub fn cores_of(&self, permit: &Permit) -> Vec<usize> {
        permit.cores.iter().filter_map(|index| self.cores.get(*index as usize).copied()).collect()
    }
}
