//! What a cgroup's threads are doing at one moment. It needs no pressure figures, which some kernels turn off.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::usage::{field, read};
use super::{Tree, tree};
use crate::Result;
use crate::thread::{State, Status};

#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// Since the cgroup was made, with that of threads which have ended.
    pub cpu_used: Duration,
    /// How many cores its runnable threads could keep busy.
    pub cores_wanted: u32,
    /// Each with whether it is blocked by something outside the cgroup, as far as can be told.
    pub threads: Vec<(i32, bool)>,
}

/// Where a thread of the host belongs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The sandbox, fork server or slot of this name.
    Sandbox(String),
    /// It is an agent, or else its parent is.
    Agent([Option<Pid>; 2]),
    /// One of the node's own processes.
    Node,
    /// The thread has ended.
    Gone,
    /// It is one of the kernel's workers, which act for anyone.
    Unknown,
}

impl Tree {
    /// It takes some microseconds for each thread.
    pub fn activity(&self, name: &str) -> Result<Activity> {
        let cgroup = self.sandbox(name).unified;
        let threads = threads_beneath(&cgroup)?;
        Ok(Activity::of(&threads, Duration::from_micros(field(&read(&cgroup, "cpu.stat")?, "usage_usec ")?)))
    }

    pub fn owner(&self, thread: Pid) -> Owner {
        let cgroups = match fs::read_to_string(format!("/proc/{thread}/cgroup")) {
            Err(_) if test_kill_process(thread) == Err(Errno::SRCH) => return Owner::Gone,
            read => read.unwrap_or_default(),
        };
        let path = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
        let own = self.0.unified.file_name().and_then(|name| name.to_str());
        let mut below = path.split('/').skip_while(|part| Some(*part) != own).skip(1);
        match (below.next(), below.next()) {
            (Some("sandboxes"), Some(name)) => Owner::Sandbox(name.to_owned()),
            (Some("agents"), _) => match Status::of(thread) {
                Some(status) => Owner::Agent([Some(thread), status.parent()]),
                None => Owner::Gone,
            },
            (Some("node"), _) => Owner::Node,
            _ => Owner::Unknown,
        }
    }
}

impl Activity {
    pub(super) fn of(threads: &[Pid], cpu_used: Duration) -> Self {
        let states: Vec<_> =
            threads.iter().filter_map(|thread| Some((*thread, Status::of(*thread)?.state()))).collect();
        let runnable = states.iter().filter(|(_, state)| *state == State::Runnable);
        let is_held = |thread, state| state == State::Blocked && !awaits_own_child(thread);
        Self {
            cpu_used,
            cores_wanted: cores_for(runnable.map(|(thread, _)| *thread)),
            threads: states
                .iter()
                .map(|&(thread, state)| (thread.as_raw_pid(), is_held(thread, state)))
                .collect(),
        }
    }

    /// Of all the other processes that the caller can see, with no figure for the CPU.
    pub fn of_others() -> Self {
        let numbered = |folder: String| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        };
        let others = numbered("/proc".into()).filter(|process| *process != getpid());
        let threads: Vec<_> = others.flat_map(|process| numbered(format!("/proc/{process}/task"))).collect();
        Self::of(&threads, Duration::ZERO)
    }
}

pub(super) fn listed_threads(cgroup: &Path, file: &str) -> Result<Vec<Pid>> {
    Ok(read(cgroup, file)?.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
}

pub(super) fn threads_beneath(cgroup: &Path) -> Result<Vec<Pid>> {
    let mut threads = listed_threads(cgroup, "cgroup.threads")?;
    // Only an empty one can be removed meanwhile.
    threads.extend(tree::children(cgroup)?.iter().flat_map(|child| threads_beneath(child)).flatten());
    Ok(threads)
}

/// The parent of a `vfork` is blocked for as long as its child likes.
fn awaits_own_child(thread: Pid) -> bool {
    fs::read_to_string(format!("/proc/{thread}/wchan"))
        .is_ok_and(|function| function.starts_with("kernel_clone") || function.contains("vfork"))
}

/// Threads that have pinned themselves to one core wait for each other, and not for the platform.
fn cores_for(runnable: impl Iterator<Item = Pid>) -> u32 {
    let mut allowed: Vec<_> = runnable.filter_map(|thread| sched_getaffinity(Some(thread)).ok()).collect();
    allowed.sort_by_key(CpuSet::count);
    let mut taken = CpuSet::new();
    for cores in allowed {
        if let Some(core) = (0..CpuSet::MAX_CPU).find(|core| cores.is_set(*core) && !taken.is_set(*core)) {
            taken.set(core);
        }
    }
    taken.count()
}
