//! How much memory a node has left, on its host and within the cgroups that it was started in.

use std::path::Path;

use super::Tree;
use super::usage::{field, number, read};
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total_bytes: u64,
    /// What is free, and the cached files that could be dropped.
    pub available_bytes: u64,
    pub free_bytes: u64,
    /// The share of the last ten seconds in which some sandbox waited for memory. 0 if the kernel does not say.
    pub stall: f64,
}

/// What a cgroup version calls its figures.
struct Names {
    limits: &'static [&'static str],
    usage: &'static str,
    files: [&'static str; 2],
    dirty: &'static str,
}

const LEGACY: Names = Names {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    files: ["total_active_file ", "total_inactive_file "],
    dirty: "total_dirty ",
};

const UNIFIED: Names = Names {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    files: ["active_file ", "inactive_file "],
    dirty: "file_dirty ",
};

impl Tree {
    /// Each figure is the tightest. It costs the same however many sandboxes there are.
    pub fn measure_memory(&self) -> Result<Memory> {
        let host = read(Path::new("/proc"), "meminfo")?;
        let bytes = |name| field(&host, name).map(|kilobytes| kilobytes << 10);
        let mut memory = Memory {
            total_bytes: bytes("MemTotal:")?,
            available_bytes: bytes("MemAvailable:")?,
            free_bytes: bytes("MemFree:")?,
            stall: stall(&self.0.unified).unwrap_or(0.0),
        };
        let (own, names) =
            self.0.legacy.as_ref().map_or((&self.0.unified, UNIFIED), |legacy| (&legacy.memory, LEGACY));
        let host_bytes = memory.total_bytes;
        for cgroup in own.ancestors().skip(1) {
            // The hierarchy ends where the files do.
            let Some(limit) = names.limits.iter().filter_map(|file| number(cgroup, file).ok()).min() else {
                break;
            };
            if limit < host_bytes {
                memory.tighten(cgroup, limit, &names)?;
            }
        }
        Ok(memory)
    }
}

impl Memory {
    fn tighten(&mut self, cgroup: &Path, limit: u64, names: &Names) -> Result<()> {
        let (free, stat) = (limit.saturating_sub(number(cgroup, names.usage)?), read(cgroup, "memory.stat")?);
        let files = field(&stat, names.files[0])? + field(&stat, names.files[1])?;
        let clean = files.saturating_sub(field(&stat, names.dirty)?);
        self.total_bytes = self.total_bytes.min(limit);
        self.available_bytes = self.available_bytes.min(free + clean);
        self.free_bytes = self.free_bytes.min(free);
        Ok(())
    }
}

fn stall(cgroup: &Path) -> Option<f64> {
    let text = read(cgroup, "memory.pressure").ok()?;
    let percent: f64 = text.strip_prefix("some avg10=")?.split(' ').next()?.parse().ok()?;
    Some(percent / 100.0)
}
