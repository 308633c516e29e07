//! The `fncall` table of the node's configuration.

use std::collections::BTreeMap;
use std::time::Duration;

use dsec_proto::Result;
use dsec_proto::message::{cpu_millis, duration};
use dsec_sched::spec::{CPU_CORES, MEMORY_MB, PIDS};
use serde::{Deserialize, Serialize};

use super::Settings;
use super::language::{self, Entry};
use dsec_proto::limits::within;

const MAX_RUNNING: u32 = 4096;
const MAX_QUEUED: u32 = 30_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub max_running: Option<u32>,
    pub max_queued: u32,
    /// How many calls may share one.
    pub max_sharing_a_gpu: u32,
    /// The seconds after which a container that nobody has asked for is removed.
    pub idle_timeout: f64,
    pub defaults: Defaults,
    /// These go over the built-in ones, key by key.
    pub languages: BTreeMap<String, Entry>,
}

/// What a call gets where it is silent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub queue_timeout: f64,
    pub compile_timeout: f64,
    pub run_timeout: f64,
    pub compile_memory_limit_mb: i64,
    pub memory_limit_mb: i64,
    pub cpu_cores_limit: f64,
    pub pids_limit: i64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_running: None,
            max_queued: MAX_QUEUED,
            max_sharing_a_gpu: 4,
            idle_timeout: 60.0,
            defaults: Defaults::default(),
            languages: BTreeMap::new(),
        }
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            queue_timeout: 600.0,
            compile_timeout: 30.0,
            run_timeout: 10.0,
            compile_memory_limit_mb: 2048,
            memory_limit_mb: 1024,
            cpu_cores_limit: 4.0,
            pids_limit: 256,
        }
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        within("fncall.max_running", self.max_running.unwrap_or(1), 1..=MAX_RUNNING)?;
        within("fncall.max_queued", self.max_queued, 0..=MAX_QUEUED)?;
        within("fncall.max_sharing_a_gpu", self.max_sharing_a_gpu, 1..=64)?;
        duration("fncall.idle_timeout", self.idle_timeout)?;
        Limits::new(self.defaults)?;
        language::table(&self.languages).map(drop)
    }

    /// By default a call has at least half a core.
    pub fn permits(&self, cores: usize) -> u32 {
        self.max_running.unwrap_or((2 * cores).try_into().unwrap_or(MAX_RUNNING).min(MAX_RUNNING))
    }

    /// Enough to fill the GPUs while as many others compile, or while all larger calls wait, or one for each core.
    pub fn gpu_permits(&self, cores: usize, gpus: u32) -> u32 {
        let compilers = if gpus > 0 { cores.try_into().unwrap_or(MAX_RUNNING) } else { 0 };
        let small = gpus * self.max_sharing_a_gpu;
        let large: u32 =
            dsec_sched::gpus::large_call_slots(gpus as usize, self.max_sharing_a_gpu as usize).sum();
        (small + large.max(small)).max(compilers).min(MAX_RUNNING)
    }
}

/// A call's limits, checked.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub queue_timeout: Duration,
    pub compile: StepLimits,
    pub run: StepLimits,
    pub cpu_millis: u32,
    pids: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub timeout: Duration,
    pub memory_mb: u64,
}

impl Limits {
    pub fn new(wanted: Defaults) -> Result<Self> {
        let step = |timeout: Result<_>, name, memory_mb| {
            Result::<_>::Ok(StepLimits {
                timeout: timeout?,
                memory_mb: within(name, memory_mb, MEMORY_MB)?.cast_unsigned(),
            })
        };
        let compile_timeout = duration("compile_timeout", wanted.compile_timeout);
        Ok(Self {
            queue_timeout: duration("queue_timeout", wanted.queue_timeout)?,
            compile: step(compile_timeout, "compile_memory_limit_mb", wanted.compile_memory_limit_mb)?,
            run: step(
                duration("the run's timeout", wanted.run_timeout),
                "memory_limit_mb",
                wanted.memory_limit_mb,
            )?,
            cpu_millis: cpu_millis(within("cpu_cores_limit", wanted.cpu_cores_limit, CPU_CORES)?),
            pids: within("pids_limit", wanted.pids_limit, PIDS)?.cast_unsigned(),
        })
    }

    pub fn cores(&self) -> u32 {
        self.cpu_millis.div_ceil(1000)
    }

    pub fn of_cgroup(&self, step: StepLimits, settings: &Settings) -> dsec_container::Limits {
        let cpu_millis = settings.cpu_quota(self.cpu_millis);
        // A trainer waits for it, so sandboxes must not crowd it out.
        dsec_container::Limits {
            memory_bytes: step.memory_mb << 20,
            cpu_millis,
            pids: self.pids,
            is_best_effort: false,
        }
    }
}
