//! A large `fallocate` that waits for the listener.

use std::os::fd::{AsRawFd, RawFd};

use libc::seccomp_notif;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::ARCH_I386;
use crate::error::checked;
use crate::thread::Status;

/// A smaller one fails only on a disk that is plainly full.
pub(super) const LARGE_BYTES: u32 = 8 << 20;

/// In the first argument that the call does not use. A program that copies it only goes unheard.
pub(super) const OWN_CALL: u32 = u32::from_le_bytes(*b"dsec");

#[derive(Debug)]
pub struct Allocation {
    pub(super) id: u64,
    thread: Option<Pid>,
    descriptor: RawFd,
    offset_bytes: u64,
    pub length_bytes: u64,
}

impl Allocation {
    pub(super) fn of(&seccomp_notif { id, pid, data, .. }: &seccomp_notif) -> Self {
        let join = |low: usize| data.args[low] & 0xffff_ffff | data.args[low + 1] << 32;
        let (offset_bytes, length_bytes) =
            if data.arch == ARCH_I386 { (join(2), join(4)) } else { (data.args[2], data.args[3]) };
        let descriptor = (data.args[0] & 0xffff_ffff).try_into().unwrap_or(-1);
        Self { id, thread: Pid::from_raw(pid.cast_signed()), descriptor, offset_bytes, length_bytes }
    }

    /// Takes the blocks that the call will need, if its file is on an overlay. The file's size and content stay.
    pub fn reserve(&self) -> Result<(), Errno> {
        let process =
            self.thread.and_then(Status::of).and_then(|status| status.process()).ok_or(Errno::SRCH)?;
        let file = pidfd_getfd(
            pidfd_open(process, PidfdFlags::empty())?,
            self.descriptor,
            PidfdGetfdFlags::empty(),
        )?;
        // One in memory has a limit of its own, with the same error.
        if rustix::fs::fstatfs(&file)?.f_type != libc::OVERLAYFS_SUPER_MAGIC {
            return Ok(());
        }
        let Self { offset_bytes, length_bytes, .. } = *self;
        let (file, mode) = (file.as_raw_fd(), libc::FALLOC_FL_KEEP_SIZE);
        // SAFETY: the call takes numbers, and touches no memory.
        checked(unsafe {
            libc::syscall(libc::SYS_fallocate, file, mode, offset_bytes, length_bytes, OWN_CALL)
        })
        .map(drop)
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}
