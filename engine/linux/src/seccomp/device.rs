//! A `mknod` of a device that waits for the listener.
//!
//! The kernel makes none in a user namespace. Archives and installers need only the name to be taken, so it gets a
//! file that leads to no device: an empty one for the null device, and for any other one that cannot be opened.

use std::ffi::CStr;
use std::fs::File;
use std::os::unix::fs::FileExt;

use libc::seccomp_notif;
use rustix::fs::{FileType, Mode, OFlags, makedev};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::credentials::{self, CapabilitySet};
use crate::mount::enter_root;
use crate::thread::Status;

#[derive(Debug)]
pub struct Device {
    pub(super) id: u64,
    thread: Option<Pid>,
    folder: i32,
    path_address: u64,
    mode: u32,
    number: u32,
}

impl Device {
    /// `is_at` says that the call is `mknodat`.
    pub(super) fn of(&seccomp_notif { id, pid, data, .. }: &seccomp_notif, is_at: bool) -> Self {
        let (arguments, low) = (&data.args[usize::from(is_at)..], |word: u64| (word & 0xffff_ffff) as u32);
        Self {
            id,
            thread: Pid::from_raw(pid.cast_signed()),
            folder: if is_at { low(data.args[0]).cast_signed() } else { libc::AT_FDCWD },
            path_address: arguments[0],
            mode: low(arguments[1]),
            number: low(arguments[2]),
        }
    }

    /// Runs in a process of its own, which takes the caller's root and rights.
    pub fn make_substitute(&self) -> Result<(), Errno> {
        let thread = self.thread.ok_or(Errno::SRCH)?;
        let caller = Status::of(thread)
            .filter(|caller| caller.is_root_with(CapabilitySet::MKNOD))
            .ok_or(Errno::PERM)?;
        let mut buffer = [0; libc::PATH_MAX as usize];
        let read = File::open(format!("/proc/{thread}/mem"))
            .and_then(|it| it.read_at(&mut buffer, self.path_address));
        let path =
            CStr::from_bytes_until_nul(&buffer[..read.or(Err(Errno::FAULT))?]).or(Err(Errno::NAMETOOLONG))?;

        let open =
            |name: &str| rustix::fs::open(format!("/proc/{thread}/{name}"), OFlags::PATH, Mode::empty());
        let start = match self.folder {
            number if number != libc::AT_FDCWD && !path.to_bytes().starts_with(b"/") => {
                open(&format!("fd/{number}"))
            }
            _ => open("cwd"),
        };
        let start = start.or(Err(Errno::BADF))?;
        enter_root(open("root")?)
            .and_then(|()| {
                credentials::become_user(0, caller.group().unwrap_or(0), &[], CapabilitySet::empty())
            })
            .or(Err(Errno::PERM))?;
        rustix::process::umask(Mode::from_raw_mode(caller.umask().unwrap_or(0o022)));
        let is_null =
            FileType::from_raw_mode(self.mode).is_char_device() && makedev(1, 3) == u64::from(self.number);
        let kind = if is_null { FileType::RegularFile } else { FileType::Socket };
        rustix::fs::mknodat(start, path, kind, Mode::from_raw_mode(self.mode), 0)
    }
}
