//! One sandbox's cgroups and limits.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};

use super::{Paths, Tree, make, set, tree};
use crate::{Context, Result};

const CPU_PERIOD_US: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Limits {
    pub memory_bytes: u64,
    /// Thousandths of a core, or `None` for all that the node has.
    pub cpu_millis: Option<u64>,
    pub pids: u64,
    /// It gets the CPU only when nothing else of the node wants it.
    pub is_best_effort: bool,
}

impl Tree {
    /// Makes a sandbox's cgroups. The agent, running as `agent_uid`, may make cgroups beneath them but
    /// cannot change the limits.
    pub fn create_sandbox(&self, name: &str, limits: Limits, agent_uid: u32) -> Result<Paths> {
        let paths = self.sandbox(name);
        paths.distinct_legacy().into_iter().chain([&*paths.unified]).try_for_each(make)?;
        std::os::unix::fs::chown(&paths.unified, Some(agent_uid), None).step("delegate a cgroup")?;

        paths.forbid_swap()?;
        paths.limit(limits, None)?;
        Ok(paths)
    }

    /// Removes whatever exists of a sandbox's cgroups. Its processes must have been killed.
    pub fn remove_sandbox(&self, name: &str) -> Result<()> {
        let paths = self.sandbox(name);
        // An agent's first command has this one. Removing it unseen spares most stops a failure and a listing.
        let _ = std::fs::remove_dir(paths.unified.join("1"));
        paths.distinct_legacy().into_iter().chain([&*paths.unified]).try_for_each(tree::remove)
    }

    /// Does not wait for its processes to end, and does nothing if it has no cgroups.
    pub fn kill_sandbox(&self, name: &str) -> Result<()> {
        match set(&self.sandbox(name).unified, "cgroup.kill", 1) {
            Err(error) if error.errno() == Some(rustix::io::Errno::NOENT) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn sandbox(&self, name: &str) -> Paths {
        self.0.join(Path::new("sandboxes").join(name), name)
    }
}

impl Paths {
    /// Writes those of `limits` that differ from `before`. On version 1, a memory limit below what is
    /// held fails with `EBUSY`.
    pub(super) fn limit(&self, limits: Limits, before: Option<Limits>) -> Result<()> {
        let quota_us = limits.cpu_millis.map(|millis| (millis * CPU_PERIOD_US / 1000).to_string());
        let (memory, cpu, pids) = match &self.legacy {
            Some(legacy) => (
                (&legacy.memory, "memory.limit_in_bytes"),
                (&legacy.cpu, "cpu.cfs_quota_us", "-1"),
                &legacy.pids,
            ),
            None => ((&self.unified, "memory.max"), (&self.unified, "cpu.max", "max"), &self.unified),
        };
        if before.is_none_or(|before| before.memory_bytes != limits.memory_bytes) {
            set(memory.0, memory.1, limits.memory_bytes)?;
        }
        if before.and_then(|before| before.cpu_millis) != limits.cpu_millis {
            set(cpu.0, cpu.1, quota_us.as_deref().unwrap_or(cpu.2))?;
        }
        if before.is_some_and(|before| before.is_best_effort) != limits.is_best_effort {
            set(cpu.0, "cpu.idle", u8::from(limits.is_best_effort))?;
        }
        if before.is_none_or(|before| before.pids != limits.pids) {
            set(pids, "pids.max", limits.pids)?;
        }
        Ok(())
    }

    /// Opens what an agent needs of these cgroups, in the order that [`Delegate`](super::Delegate) takes it.
    pub fn open_for_agent(&self) -> Result<Vec<OwnedFd>> {
        let mut files = vec![File::open(&self.unified)];
        if let Some(legacy) = &self.legacy {
            let (control, all) = count_shortages(&legacy.memory)?;
            let (_, shared) = count_shortages(legacy.memory.parent().unwrap_or(&legacy.memory))?;
            files.extend([Ok(control), Ok(all), Ok(shared), File::open(legacy.pids.join("pids.events"))]);
            let tasks = self.distinct_legacy().into_iter().map(|cgroup| cgroup.join("tasks"));
            files.extend(tasks.map(|path| File::options().write(true).open(path)));
        } else {
            files.push(File::open(self.unified.join("memory.events")));
        }
        files.into_iter().map(|file| file.map(OwnedFd::from).step("open a sandbox's cgroups")).collect()
    }
}

/// Version 1 does not count a cgroup's shortages of memory, but it tells an eventfd of them, and of all those above it.
/// Gives `memory.oom_control` and the eventfd.
fn count_shortages(cgroup: &Path) -> Result<(File, File)> {
    let control = File::open(cgroup.join("memory.oom_control")).step("open memory.oom_control")?;
    let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).step("make an eventfd")?;
    set(cgroup, "cgroup.event_control", format_args!("{} {}", counter.as_raw_fd(), control.as_raw_fd()))?;
    Ok((control, counter.into()))
}
