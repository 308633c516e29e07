//! Indexes, manifests and configurations: only the fields that dsec needs, where OCI and Docker agree.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Sha256;
use crate::limits::check_layers;
use crate::{ArchiveError, Config, Error, HealthCheck, Limit};

/// As Go names it.
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Sha256,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// An index or a manifest.
#[derive(Deserialize)]
pub(super) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub(super) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Document {
    /// Follows indexes to the manifest for this machine.
    pub fn resolve<R: Read>(
        mut self,
        mut open: impl FnMut(&Descriptor) -> Result<R, Error>,
    ) -> Result<Manifest, Error> {
        let mut depth = 0;
        while let Some(manifests) = &self.manifests {
            depth += 1;
            Limit::IndexDepth.check(depth)?;
            self = parse("a manifest", &for_this_machine(manifests)?.read(&mut open)?)?;
        }
        let config =
            self.config.ok_or_else(|| bad("its manifest has no config; schema 1 is not supported"))?;
        let layers = self.layers.unwrap_or_default();
        check_layers(layers.len())?;
        for Descriptor { media_type, size, .. } in &layers {
            Limit::TotalBytes.check(*size)?;
            let is_tar = media_type.is_empty() || media_type.contains(".tar");
            if !is_tar || media_type.ends_with("+encrypted") {
                return Err(bad(format!("it has a layer of type '{media_type:.100}', which is not a tar")));
            }
        }
        Ok(Manifest { config, layers })
    }
}

/// The lowest variant, which every machine of the architecture can run.
fn for_this_machine(manifests: &[Descriptor]) -> Result<&Descriptor, Error> {
    let usable = manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    let best =
        usable.min_by_key(|entry| (entry.platform.is_none(), entry.platform.as_ref().map(|p| &p.variant)));
    best.ok_or_else(|| not_for_this_machine(manifests.iter().filter_map(|entry| entry.platform.as_ref())))
}

fn not_for_this_machine<'a>(platforms: impl Iterator<Item = &'a Platform>) -> Error {
    let names: Vec<_> =
        platforms.map(|platform| format!("{}/{}", platform.os, platform.architecture)).collect();
    bad(format!("it is not for linux/{ARCHITECTURE}, only for [{:.300}]", names.join(", ")))
}

impl Platform {
    /// What it leaves unsaid does not count against it.
    fn is_ours(&self) -> bool {
        matches!(&self.os[..], "linux" | "") && matches!(&self.architecture[..], ARCHITECTURE | "")
    }
}

impl Descriptor {
    /// Reads and verifies the JSON document that this describes.
    pub fn read<R: Read>(&self, open: impl FnOnce(&Self) -> Result<R, Error>) -> Result<Vec<u8>, Error> {
        Limit::DocumentBytes.check(self.size)?;
        let json = read_document(open(self)?)?;
        self.digest.verify(Sha256::of(&json))?;
        Ok(json)
    }
}

/// What an image's configuration says.
pub(crate) struct Recipe {
    pub config: Config,
    /// The digest of each layer's plain tar, lowest first.
    pub diff_ids: Vec<Sha256>,
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<RunConfig>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Sha256>>,
}

/// Go writes what is unset as `null` or `""`, or leaves it out.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RunConfig {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    cmd: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    labels: Option<BTreeMap<String, String>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    stop_signal: Option<String>,
    healthcheck: Option<HealthCheck>,
    on_build: Option<Vec<String>>,
}

impl Recipe {
    pub(super) fn parse(json: &[u8], layers: usize) -> Result<Self, Error> {
        check_layers(layers)?;
        let ConfigFile { platform, config, rootfs } = parse("its configuration", json)?;
        if !platform.is_ours() {
            return Err(not_for_this_machine([&platform].into_iter()));
        }
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        if diff_ids.len() != layers {
            return Err(bad(format!(
                "it has {layers} layers, but its configuration lists {}",
                diff_ids.len()
            )));
        }
        let run = config.unwrap_or_default();
        let absolute = |path: String| if path.starts_with('/') { path } else { format!("/{path}") };
        let config = Config {
            env: run
                .env
                .into_iter()
                .flatten()
                .filter(|pair| pair.find('=').is_some_and(|at| at > 0))
                .collect(),
            workdir: run.working_dir.filter(|path| !path.is_empty()).map(absolute),
            user: run.user.filter(|user| !user.is_empty()),
            cmd: run.cmd,
            entrypoint: run.entrypoint,
            shell: run.shell,
            exposed_ports: run.exposed_ports.unwrap_or_default().into_keys().collect(),
            labels: run.labels.unwrap_or_default(),
            volumes: run.volumes.unwrap_or_default().into_keys().collect(),
            stop_signal: run.stop_signal.filter(|signal| !signal.is_empty()),
            health_check: run.healthcheck,
            on_build: run.on_build.unwrap_or_default(),
        };
        if config.env.iter().chain(&config.workdir).chain(&config.user).any(|text| text.contains('\0')) {
            return Err(bad("its Env, WorkingDir or User has a NUL byte"));
        }
        Ok(Self { config, diff_ids })
    }
}

pub(super) fn read_document(input: impl Read) -> Result<Vec<u8>, Error> {
    let mut json = Vec::new();
    input.take(Limit::DocumentBytes.max() + 1).read_to_end(&mut json).map_err(Error::of_input)?;
    Limit::DocumentBytes.check(json.len())?;
    Ok(json)
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|error| bad(format!("{what} is malformed: {:.300}", error.to_string())))
}

pub(super) fn bad(why: impl Into<String>) -> Error {
    ArchiveError::BadImage(why.into()).into()
}
