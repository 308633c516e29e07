//! Which of a sandbox's processes are in which of its cgroups, and putting them back there after a restore.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::{Limits, Paths, Tree, make, set, tree};
use crate::{Context, Result};

/// Where CRIU and the processes that it makes are, until each has its place.
const STAGING: &str = "restore";

/// What CRIU itself takes meanwhile, and the agent that it restores.
const OVERHEAD: (u64, u64) = (64 << 20, 64);

/// Each cgroup beneath a sandbox's own, with the numbers that its processes have in the sandbox.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Layout(BTreeMap<PathBuf, Vec<i32>>);

/// A sandbox's cgroups, with room for CRIU.
#[derive(Debug)]
pub struct Restoring {
    paths: Paths,
    agents: PathBuf,
    limits: Limits,
    places: BTreeMap<i32, PathBuf>,
}

impl Tree {
    /// `inside` gives a process's number in the sandbox.
    pub fn layout(&self, name: &str, inside: impl Fn(Pid) -> Option<i32>) -> Result<Layout> {
        let top = self.sandbox(name).unified;
        let (mut layout, mut pending) = (Layout::default(), tree::children(&top)?);
        while let Some(cgroup) = pending.pop() {
            let listed = fs::read_to_string(cgroup.join("cgroup.procs")).step("list a cgroup")?;
            let members = listed.lines().filter_map(|line| inside(Pid::from_raw(line.parse().ok()?)?));
            layout.0.insert(cgroup.strip_prefix(&top).unwrap_or(&cgroup).into(), members.collect());
            pending.extend(tree::children(&cgroup)?);
        }
        Ok(layout)
    }

    /// For a sandbox that has no process.
    pub fn begin_restore(
        &self,
        name: &str,
        layout: &Layout,
        limits: Limits,
        agent_uid: u32,
    ) -> Result<Restoring> {
        let paths = self.sandbox(name);
        tree::children(&paths.unified)?.iter().try_for_each(|stale| tree::remove(stale))?;
        make(&paths.unified.join(STAGING))?;
        let mut places = BTreeMap::new();
        for (cgroup, members) in &layout.0 {
            let cgroup = paths.unified.join(cgroup);
            make(&cgroup)?;
            ["", "cgroup.procs", "cgroup.kill"]
                .iter()
                .try_for_each(|file| chown(cgroup.join(file), Some(agent_uid), None))
                .step("delegate a cgroup")?;
            places.extend(members.iter().map(|member| (*member, cgroup.clone())));
        }
        paths.limit(with_overhead(limits), Some(limits))?;
        Ok(Restoring { paths, agents: self.0.unified.join("agents"), limits, places })
    }
}

impl Paths {
    /// Moves the calling thread into the version 1 cgroups.
    pub fn join_legacy(&self) -> Result<()> {
        self.distinct_legacy().into_iter().try_for_each(|cgroup| set(cgroup, "tasks", 0))
    }
}

impl Restoring {
    /// The version 2 cgroup for a child to be born in, so that the sandbox is charged for the memory that it fills.
    pub fn open_staging(&self) -> Result<File> {
        File::open(self.paths.unified.join(STAGING)).step("open a cgroup")
    }

    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    /// Gives whether it is a command's. The agent and its helpers go outside.
    pub fn place(&self, process: Pid, inside: i32) -> Result<bool> {
        match self.places.get(&inside) {
            Some(cgroup) => set(cgroup, "cgroup.procs", process).map(|()| true),
            None => self.place_outside(process).map(|()| false),
        }
    }

    /// Among the agents, beyond the sandbox's limits and its freezer.
    pub fn place_outside(&self, process: Pid) -> Result<()> {
        let own = Paths::of_this_process()?;
        let mut outside = own.distinct_legacy().into_iter().chain([Path::new(&self.agents)]);
        outside.try_for_each(|cgroup| set(cgroup, "cgroup.procs", process))
    }

    /// Once CRIU has ended.
    pub fn finish(self) -> Result<()> {
        tree::remove(&self.paths.unified.join(STAGING))?;
        self.paths.limit(self.limits, Some(with_overhead(self.limits)))
    }
}

/// A restore is the platform's work, so it is not throttled either.
fn with_overhead(limits: Limits) -> Limits {
    Limits {
        memory_bytes: limits.memory_bytes + OVERHEAD.0,
        pids: limits.pids + OVERHEAD.1,
        cpu_millis: None,
        ..limits
    }
}
