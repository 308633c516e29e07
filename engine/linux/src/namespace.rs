//! Namespaces that exist without a process in them.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::process::{Pid, WaitOptions};
use rustix::thread::{
    LinkNameSpaceType, move_into_link_name_space, move_into_thread_name_spaces, unshare_unsafe,
};

use crate::process::{Fork, SingleThreaded};
use crate::{Context, Result};

pub use rustix::thread::{ThreadNameSpaceType as Kind, UnshareFlags as Kinds};

/// Moves the caller into new namespaces.
pub fn unshare(kinds: Kinds) -> Result<()> {
    // SAFETY: only `FILES` can invalidate another thread's descriptors, and it is left out.
    unsafe { unshare_unsafe(kinds - Kinds::FILES) }.step("create namespaces")
}

/// Gives the user namespace of `pid` ranges of ids, each as its first id inside, its first on the host, and its length.
pub fn map_ids(pid: Pid, ranges: &[[u32; 3]]) -> Result<()> {
    let map: String =
        ranges.iter().map(|[inside, host, count]| format!("{inside} {host} {count}\n")).collect();
    ["uid_map", "gid_map"]
        .iter()
        .try_for_each(|file| fs::write(format!("/proc/{pid}/{file}"), &map))
        .step("map ids")
}

/// Makes namespaces in a process that exits at once. `keep` runs first, outside, and must take hold of
/// those that are to last; `set_up` then runs inside.
pub fn make(
    alone: SingleThreaded,
    kinds: Kinds,
    keep: impl FnOnce(Pid) -> Result<()>,
    set_up: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let child = alone.hold(Fork { namespaces: kinds, ..Fork::PLAIN }, |_| set_up())?;
    let pid = child.pid;
    let released = keep(pid).and_then(|()| child.release());
    let outcome = released.and_then(|()| child.outcome());
    rustix::process::waitpid(Some(pid), WaitOptions::empty()).step("wait for a process")?;
    outcome
}

/// Moves the caller into one namespace of a process. `process` is a pidfd, or else that namespace.
pub fn enter(process: BorrowedFd, kind: Kind) -> Result<()> {
    move_into_thread_name_spaces(process, kind).step("enter a namespace")
}

/// The seconds on the monotonic clock and on that since boot, as `process` sees them.
pub fn clocks_of(process: Pid) -> Result<[f64; 2]> {
    let offsets =
        fs::read_to_string(format!("/proc/{process}/timens_offsets")).step("read a sandbox's clocks")?;
    let mut numbers = offsets.split_whitespace().filter_map(|word| word.parse::<f64>().ok());
    Ok(own_clocks().map(|now| now + numbers.next().unwrap_or(0.0) + numbers.next().unwrap_or(0.0) / 1e9))
}

/// Has those clocks go on from `seconds` in the program that the caller executes next.
pub fn set_clocks_for_exec(seconds: [f64; 2]) -> Result<()> {
    unshare(Kinds::NEWTIME)?;
    let offset = |((name, then), now): ((&str, f64), f64)| {
        format!(
            "{name} {} {:.0}\n",
            (then - now).floor(),
            ((then - now).rem_euclid(1.0) * 1e9).min(999_999_999.0)
        )
    };
    let offsets: String =
        ["monotonic", "boottime"].into_iter().zip(seconds).zip(own_clocks()).map(offset).collect();
    fs::write("/proc/self/timens_offsets", offsets).step("set a sandbox's clocks")
}

fn own_clocks() -> [f64; 2] {
    use rustix::time::{ClockId, clock_gettime};
    [ClockId::Monotonic, ClockId::Boottime]
        .map(clock_gettime)
        .map(|now| now.tv_sec as f64 + now.tv_nsec as f64 / 1e9)
}

#[derive(Debug)]
pub struct MountNamespace(File);

impl MountNamespace {
    pub fn of(pid: Pid) -> Result<Self> {
        File::open(format!("/proc/{pid}/ns/mnt")).map(Self).step("open a mount namespace")
    }

    pub fn own() -> Result<Self> {
        File::open("/proc/self/ns/mnt").map(Self).step("open a mount namespace")
    }

    /// Also moves the caller's root and working directory to the namespace's root.
    pub fn enter(&self) -> Result<()> {
        move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Mount))
            .step("enter a mount namespace")
    }
}

impl AsFd for MountNamespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
