//! Breaking into a system call that would otherwise go on for as long as it likes.

use std::time::Duration;

use crate::error::checked;
use crate::{Context, Result};

/// It is ignored by default, and nothing else here sends it.
const SIGNAL: libc::c_int = libc::SIGURG;

/// While this lives, a long system call of the thread that made it fails with `EINTR` after a while.
#[derive(Debug)]
pub(crate) struct Interruptions(libc::timer_t);

impl Interruptions {
    pub(crate) fn every(period: Duration) -> Result<Self> {
        extern "C" fn do_nothing(_: libc::c_int) {}

        let period =
            libc::timespec { tv_sec: period.as_secs().cast_signed(), tv_nsec: period.subsec_nanos().into() };
        let schedule = libc::itimerspec { it_interval: period, it_value: period };
        // SAFETY: zeros are valid for both structures, each pointer is to a live value of the right type,
        // and a handler that does nothing is sound anywhere.
        let start = || unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t;
            checked(libc::sigaction(SIGNAL, &action, std::ptr::null_mut()))?;

            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = libc::gettid();
            let mut timer = std::ptr::null_mut();
            checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
            let timer = Self(timer);
            checked(libc::timer_settime(timer.0, 0, &schedule, std::ptr::null_mut())).map(|_| timer)
        };
        start().step("set a timer")
    }
}

impl Drop for Interruptions {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is deleted only here.
        unsafe { libc::timer_delete(self.0) };
    }
}
