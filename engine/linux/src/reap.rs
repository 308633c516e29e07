//! Children that have ended, with what they used.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions};

use crate::error::checked;

/// What some processes have used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spent {
    pub cpu: Duration,
    /// Of the largest.
    pub max_rss_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Reaped {
    pub pid: Pid,
    pub status: ExitStatus,
    /// With all that it has reaped in turn.
    pub spent: Spent,
}

impl Spent {
    /// For other processes than these.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self { cpu: self.cpu + other.cpu, max_rss_bytes: self.max_rss_bytes.max(other.max_rss_bytes) }
    }
}

/// Waits for any child. It fails if there is none.
pub fn reap(options: WaitOptions) -> io::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: zeros are valid in this structure of integers, and both pointers lead to what the call fills.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (checked(libc::wait4(-1, &raw mut status, options.bits().cast_signed(), &raw mut usage))?, usage)
    };
    let time = |time: libc::timeval| {
        Duration::from_secs(time.tv_sec.cast_unsigned()) + Duration::from_micros(time.tv_usec.cast_unsigned())
    };
    let spent = Spent {
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        max_rss_bytes: usage.ru_maxrss.cast_unsigned() << 10,
    };
    Ok(Pid::from_raw(pid).map(|pid| Reaped { pid, status: ExitStatus::from_raw(status), spent }))
}
