//! Forking into namespaces and cgroups.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};

use linux_raw_sys::general::{CLONE_INTO_CGROUP, CLONE_PARENT, SIGCHLD, clone_args};
use rustix::io::FdFlags;
use rustix::process::Pid;

use crate::error::checked;
use crate::namespace::Kinds;
use crate::{Context, Error, Result};

/// How a child differs from its parent.
#[derive(Clone, Copy, Debug)]
pub struct Fork<'a> {
    pub namespaces: Kinds,
    /// The cgroup to be born in, which unlike a move takes no system-wide lock.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// Make it a child of the caller's parent.
    pub sibling: bool,
}

impl Fork<'_> {
    pub const PLAIN: Self = Self { namespaces: Kinds::empty(), cgroup: None, sibling: false };

    pub(crate) fn arguments(self) -> clone_args {
        // SAFETY: zeros ask for nothing, in every field.
        let mut args: clone_args = unsafe { std::mem::zeroed() };
        args.flags = self.namespaces.bits().into();
        if self.sibling {
            args.flags |= u64::from(CLONE_PARENT);
        } else {
            args.exit_signal = SIGCHLD.into();
        }
        if let Some(cgroup) = self.cgroup {
            args.flags |= CLONE_INTO_CGROUP;
            args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();
        }
        args
    }
}

/// Proof that the process has one thread, so that a forked child may run any code.
#[derive(Clone, Copy, Debug)]
pub struct SingleThreaded(PhantomData<*const ()>);

impl SingleThreaded {
    /// # Safety
    /// The process must have no other thread whenever the value is used.
    pub unsafe fn promise() -> Self {
        Self(PhantomData)
    }

    /// Runs `child` in a new process, which exits with the code that it returns.
    pub fn fork(self, how: Fork, child: impl FnOnce(Forked) -> u8) -> io::Result<Pid> {
        let args = how.arguments();
        // SAFETY: no flag shares memory, so this is a fork, and with one thread no lock is copied while held.
        let pid = checked(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) })?;
        if let Some(pid) = Pid::from_raw(pid.try_into().map_err(io::Error::other)?) {
            return Ok(pid);
        }
        let code = catch_unwind(AssertUnwindSafe(|| child(Forked(PhantomData)))).unwrap_or(u8::MAX);
        // SAFETY: ends the child without running the destructors of what it copied from the parent.
        unsafe { libc::_exit(code.into()) }
    }

    /// Forks a child that waits for [`Held::release`] before it runs `set_up`.
    pub fn hold(self, how: Fork, set_up: impl FnOnce(&Forked) -> Result<()>) -> Result<Held> {
        let (ours, theirs) = UnixStream::pair().step("make a socket pair")?;
        let theirs = UnixStream::from(out_of_the_way(theirs).step("make a socket pair")?);
        let child = |forked| {
            // SAFETY: the child never returns to the owner of its copy, and must not keep the peer alive.
            drop(unsafe { OwnedFd::from_raw_fd(ours.as_raw_fd()) });
            if (&theirs).read_exact(&mut [0]).is_err() {
                return 1;
            }
            let Err(error) = set_up(&forked) else { return 0 };
            let _ = write!(&theirs, "{error}");
            1
        };
        Ok(Held { pid: self.fork(how, child).step("create a process")?, socket: ours })
    }
}

/// A child that exits if this is dropped before its release.
#[derive(Debug)]
pub struct Held {
    pub pid: Pid,
    socket: UnixStream,
}

impl Held {
    pub fn release(&self) -> Result<()> {
        (&self.socket).write_all(&[0]).step("start a new process")
    }

    /// Waits until the child has executed a program, exited, or said what failed.
    pub fn outcome(self) -> Result<()> {
        let complaint = io::read_to_string(self.socket).step("hear from a new process")?;
        if complaint.is_empty() { Ok(()) } else { Err(Error::new("set up a process", complaint)) }
    }
}

/// Proof of being in a child that never returns to the code that owns the parent's descriptors.
#[derive(Debug)]
pub struct Forked(PhantomData<*const ()>);

impl Forked {
    /// Makes `fds` the descriptors 0, 1, 2 and so on, and the only ones that stay open across `exec`.
    pub fn renumber(&self, fds: &[BorrowedFd]) -> io::Result<()> {
        let count = RawFd::try_from(fds.len()).map_err(io::Error::other)?;
        // A descriptor that sits where another is to go first moves out of the way.
        let moved =
            fds.iter().map(|fd| (fd.as_raw_fd() < count).then(|| rustix::io::fcntl_dupfd_cloexec(fd, count)));
        let moved = moved.map(Option::transpose).collect::<Result<Vec<_>, _>>()?;
        let fds = fds.iter().zip(&moved).map(|(fd, moved)| moved.as_ref().map_or(*fd, AsFd::as_fd));
        // SAFETY: whatever owned those numbers belongs to the parent's code, which does not run again here.
        unsafe { renumber(fds) }
    }

    /// As [`Self::renumber`], and closes all others. Gives the descriptors under their new numbers.
    pub fn keep_only<const N: usize>(&self, fds: [BorrowedFd; N]) -> io::Result<[File; N]> {
        self.renumber(&fds)?;
        // SAFETY: as in `renumber`, nothing that owns the closed descriptors runs again.
        checked(unsafe { libc::syscall(libc::SYS_close_range, N, u32::MAX, 0) })?;
        let mut numbers = 0..;
        // SAFETY: each number was just filled, and has no other owner in this process.
        Ok(fds.map(|_| unsafe { File::from_raw_fd(numbers.next().unwrap_or_default()) }))
    }
}

/// Each of `fds` must be above all the numbers that they are to get.
///
/// # Safety
/// Nothing may use what had those numbers again.
pub(crate) unsafe fn renumber<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
    let mut count = 0;
    for fd in fds {
        // SAFETY: the caller gives the number up.
        checked(unsafe { libc::dup2(fd.as_raw_fd(), count) })?;
        count += 1;
    }
    // SAFETY: only sets a flag. Whoever started the node may have left it descriptors without one.
    checked(unsafe { libc::syscall(libc::SYS_close_range, count, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) })
        .map(drop)
}

/// Moves `fd` above every number that [`Forked::renumber`] is asked to fill.
pub(crate) fn out_of_the_way(fd: impl AsFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(fd, 32)?)
}

/// Takes the descriptors that [`Forked::renumber`] left for this program after its standard three.
///
/// # Safety
/// Call it once, before the program opens anything.
pub unsafe fn inherited_descriptors() -> Vec<OwnedFd> {
    // SAFETY: sets a flag, or fails at the first number that is not open.
    let open =
        (3..).take_while(|number| unsafe { libc::fcntl(*number, libc::F_SETFD, libc::FD_CLOEXEC) } == 0);
    // SAFETY: each is open, and the caller promises that nothing owns it yet.
    open.map(|number| unsafe { OwnedFd::from_raw_fd(number) }).collect()
}

/// Keeps a process off the caller's core, if there is another. A scheduler that packs work onto few
/// cores would otherwise run the two one after the other.
pub fn move_to_other_cores(pid: Pid) -> Result<()> {
    let mut others = rustix::thread::sched_getaffinity(None).step("choose cores")?;
    others.unset(rustix::thread::sched_getcpu());
    if others.count() == 0 {
        Ok(())
    } else {
        rustix::thread::sched_setaffinity(Some(pid), &others).step("choose cores")
    }
}

pub fn confine_to_cores(pid: Pid, cores: &[usize]) -> Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    rustix::thread::sched_setaffinity(Some(pid), &set).step("choose cores")
}

pub fn close_on_exec(fd: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::fcntl_setfd(fd, FdFlags::CLOEXEC)?)
}

/// The path that this program was started by. Unlike `current_exe`, it has not followed links.
pub fn started_as() -> Result<std::path::PathBuf> {
    // SAFETY: the kernel gives every program this entry, a C string that lasts as long as the process.
    let path = unsafe { CStr::from_ptr(libc::getauxval(libc::AT_EXECFN) as *const libc::c_char) };
    std::path::absolute(OsStr::from_bytes(path.to_bytes())).step("find this program")
}

/// For a process that handles what sandboxes send it, and has no use for the store.
pub fn withhold_store_credentials(command: &mut std::process::Command) {
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
        command.env_remove(name);
    }
}
