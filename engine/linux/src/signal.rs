//! Signals as a descriptor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::process::Signal;

use crate::error::checked;
use crate::{Context, Result};

/// Signals that are read instead of delivered.
#[derive(Debug)]
pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks `signals`, and no others, in the calling thread and in what it starts.
    pub fn capture(signals: &[Signal]) -> Result<Self> {
        let set = set_mask(signals);
        // SAFETY: the set is initialised, and the call only reads it.
        let fd = checked(unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC) });
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd.map(|fd| Self(unsafe { OwnedFd::from_raw_fd(fd) })).step("watch signals")
    }

    /// Waits for the next signal.
    pub fn wait(&self) -> io::Result<Option<Signal>> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut info))?;
        let [a, b, c, d, ..] = info;
        Ok(Signal::from_named_raw(i32::from_ne_bytes([a, b, c, d])))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Signals> for OwnedFd {
    fn from(signals: Signals) -> Self {
        signals.0
    }
}

pub fn unblock_all() {
    set_mask(&[]);
}

/// An ignored or blocked signal stays so across `exec`. Without this, a node that was started under
/// `nohup` would have sandboxes that ignore `SIGHUP`.
pub fn restore_defaults() {
    // The raw call, since glibc refuses the two signals that it keeps for itself. Zeros mean `SIG_DFL`.
    let default = [0_u64; 4];
    for number in 1..=64 {
        // SAFETY: the kernel reads one `sigaction`, of at most four words, which installs no handler.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, number, &raw const default, 0_usize, size_of::<u64>())
        };
    }
    unblock_all();
}

fn set_mask(signals: &[Signal]) -> libc::sigset_t {
    // SAFETY: zeros are an empty set, the numbers are valid signals, and each call gets a valid set.
    unsafe {
        let mut set = std::mem::zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal.as_raw());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &set, std::ptr::null_mut());
        set
    }
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
