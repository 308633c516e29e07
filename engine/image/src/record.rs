//! What the store knows about an image, and its versioned JSON form.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::name::TEMPORARY_PREFIX;
use crate::{Digest, Error};

const VERSION: u32 = 1;

/// A temporary name that has been unused for this long was left by a process that was killed.
const TEMPORARY_TTL: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// As imported, less any `:latest`.
    pub name: String,
    /// Lowest first.
    pub layers: Vec<Layer>,
    pub config: Config,
    pub created_unix_s: u64,
    /// It holds what a sandbox has written, and so is never shared with another project.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_packed: bool,
    /// The name is removed once it has been unused for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub digest: Digest,
    /// The size of the plain EROFS file.
    pub size_bytes: u64,
    /// The size of the compressed blob.
    pub stored_bytes: u64,
    /// The bytes of the EROFS file that, with its first block, hold everything but file data.
    pub metadata: Range<u64>,
    /// If this is a layer of a disk, and no EROFS file: the size of that disk. Its metadata is its index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_bytes: Option<u64>,
    /// It is a pack's, a fix-up or a merge of those. An imported layer never is, since unrelated images share it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_mergeable: bool,
}

impl Image {
    /// The size of the disk, if it is one.
    pub fn disk_bytes(&self) -> Option<u64> {
        self.layers.first()?.disk_bytes
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.ttl_ms.map(Duration::from_millis).or(self.temporary_since().map(|_| TEMPORARY_TTL))
    }

    /// When its name goes, unless it is used again.
    pub fn expires(&self, last_use: Option<SystemTime>) -> Option<SystemTime> {
        // Its time of making is rounded down.
        let made = self.temporary_since().or_else(|| self.created().checked_add(Duration::from_secs(1)));
        made.max(last_use)?.checked_add(self.ttl()?)
    }

    pub(crate) fn created(&self) -> SystemTime {
        UNIX_EPOCH.checked_add(Duration::from_secs(self.created_unix_s)).unwrap_or(UNIX_EPOCH)
    }

    pub(crate) fn is_temporary(&self) -> bool {
        self.temporary_since().is_some()
    }

    fn temporary_since(&self) -> Option<SystemTime> {
        let unix_s = self.name.strip_prefix(TEMPORARY_PREFIX)?.split('-').next()?.parse().ok()?;
        UNIX_EPOCH.checked_add(Duration::from_secs(unix_s))
    }
}

/// The defaults of a sandbox's commands and of its main process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    /// Each is `KEY=value`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub cmd: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
    /// Each is like `80/tcp`.
    pub exposed_ports: Vec<String>,
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
    /// Instructions that run first in a build that starts from the image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_build: Vec<String>,
}

/// As Docker has it. Its own names are read too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthCheck {
    #[serde(alias = "Test")]
    pub test: Vec<String>,
    #[serde(alias = "Interval")]
    pub interval_ns: u64,
    #[serde(alias = "Timeout")]
    pub timeout_ns: u64,
    #[serde(alias = "StartPeriod")]
    pub start_period_ns: u64,
    #[serde(alias = "StartInterval")]
    pub start_interval_ns: u64,
    #[serde(alias = "Retries")]
    pub retries: u32,
}

impl Config {
    /// The value of a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    /// Takes the variables, workdir and user that `over` has.
    pub fn override_defaults(&mut self, over: Self) {
        let name = |pair: &str| pair.split('=').next().map(str::to_owned);
        let replaced: BTreeSet<_> = over.env.iter().map(|pair| name(pair)).collect();
        self.env.retain(|pair| !replaced.contains(&name(pair)));
        self.env.extend(over.env);
        self.workdir = over.workdir.or(self.workdir.take());
        self.user = over.user.or(self.user.take());
    }
}

/// The content of `store.json`, which exists for its version alone.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoreMarker {}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

pub(crate) fn encode(body: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec(&Versioned { version: VERSION, body }).expect("records are plain data");
    json.push(b'\n');
    json
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8], path: &Path) -> Result<T, Error> {
    // The version is read alone first, as another version's body may have any shape.
    let corrupt = |error| Error::corrupt(path, error);
    match serde_json::from_slice::<Versioned<()>>(json).map_err(corrupt)?.version {
        VERSION => serde_json::from_slice(json).map_err(corrupt),
        found => Err(Error::UnknownVersion { path: path.to_owned(), found, supported: VERSION }),
    }
}
