//! Cgroups that serve one function call after another, since making a memory cgroup costs more than a call.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use super::activity::listed_threads;
use super::usage::number;
use super::{Activity, Delegate, Limits, OutOfMemory, Paths, Tree, tree};
use crate::{Context, Result};

#[derive(Debug)]
pub struct Slot {
    paths: Paths,
    limits: Limits,
    counters: Delegate,
    join_files: Vec<File>,
}

/// How often a slot's limits have bitten, since it was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortages {
    pub memory: OutOfMemory,
    pub refused_forks: u64,
}

impl Tree {
    pub fn create_slot(&self, name: &str, limits: Limits) -> Result<Slot> {
        let paths = self.create_sandbox(name, limits, 0)?;
        let accounts = self.slot_accounts(name);
        accounts.iter().try_for_each(fs::create_dir_all).step("create a cgroup in cpuacct")?;
        let join_files = match &paths.legacy {
            Some(_) => paths
                .distinct_legacy()
                .into_iter()
                .chain(accounts.as_deref())
                .map(|path| path.join("tasks"))
                .collect(),
            None => vec![paths.unified.join("cgroup.procs")],
        };
        let join_files = join_files.iter().map(|path| File::options().write(true).open(path));
        Ok(Slot {
            limits,
            counters: Delegate::from_descriptors(paths.open_for_agent()?.into_iter())?,
            join_files: join_files.collect::<Result<_, _>>().step("open a slot's cgroups")?,
            paths,
        })
    }

    pub fn remove_slot(&self, name: &str) -> Result<()> {
        self.remove_sandbox(name).and(self.slot_accounts(name).as_deref().map_or(Ok(()), tree::remove))
    }

    /// On version 1 a call's processes join no cgroup of version 2, since that takes a system-wide lock.
    pub fn slot_activity(&self, name: &str) -> Result<Activity> {
        let Some(legacy) = self.sandbox(name).legacy else { return self.activity(name) };
        let (threads, accounts) = (listed_threads(&legacy.pids, "tasks")?, self.slot_accounts(name));
        let used_ns = number(&accounts.unwrap_or(legacy.cpu), "cpuacct.usage")?;
        Ok(Activity::of(&threads, Duration::from_nanos(used_ns)))
    }

    fn slot_accounts(&self, name: &str) -> Option<PathBuf> {
        Some(self.accounts()?.join(name))
    }
}

impl Slot {
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Gives the change as work to do elsewhere, since lowering the memory limit reclaims.
    /// If that fails, the slot must not be used again.
    pub fn change_limits(&mut self, limits: Limits) -> impl FnOnce() -> Result<()> + Send + use<> {
        let (paths, before) = (self.paths.clone(), std::mem::replace(&mut self.limits, limits));
        move || paths.limit(limits, Some(before))
    }

    /// A process that writes `0` to each is under the limits.
    pub fn join_files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.join_files.iter().map(AsFd::as_fd)
    }

    pub fn shortages(&self) -> Result<Shortages> {
        let refused_forks = self.counters.refused_forks()?;
        Ok(Shortages { memory: self.counters.out_of_memory()?, refused_forks })
    }
}
