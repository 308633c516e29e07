//! A create request, checked and with the node's defaults filled in.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use dsec_image::Image;
use dsec_linux::core_scheduling::{self, Support};
use dsec_proto::message::{Backend, Create, Pair, check_env, duration};
use dsec_proto::{Code, Fault, Result};

use crate::config::Defaults;

pub use dsec_proto::message::cpu_millis;

const DEFAULT_DISK_MB: u64 = 10 * 1024;

pub const MEMORY_MB: RangeInclusive<i64> = 16..=64 << 20;
pub const CPU_CORES: RangeInclusive<f64> = 0.01..=4096.0;
/// The kernel's own most is 2^22.
pub const PIDS: RangeInclusive<i64> = 4..=1 << 22;

pub const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 1024;
const MAX_ENV_BYTES: usize = 1 << 20;
/// Linux passes no longer variable to a program.
const MAX_VARIABLE_BYTES: usize = 128 * 1024 - 2;
const MAX_TEXT_BYTES: usize = 4095;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory_mb: u64,
    pub cpu_cores: f64,
    pub pids: u64,
    pub disk_mb: u64,
    pub time_to_live: Duration,
    pub time_to_live_paused: Duration,
}

#[derive(Debug)]
pub struct Plan {
    pub request: Create,
    pub timeout: Duration,
    pub limits: Limits,
}

impl Plan {
    pub fn new(request: Create, defaults: Defaults, scratch_bytes: u64) -> Result<Self> {
        match request.backend {
            Backend::MicroVm if request.worker => return Err(Fault::invalid("a microVM cannot be a worker")),
            Backend::FullVm => crate::fullvm::check(&request)?,
            _ if request.boot.is_some() => return Err(Fault::invalid("only a full VM boots a disk")),
            Backend::Container | Backend::MicroVm => {}
            other => return Err(Fault::new(Code::Unsupported, format!("unknown backend {}", other.0))),
        }
        let wanted = Defaults {
            memory_limit_mb: request.memory_limit_mb.unwrap_or(defaults.memory_limit_mb),
            cpu_cores_limit: request.cpu_cores_limit.unwrap_or(defaults.cpu_cores_limit),
            pids_limit: request.pids_limit.unwrap_or(defaults.pids_limit),
            disk_limit_mb: request.disk_limit_mb.or(defaults.disk_limit_mb),
            ttl_running_stop: request.ttl_running_stop_s.unwrap_or(defaults.ttl_running_stop),
            ttl_paused_stop: request.ttl_paused_stop_s.unwrap_or(defaults.ttl_paused_stop),
        };
        let limits = check_limits(wanted, scratch_bytes)?;
        let timeout = request.timeout()?;

        within("the number of labels", request.labels.len(), 0..=MAX_LABELS)?;
        within(
            "the size of a label in bytes",
            request.labels.iter().map(size).max().unwrap_or(0),
            0..=MAX_LABEL_BYTES,
        )?;
        for name in request.workspace.iter().chain(request.toolkits.iter().flatten()) {
            within("the length of a workspace's or toolkit's name", name.len(), 1..=MAX_TEXT_BYTES)?;
        }
        super::protection::check(request.protected_paths.as_deref().unwrap_or_default())?;
        check_defaults(&request.env, request.user.as_deref(), request.workdir.as_deref())?;
        Ok(Self { request, timeout, limits })
    }

    /// The image with the defaults of the sandbox's commands: the request's over its own.
    pub fn customize(&self, image: &Image) -> Image {
        let Create { env, workdir, user, .. } = &self.request;
        let mut image = image.clone();
        let config = &mut image.config;
        let given: HashSet<_> = env.iter().map(|pair| pair.name.as_str()).collect();
        config.env.retain(|variable| variable.split_once('=').is_some_and(|(name, _)| !given.contains(name)));
        config.env.extend(env.iter().map(|pair| format!("{}={}", pair.name, pair.value)));
        config.workdir = workdir.clone().or(config.workdir.take());
        config.user = user.clone().or(config.user.take());
        image
    }

    pub fn warnings(&self) -> Vec<String> {
        let cores = "latency_sensitive: this kernel has no core scheduling, so other work may run on the second hardware thread of the sandbox's cores";
        let shares_cores = self.request.latency_sensitive && core_scheduling::support() == Support::Absent;
        shares_cores.then(|| cores.into()).into_iter().collect()
    }
}

pub fn check_limits(wanted: Defaults, scratch_bytes: u64) -> Result<Limits> {
    let scratch_mb = scratch_bytes >> 20;
    let disk_mb = wanted
        .disk_limit_mb
        .map(|size| within("disk_limit_mb", size, 1..=scratch_mb.cast_signed()))
        .transpose()?;
    Ok(Limits {
        memory_mb: within("memory_limit_mb", wanted.memory_limit_mb, MEMORY_MB)?.cast_unsigned(),
        cpu_cores: within("cpu_cores_limit", wanted.cpu_cores_limit, CPU_CORES)?,
        pids: within("pids_limit", wanted.pids_limit, PIDS)?.cast_unsigned(),
        disk_mb: disk_mb.map_or(DEFAULT_DISK_MB.min(scratch_mb / 4), i64::cast_unsigned),
        time_to_live: duration("ttl_running_stop", wanted.ttl_running_stop)?,
        time_to_live_paused: duration("ttl_paused_stop", wanted.ttl_paused_stop)?,
    })
}

fn size(pair: &Pair) -> usize {
    pair.name.len() + pair.value.len()
}

/// Checks what a sandbox or an image gives its commands.
pub fn check_defaults(env: &[Pair], user: Option<&str>, workdir: Option<&str>) -> Result<()> {
    check_env(env)?;
    within("the size of env in bytes", env.iter().map(size).sum(), 0..=MAX_ENV_BYTES)?;
    within(
        "the size of a variable in bytes",
        env.iter().map(size).max().unwrap_or(0),
        0..=MAX_VARIABLE_BYTES,
    )?;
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

pub fn within<T: PartialOrd + Display>(what: &str, value: T, range: RangeInclusive<T>) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Fault::invalid(format!("{what} must be from {} to {}, not {value}", range.start(), range.end())))
}
