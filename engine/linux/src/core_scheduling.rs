//! Keeping other work off the second hardware thread of a core.

use std::io;

use rustix::process::Pid;

use crate::error::checked;
use crate::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    Present,
    /// Each core has one hardware thread.
    Needless,
    Absent,
}

pub fn support() -> Support {
    let mut cookie = 0_u64;
    match control(libc::PR_SCHED_CORE_GET, 0, libc::PR_SCHED_CORE_SCOPE_THREAD, Some(&mut cookie)) {
        Ok(()) => Support::Present,
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Support::Needless,
        Err(_) => Support::Absent,
    }
}

/// From now on, the process and all that it starts share a core only with each other.
pub fn give_own_cookie(pid: Pid) -> Result<()> {
    control(libc::PR_SCHED_CORE_CREATE, pid.as_raw_pid(), libc::PR_SCHED_CORE_SCOPE_THREAD_GROUP, None)
        .step("make a core-scheduling cookie")
}

fn control(command: i32, pid: i32, scope: i32, cookie: Option<&mut u64>) -> io::Result<()> {
    let cookie = cookie.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    let [command, pid, scope] = [command, pid, scope].map(libc::c_long::from);
    // SAFETY: the kernel writes at most one `u64`, and only where it is given a place for it.
    checked(unsafe { libc::prctl(libc::PR_SCHED_CORE, command, pid, scope, cookie) }).map(drop)
}
