//! What a sandbox is asked to be. This is the one place where the node spells out a create's options.
//!
//! Each function here takes its input apart with no `..`, so an option that is added to the schema does not compile
//! until it has been checked, reported, read back from the journal, given to forks and put into its key's digest.

use std::ops::RangeInclusive;
use std::path::{Component, Path};
use std::time::Duration;

use dsec_proto::limits::{MAX_GPUS, within};
use dsec_proto::message::{
    Backend, Boot, Create, Group, MainProcess, NetworkRule, Pair, ProtectedPath, SandboxInfo, SystemOptions,
    check_env, cpu_millis, duration,
};
use dsec_proto::{Code, Fault, Result, SandboxId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::keys::{digest, sorted};
use crate::{group, main_process, system_options};

pub const MEMORY_MB: RangeInclusive<i64> = 16..=64 << 20;
pub const CPU_CORES: RangeInclusive<f64> = 0.01..=4096.0;
/// The kernel's own most is 2^22.
pub const PIDS: RangeInclusive<i64> = 4..=1 << 22;
pub const MAX_LABELS: usize = 64;

const DEFAULT_DISK_MB: u64 = 10 * 1024;
const MAX_LABEL_BYTES: usize = 1024;
const MAX_ENV_BYTES: usize = 1 << 20;
/// Linux passes no longer variable to a program.
const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;
const MAX_TEXT_BYTES: usize = 4095;
const MAX_PROTECTED_PATHS: usize = 256;
const MAX_PROTECTED_PATH_BYTES: usize = 1024;

/// All that holds for a sandbox's whole life, checked and with the node's defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct SandboxSpec {
    pub backend: Backend,
    pub image: String,
    pub workspace: Option<String>,
    pub toolkits: Option<Vec<String>>,
    pub labels: Vec<Pair>,
    pub memory_limit_mb: u64,
    pub cpu_cores_limit: f64,
    pub pids_limit: u64,
    pub disk_limit_mb: u64,
    pub ttl_running_stop: Duration,
    pub ttl_paused_stop: Duration,
    pub latency_sensitive: bool,
    pub worker: bool,
    /// Of a microVM: root is its guest's real root.
    pub privileged: bool,
    /// Of a container, which has them alone.
    pub gpus: u32,
    /// Each path once, in order, with the strictest protection that it was given.
    pub protected_paths: Vec<ProtectedPath>,
    /// Of a full VM.
    pub boot: Option<Box<Boot>>,
    /// As it was asked for, and from its launch on [as it runs](main_process::resolve).
    pub main: Option<Box<MainProcess>>,
    pub system: Option<Box<SystemOptions>>,
    /// From its launch on: the group that it is, or is in.
    pub group: Option<SandboxId>,
    /// Of a group's infra container.
    pub layout: Option<Box<Group>>,
    /// Its name in its group.
    pub service: Option<String>,
}

/// The options that a sandbox starts with, and that then live on elsewhere.
#[derive(Clone, Debug, Default)]
pub struct Initial {
    /// These three go over its image's own, and are kept with that.
    pub env: Vec<Pair>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    /// A client may replace them.
    pub network_rules: Vec<NetworkRule>,
}

/// What a sandbox gets where its create is silent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub memory_limit_mb: i64,
    pub cpu_cores_limit: f64,
    pub pids_limit: i64,
    /// By default 10 GiB, or a quarter of the scratch disk if that is less.
    pub disk_limit_mb: Option<i64>,
    pub ttl_running_stop: f64,
    pub ttl_paused_stop: f64,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            memory_limit_mb: 4096,
            cpu_cores_limit: 4.0,
            pids_limit: 4096,
            disk_limit_mb: None,
            ttl_running_stop: 3600.0,
            ttl_paused_stop: 3600.0,
        }
    }
}

impl SandboxSpec {
    /// For a node whose scratch disk has `scratch_bytes`. A group's services have been [taken](group::take_services).
    pub fn new(
        request: Create,
        service: Option<String>,
        defaults: Defaults,
        scratch_bytes: u64,
    ) -> Result<(Self, Initial)> {
        let Create {
            backend,
            image,
            workspace,
            toolkits,
            labels,
            memory_limit_mb,
            cpu_cores_limit,
            pids_limit,
            disk_limit_mb,
            ttl_running_stop_s,
            ttl_paused_stop_s,
            latency_sensitive,
            privileged,
            gpus,
            worker,
            protected_paths,
            boot,
            main,
            system,
            layout,
            env,
            user,
            workdir,
            network_rules,
            // These are about the call, and not the sandbox.
            key: _,
            attempt: _,
            is_repeat: _,
            timeout_s: _,
            queue_for_s: _,
            checkpoint: _,
        } = request;
        let scratch_mb = scratch_bytes >> 20;
        let spec = Self {
            memory_limit_mb: within(
                "memory_limit_mb",
                memory_limit_mb.unwrap_or(defaults.memory_limit_mb),
                MEMORY_MB,
            )?
            .cast_unsigned(),
            cpu_cores_limit: within(
                "cpu_cores_limit",
                cpu_cores_limit.unwrap_or(defaults.cpu_cores_limit),
                CPU_CORES,
            )?,
            pids_limit: within("pids_limit", pids_limit.unwrap_or(defaults.pids_limit), PIDS)?
                .cast_unsigned(),
            disk_limit_mb: match disk_limit_mb.or(defaults.disk_limit_mb) {
                Some(size) => within("disk_limit_mb", size, 1..=scratch_mb.cast_signed())?.cast_unsigned(),
                None => DEFAULT_DISK_MB.min(scratch_mb / 4),
            },
            ttl_running_stop: duration(
                "ttl_running_stop",
                ttl_running_stop_s.unwrap_or(defaults.ttl_running_stop),
            )?,
            ttl_paused_stop: duration(
                "ttl_paused_stop",
                ttl_paused_stop_s.unwrap_or(defaults.ttl_paused_stop),
            )?,
            protected_paths: distinct(check_protected_paths(protected_paths.as_deref().unwrap_or_default())?),
            boot: boot.or_else(|| (backend == Backend::FullVm).then(Box::default)),
            backend,
            image,
            workspace,
            toolkits,
            labels,
            latency_sensitive,
            privileged,
            gpus,
            worker,
            main,
            system,
            group: None,
            layout,
            service,
        };
        spec.check_container_options()?;
        within("the number of labels", spec.labels.len(), 0..=MAX_LABELS)?;
        within("the size of a label in bytes", longest(&spec.labels), 0..=MAX_LABEL_BYTES)?;
        for name in spec.workspace.iter().chain(spec.toolkits.iter().flatten()) {
            within("the length of a workspace's or toolkit's name", name.len(), 1..=MAX_TEXT_BYTES)?;
        }
        check_defaults(&env, user.as_deref(), workdir.as_deref())?;
        Ok((spec, Initial { env, user, workdir, network_rules }))
    }

    /// As clients see it, and as the journal keeps it. The caller fills in what is no option.
    pub fn describe(&self) -> SandboxInfo {
        let Self {
            backend,
            image,
            workspace,
            toolkits,
            labels,
            memory_limit_mb,
            cpu_cores_limit,
            pids_limit,
            disk_limit_mb,
            ttl_running_stop,
            ttl_paused_stop,
            latency_sensitive,
            privileged,
            gpus,
            worker,
            protected_paths,
            boot,
            main,
            system,
            group,
            layout,
            service,
        } = self.clone();
        SandboxInfo {
            group: group.map(|id| id.to_string()),
            backend: backend.name(),
            ttl_running_stop_s: ttl_running_stop.as_secs_f64(),
            ttl_paused_stop_s: ttl_paused_stop.as_secs_f64(),
            protected_paths: Some(protected_paths).filter(|paths| !paths.is_empty()),
            image,
            workspace,
            toolkits,
            labels,
            memory_limit_mb,
            cpu_cores_limit,
            pids_limit,
            disk_limit_mb,
            latency_sensitive,
            privileged,
            gpus,
            worker,
            boot,
            main,
            system,
            layout,
            service,
            ..SandboxInfo::default()
        }
    }

    /// From what [`Self::describe`] gave an earlier engine.
    pub fn described_by(info: SandboxInfo) -> Result<Self> {
        Ok(Self {
            backend: Backend::named(&info.backend)?,
            image: info.image,
            workspace: info.workspace,
            toolkits: info.toolkits,
            labels: info.labels,
            memory_limit_mb: info.memory_limit_mb,
            cpu_cores_limit: info.cpu_cores_limit,
            pids_limit: info.pids_limit,
            disk_limit_mb: info.disk_limit_mb,
            ttl_running_stop: duration("ttl_running_stop", info.ttl_running_stop_s)?,
            ttl_paused_stop: duration("ttl_paused_stop", info.ttl_paused_stop_s)?,
            latency_sensitive: info.latency_sensitive,
            worker: info.worker,
            privileged: info.privileged,
            gpus: info.gpus,
            protected_paths: info.protected_paths.unwrap_or_default(),
            boot: info.boot,
            main: info.main,
            system: info.system,
            group: info.group.map(|id| id.parse()).transpose()?,
            layout: info.layout,
            service: info.service,
        })
    }

    /// What a fork of the sandbox gets.
    #[must_use]
    pub fn for_fork(&self) -> Self {
        let Self {
            backend,
            image,
            workspace,
            toolkits,
            labels,
            memory_limit_mb,
            cpu_cores_limit,
            pids_limit,
            disk_limit_mb,
            ttl_running_stop,
            ttl_paused_stop,
            latency_sensitive,
            privileged,
            gpus,
            protected_paths,
            boot,
            main,
            system,
            layout,
            service,
            group: _,
            // A copy of a worker must not command the original's sandboxes.
            worker: _,
        } = self.clone();
        Self {
            backend,
            image,
            workspace,
            toolkits,
            labels,
            memory_limit_mb,
            cpu_cores_limit,
            pids_limit,
            disk_limit_mb,
            ttl_running_stop,
            ttl_paused_stop,
            latency_sensitive,
            privileged,
            gpus,
            protected_paths,
            boot,
            main,
            system,
            layout,
            service,
            group: None,
            worker: false,
        }
    }

    /// How many it counts as against a node's limit of sandboxes. A group's permit stands for all its services.
    pub fn weight(&self) -> u32 {
        match &self.layout {
            Some(group) => group.services.len().try_into().unwrap_or(u32::MAX),
            None => self.service.is_none().into(),
        }
    }

    fn check_container_options(&self) -> Result<()> {
        let has_mounts = self.system.as_ref().is_some_and(|system| system.mounts.is_some());
        if self.backend != Backend::Container && (self.system.is_some() || self.layout.is_some()) {
            return Err(Fault::invalid("only a container takes allow_namespaces, or can be in a group"));
        }
        let is_in_group = self.layout.is_some() || self.service.is_some();
        if within("gpus", self.gpus, 0..=MAX_GPUS)? > 0 && (self.backend != Backend::Container || is_in_group)
        {
            return Err(Fault::invalid("only a container that is in no group can have gpus"));
        }
        if self.privileged && self.backend != Backend::MicroVm {
            return Err(Fault::invalid("only a microVM can be privileged"));
        }
        if self.privileged && !self.protected_paths.is_empty() {
            return Err(Fault::invalid("no path can be protected from the root of a privileged microVM"));
        }
        if self.backend == Backend::FullVm && self.main.is_some() {
            return Err(Fault::invalid("a full VM has no main process"));
        }
        if has_mounts && !self.protected_paths.is_empty() {
            return Err(Fault::invalid("a sandbox that has protected paths takes no mounts"));
        }
        self.main.as_deref().map_or(Ok(()), main_process::check)?;
        self.system
            .as_deref()
            .map_or(Ok(()), |system| system_options::check(system, self.service.is_some()))?;
        self.layout.as_deref().map_or(Ok(()), group::check)
    }

    pub fn cpu_millis(&self) -> u32 {
        cpu_millis(self.cpu_cores_limit)
    }

    /// How many cores it may run on.
    pub fn cores(&self) -> u32 {
        self.cpu_millis().div_ceil(1000)
    }
}

/// Tells a repeat of a keyed create from another create with the same key.
///
/// Digests are stored, so what goes into one must never change. An option that is added later goes in only when it is
/// set. The timeout is left out: a trainer may work it out anew from the time that it has left.
pub fn create_digest(request: &Create) -> Option<Vec<u8>> {
    request.key.as_ref().map(|_| digest(&for_digest(request)))
}

#[deny(unused_variables)]
fn for_digest(request: &Create) -> Value {
    let Create {
        backend,
        image,
        workspace,
        toolkits,
        labels,
        memory_limit_mb,
        cpu_cores_limit,
        pids_limit,
        disk_limit_mb,
        ttl_running_stop_s,
        ttl_paused_stop_s,
        latency_sensitive,
        privileged,
        gpus,
        worker,
        protected_paths,
        boot,
        main,
        system,
        layout,
        env,
        user,
        workdir,
        network_rules,
        key: _,
        attempt: _,
        is_repeat: _,
        timeout_s: _,
        queue_for_s: _,
        checkpoint: _,
    } = request;
    let mut rules: Vec<_> = network_rules.iter().map(|rule| (&rule.target, rule.allow)).collect();
    rules.sort();
    let always = json!([
        [image, workspace, toolkits.as_deref().unwrap_or_default(), user, workdir],
        [sorted(env), sorted(labels), rules],
        [memory_limit_mb, cpu_cores_limit, pids_limit, disk_limit_mb],
        [ttl_running_stop_s, ttl_paused_stop_s, latency_sensitive, worker],
    ]);
    let paths = distinct(protected_paths.as_deref().unwrap_or_default());
    let paths: Vec<_> = paths.iter().map(|wanted| (&wanted.path, wanted.protection.0)).collect();
    let when_set = [
        (!paths.is_empty()).then(|| json!({"protected_paths": paths})),
        (*backend != Backend::Container).then(|| json!({"backend": backend.0})),
        boot.as_deref().map(|Boot { without_agent, uefi, ready_port, ready_text }| {
            json!({"boot": [without_agent, uefi, ready_port, ready_text]})
        }),
        main.as_deref().map(|main| json!({"main": main_process::for_digest(main)})),
        system.as_deref().map(|system| json!({"system": system_options::for_digest(system)})),
        layout.as_deref().map(|layout| json!({"layout": group::for_digest(layout, for_digest)})),
        privileged.then(|| json!({"privileged": true})),
        (*gpus > 0).then(|| json!({"gpus": gpus})),
    ];
    when_set.into_iter().flatten().fold(always, |earlier, option| json!([earlier, option]))
}

/// Checks what a sandbox or an image gives its commands.
pub fn check_defaults(env: &[Pair], user: Option<&str>, workdir: Option<&str>) -> Result<()> {
    check_env(env)?;
    within("the size of env in bytes", env.iter().map(size).sum(), 0..=MAX_ENV_BYTES)?;
    within("the size of a variable in bytes", longest(env), 0..=MAX_VARIABLE_BYTES)?;
    within("the length of the user", user.map_or(1, str::len), 1..=MAX_TEXT_BYTES)?;
    match workdir {
        Some(path) if !path.starts_with('/') || path.contains('\0') || path.len() > MAX_TEXT_BYTES => {
            Err(Fault::invalid(format!(
                "workdir must be an absolute path of at most {MAX_TEXT_BYTES} bytes, not '{path:.64}'"
            )))
        }
        _ => Ok(()),
    }
}

fn check_protected_paths(paths: &[ProtectedPath]) -> Result<&[ProtectedPath]> {
    within("the number of protected_paths", paths.len(), 0..=MAX_PROTECTED_PATHS)?;
    for ProtectedPath { path, protection } in paths {
        if protection.variant_name().is_none() {
            return Err(Fault::new(Code::Unsupported, format!("unknown protection {}", protection.0)));
        }
        within("the length of a path in protected_paths", path.len(), 1..=MAX_PROTECTED_PATH_BYTES)?;
        let climbs = Path::new(path).components().any(|part| part == Component::ParentDir);
        if !path.starts_with('/') || path.contains('\0') || climbs {
            return Err(Fault::invalid(format!(
                "protected_paths must be absolute, with no '..' and no NUL byte, not '{:.256}'",
                path.escape_debug().to_string()
            )));
        }
    }
    Ok(paths)
}

fn distinct(paths: &[ProtectedPath]) -> Vec<ProtectedPath> {
    let mut paths = paths.to_vec();
    paths.sort_by(|a, b| a.path.cmp(&b.path).then(b.protection.cmp(&a.protection)));
    paths.dedup_by(|later, earlier| later.path == earlier.path);
    paths
}

fn size(pair: &Pair) -> usize {
    pair.name.len() + pair.value.len()
}

fn longest(pairs: &[Pair]) -> usize {
    pairs.iter().map(size).max().unwrap_or(0)
}
