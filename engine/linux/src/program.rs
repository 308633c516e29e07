//! A program that starts in new namespaces, with no copy of its starter's memory.

use std::arch::asm;
use std::convert::Infallible;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general::{CLONE_VFORK, CLONE_VM};
use rustix::fs::{MemfdFlags, Mode, SealFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use crate::credentials::{self, CapabilitySet};
use crate::process::{Fork, SingleThreaded, out_of_the_way, renumber};
use crate::{Context, Result};

/// Each waits for about 150 ms.
const SEAL_TRIES: usize = 40;

/// A static program that lives in memory, and so in nobody's file tree.
#[derive(Debug)]
pub struct Program(OwnedFd);

/// The kernel refuses while any of its own threads holds one of the pages, as reclaim or compaction may for a moment.
fn seal(file: &File) -> rustix::io::Result<()> {
    let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL;
    let mut tries = (0..SEAL_TRIES).map(|_| rustix::fs::fcntl_add_seals(file, seals));
    tries.find(|outcome| *outcome != Err(Errno::BUSY)).unwrap_or(Err(Errno::BUSY))
}

impl Program {
    pub fn load(name: &CStr, image: &[u8]) -> Result<Self> {
        let load = || -> io::Result<OwnedFd> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | MemfdFlags::EXEC;
            let mut file = File::from(rustix::fs::memfd_create(name, flags)?);
            file.write_all(image)?;
            // The kernel lets nobody in a user namespace trace a program that the namespace cannot read.
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o111))?;
            seal(&file)?;
            out_of_the_way(file)
        };
        load().map(Self).step(format_args!("load {name:?} into memory"))
    }

    /// A file that is in memory already, as on an initramfs.
    pub fn open(path: &str) -> Result<Self> {
        // As in `load`, so that nobody can trace it.
        let hidden = rustix::fs::chmod(path, Mode::from_raw_mode(0o111)).map_err(io::Error::from);
        hidden
            .and_then(|()| File::open(path))
            .and_then(out_of_the_way)
            .map(Self)
            .step(format_args!("open {path}"))
    }

    /// Starts it with no arguments but its `name`, no environment, `descriptors` as 0, 1, 2 and so on, and `capabilities`
    /// as [`credentials::prepare_for_agent`] gives them. A process that could not execute it has exited, and is still to
    /// be reaped.
    pub fn start(
        &self,
        _: SingleThreaded,
        how: Fork,
        name: &CStr,
        descriptors: &[BorrowedFd],
        capabilities: CapabilitySet,
    ) -> Result<(Pid, Result<()>)> {
        let is_in_the_way =
            |fd: &BorrowedFd| usize::try_from(fd.as_raw_fd()).is_ok_and(|fd| fd < descriptors.len());
        let moved = descriptors.iter().map(|fd| is_in_the_way(fd).then(|| out_of_the_way(fd)).transpose());
        let moved = moved.collect::<io::Result<Vec<_>>>().step("copy descriptors")?;
        // The child allocates only if it fails, or each start would leak.
        let execute = || {
            credentials::prepare_for_agent(capabilities)?;
            let fds =
                descriptors.iter().zip(&moved).map(|(fd, moved)| moved.as_ref().map_or(*fd, AsFd::as_fd));
            // SAFETY: the child has a table of descriptors of its own, and never returns to their owners.
            unsafe { renumber(fds) }.step("hand descriptors over")?;
            let (argv, environment) = ([name.as_ptr(), std::ptr::null()], [std::ptr::null()]);
            // SAFETY: both arrays hold C strings and end in a null pointer.
            unsafe { libc::fexecve(self.0.as_raw_fd(), argv.as_ptr(), environment.as_ptr()) };
            Err::<Infallible, _>(io::Error::last_os_error()).step(format_args!("execute {name:?}"))
        };
        let mut outcome = Ok(());
        let pid = vfork(how, &mut || outcome = execute().map(drop)).step("create a process")?;
        Ok((pid, outcome))
    }
}

/// Runs `child` in a new process, in our memory, and returns when that has executed a program or ended.
fn vfork(how: Fork, mut child: &mut dyn FnMut()) -> io::Result<Pid> {
    extern "C" fn run(child: &mut &mut dyn FnMut()) -> ! {
        child();
        // SAFETY: ends the child alone, and runs nothing on the way.
        unsafe { libc::_exit(1) }
    }

    let mut args = how.arguments();
    args.flags |= u64::from(CLONE_VM | CLONE_VFORK);
    let outcome: i32;
    // SAFETY: the caller is suspended for as long as the child has its memory, so to both this is a plain call of `run`.
    // The child uses the stack only below the caller's frame, and never returns.
    unsafe {
        asm!(
            "syscall",
            "test eax, eax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {run}",
            "2:",
            run = sym run,
            inlateout("eax") syscalls::Sysno::clone3 as i32 => outcome,
            in("rdi") &raw const args,
            in("rsi") size_of_val(&args),
            in("rdx") &raw mut child,
            out("rcx") _,
            out("r11") _,
        );
    }
    Pid::from_raw(outcome.max(0)).ok_or_else(|| io::Error::from_raw_os_error(-outcome))
}
