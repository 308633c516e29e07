//! The node's configuration file.

pub(crate) mod fncall;
pub(crate) mod journal;
pub(crate) mod language;
pub(crate) mod memory;
pub(crate) mod microvm;
pub(crate) mod network;
pub(crate) mod registries;
mod settings;

use std::path::{Path, PathBuf};

use dsec_container::MIN_SCRATCH_BYTES;
use dsec_linux::{Context, Error, Result};
use dsec_proto::limits::{MAX_CALLS, within};
use dsec_proto::message::Create;
use dsec_proto::tls::Identity;
use dsec_sched::spec::{Defaults, SandboxSpec};
use serde::{Deserialize, Serialize};

pub(crate) use self::settings::Settings;
use self::settings::default_cdi_dirs;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_TOKEN_BYTES: usize = 1024;
const MAX_SANDBOXES: u32 = 30_000;
const MAX_QUEUED: u32 = 35_000;
const MIN_CACHE_MB: u64 = 16;

// Each permit and each place in the queue is an open call to the admitting shard.
const _: () = assert!((MAX_SANDBOXES + MAX_QUEUED) as usize <= MAX_CALLS);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// By default, one for each 2 MiB of memory or two for each three descriptors, whichever gives fewer.
    pub max_sandboxes: Option<u32>,
    pub max_queued: u32,
    pub scratch_size_mb: Option<u64>,
    /// Take all of the scratch disk's space at the start, so that nothing else can.
    pub reserve_scratch: bool,
    /// By default, a fifth of the cache's disk.
    pub cache_size_mb: Option<u64>,
    pub fetch: Fetch,
    /// Required of clients over TCP, and over HTTP beyond loopback.
    pub token: Option<String>,
    /// Whose members may use the Unix sockets.
    pub socket_group: Option<String>,
    pub defaults: Defaults,
    pub fncall: fncall::Config,
    pub journal: journal::Config,
    pub memory: memory::Config,
    pub microvm: microvm::Config,
    pub network: network::Config,
    pub registries: registries::Config,
    /// The seconds for which sandboxes wait to be adopted after their node was killed.
    pub orphan_timeout: f64,
    pub http: Http,
    pub tls: Option<Tls>,
    /// Gateways use the node only for work that overflows the others.
    pub burst: bool,
    /// Where the specs of the host's GPUs are. A later one takes precedence.
    pub cdi_dirs: Vec<PathBuf>,
}

/// PEM files.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Tls {
    pub fn read(&self) -> Result<Identity> {
        Identity::read(&self.certificate, &self.key).map_err(|fault| Error::new("use TLS", fault.message))
    }

    /// Checks the files, and names them in a way that holds in any directory.
    pub(crate) fn resolve(self) -> Result<Self> {
        let absolute = |path: &Path| std::path::absolute(path).step(format_args!("find {path:?}"));
        self.read()
            .and_then(|_| Ok(Self { certificate: absolute(&self.certificate)?, key: absolute(&self.key)? }))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    /// Where `/run_code` runs a program whose request names no image. By default, the store's only one.
    pub image: Option<String>,
}

/// When a layer's data comes from the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fetch {
    /// As it is read.
    Lazy,
    /// Before the create that needs it returns.
    Eager,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_sandboxes: None,
            max_queued: MAX_QUEUED,
            scratch_size_mb: None,
            reserve_scratch: false,
            cache_size_mb: None,
            fetch: Fetch::Lazy,
            token: None,
            socket_group: None,
            defaults: Defaults::default(),
            fncall: fncall::Config::default(),
            journal: journal::Config::default(),
            memory: memory::Config::default(),
            microvm: microvm::Config::default(),
            network: network::Config::default(),
            registries: registries::Config::default(),
            orphan_timeout: 3600.0,
            http: Http::default(),
            tls: None,
            burst: false,
            cdi_dirs: default_cdi_dirs(),
        }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let step = format!("read the configuration {path:?}");
        let file = std::fs::File::open(path).step(&step)?;
        let text = std::io::read_to_string(std::io::Read::take(file, MAX_FILE_BYTES + 1)).step(&step)?;
        if text.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::new(step, format!("it is over {MAX_FILE_BYTES} bytes")));
        }
        toml::from_str(&text).map_err(|error| Error::new(step, error.to_string().trim_end()))
    }

    /// Checks the ranges of all values, for a scratch disk of at most `scratch_bytes`.
    pub(crate) fn check(&self, scratch_bytes: u64) -> Result<()> {
        let check = || {
            within("max_sandboxes", self.max_sandboxes.unwrap_or(1), 1..=MAX_SANDBOXES)?;
            within("max_queued", self.max_queued, 0..=MAX_QUEUED)?;
            self.scratch_size_mb
                .map(|size| within("scratch_size_mb", size, MIN_SCRATCH_BYTES >> 20..=1 << 30))
                .transpose()?;
            within("cache_size_mb", self.cache_size_mb.unwrap_or(MIN_CACHE_MB), MIN_CACHE_MB..=1 << 30)?;
            self.token
                .as_ref()
                .map(|token| within("the token's length", token.len(), 1..=MAX_TOKEN_BYTES))
                .transpose()?;
            self.fncall.check()?;
            self.journal.check()?;
            self.memory.check()?;
            self.microvm.check()?;
            self.network.check()?;
            dsec_proto::message::duration("orphan_timeout", self.orphan_timeout)?;
            SandboxSpec::new(Create::default(), None, self.defaults, scratch_bytes)
        };
        check().map(drop).map_err(|fault| Error::new("use the configuration", fault.message))
    }

    /// In a form that holds in any directory.
    pub(crate) fn cdi_dirs(&self) -> Result<Vec<PathBuf>> {
        self.cdi_dirs
            .iter()
            .map(|path| std::path::absolute(path).step(format_args!("find {path:?}")))
            .collect()
    }

    pub(crate) fn cache_bytes(&self, cache: &Path) -> Result<u64> {
        let disk = rustix::fs::statvfs(cache).step(format_args!("measure {cache:?}"))?;
        let default_mb = ((disk.f_blocks * disk.f_frsize / 5) >> 20).max(MIN_CACHE_MB);
        Ok(self.cache_size_mb.unwrap_or(default_mb) << 20)
    }

    pub(crate) fn max_sandboxes(&self, max_descriptors: u64) -> u32 {
        let machine = rustix::system::sysinfo();
        let affordable =
            ((machine.totalram * u64::from(machine.mem_unit)) >> 21).min(max_descriptors / 3 * 2);
        self.max_sandboxes.unwrap_or(affordable.try_into().unwrap_or(u32::MAX).min(MAX_SANDBOXES))
    }
}
