//! The `fncall` table of the node's configuration.

use std::collections::BTreeMap;

use dsec_proto::Result;
use dsec_proto::message::duration;
use serde::{Deserialize, Serialize};

use super::language::{self, Entry};
use super::plan;
use crate::sandbox::plan::within;

const MAX_RUNNING: u32 = 4096;
const MAX_QUEUED: u32 = 30_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub max_running: Option<u32>,
    pub max_queued: u32,
    /// The seconds after which a cell that nobody has asked for is removed.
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
        duration("fncall.idle_timeout", self.idle_timeout)?;
        plan::Limits::new(self.defaults)?;
        language::table(&self.languages).map(drop)
    }

    /// Timeouts are in wall time, so by default a call has at least half a core.
    pub fn turns(&self, cores: usize) -> u32 {
        self.max_running.unwrap_or((2 * cores).try_into().unwrap_or(MAX_RUNNING).min(MAX_RUNNING))
    }
}
