//! A child that borrows its parent's memory until it executes a program, which saves copying and freeing that memory.
//!
//! ```text
//! the caller ──clone──▶ a thread ──vfork──▶ the child ──▶ its program
//!  goes on              waits, and then ends
//! ```
//!
//! Only a `vfork` keeps the kernel from choosing such a child when memory runs out, which would kill its parent too.
//! But `vfork` blocks for as long as the child is stopped, throttled or waiting for a file, so a thread does it.

use std::arch::asm;
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::{fmt, io, ptr};

use arrayvec::ArrayVec;
use linux_raw_sys::general::{
    CLONE_CHILD_CLEARTID, CLONE_FILES, CLONE_INTO_CGROUP, CLONE_PARENT_SETTID, CLONE_SIGHAND, CLONE_THREAD,
    CLONE_VFORK, CLONE_VM, SIGCHLD, clone_args,
};
use rustix::io::Errno;
use rustix::process::{Pid, getpgid, getpgrp};
use syscalls::{Sysno, syscall};

/// It has no guard page.
pub const STACK_BYTES: usize = 64 << 10;

/// For [`Borrower::execute`].
pub const MAX_WORDS: usize = 255;

pub struct Spawn {
    shared: Rc<Shared>,
    thread: Pid,
}

struct Shared {
    args: UnsafeCell<clone_args>,
    /// The child's pid, or an error number below zero. The kernel writes the pid before the child runs.
    child: AtomicI32,
    /// The kernel clears it as the thread ends.
    has_thread: AtomicI32,
    is_cancelled: AtomicBool,
    has_declined: AtomicBool,
    work: Box<dyn Fn(&Borrower)>,
    stack: Box<[MaybeUninit<UnsafeCell<u128>>]>,
}

impl Spawn {
    /// The child is born in `cgroup`, with the descriptors that the caller has now. If `work` returns, the child has
    /// declined, and exits. If there can be no child, the caller gets a `SIGCHLD` all the same.
    ///
    /// # Safety
    /// `work` runs beside the caller, and may be killed at any point. It must not allocate, lock, panic, set `errno`,
    /// use a thread-local, read what the caller changes, or need over half of [`STACK_BYTES`]. The caller must have no
    /// signal handlers.
    pub unsafe fn start(cgroup: BorrowedFd, work: impl Fn(&Borrower) + 'static) -> io::Result<Self> {
        let shared = Rc::new(Shared {
            // SAFETY: zeros ask for nothing, in every field.
            args: unsafe { std::mem::zeroed() },
            child: 0.into(),
            has_thread: 1.into(),
            is_cancelled: false.into(),
            has_declined: false.into(),
            work: Box::new(work),
            stack: Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()),
        });
        // SAFETY: nothing else has the address yet.
        let args = unsafe { &mut *shared.args.get() };
        // With one table of descriptors, what the child closes is not held open by the thread.
        args.flags =
            u64::from(CLONE_VM | CLONE_VFORK | CLONE_FILES | CLONE_PARENT_SETTID) | CLONE_INTO_CGROUP;
        args.exit_signal = SIGCHLD.into();
        args.parent_tid = shared.child.as_ptr().expose_provenance() as u64;
        args.cgroup = cgroup.as_raw_fd().cast_unsigned().into();

        let outcome: i32;
        // SAFETY: for the caller this is one system call. The thread has no TLS, so it runs only these lines, and it
        // leaves its stack to the child. `Drop` keeps all that the two use until the thread has ended.
        unsafe {
            asm!(
                "syscall",
                "test eax, eax",
                "jnz 4f",
                // The thread.
                "mov eax, {clone3}",
                "mov rdi, r12",
                "mov esi, {args_bytes}",
                "syscall",
                "test eax, eax",
                "jz 3f",
                "jns 2f",
                "mov [r13], eax",
                // By its own number, since a sandbox's filter holds up a signal to process 1.
                "mov eax, {gettid}",
                "syscall",
                "mov edi, eax",
                "mov esi, {sigchld}",
                "mov eax, {kill}",
                "syscall",
                "2:",
                "mov eax, {exit}",
                "xor edi, edi",
                "syscall",
                // The child.
                "3:",
                "mov rdi, r14",
                "call {run}",
                "4:",
                clone3 = const libc::SYS_clone3,
                gettid = const libc::SYS_gettid,
                kill = const libc::SYS_kill,
                exit = const libc::SYS_exit,
                sigchld = const SIGCHLD,
                args_bytes = const size_of::<clone_args>(),
                run = sym run,
                inlateout("eax") Sysno::clone as i32 => outcome,
                in("rdi") u64::from(CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_CHILD_CLEARTID),
                in("rsi") shared.stack.as_ptr_range().end,
                in("r10") shared.has_thread.as_ptr(),
                in("r12") shared.args.get(),
                in("r13") shared.child.as_ptr(),
                in("r14") Rc::as_ptr(&shared),
                out("rcx") _,
                out("r11") _,
            );
        }
        let thread = Pid::from_raw(outcome.max(0)).ok_or_else(|| io::Error::from_raw_os_error(-outcome))?;
        Ok(Self { shared, thread })
    }

    /// `None` until the thread has tried.
    pub fn child(&self) -> Option<Result<Pid, Errno>> {
        match self.shared.child.load(SeqCst) {
            number if number < 0 => Some(Err(Errno::from_raw_os_error(-number))),
            number => Pid::from_raw(number).map(Ok),
        }
    }

    /// Whether the thread has gone, so that the memory is the caller's alone, and the child its own.
    pub fn is_over(&self) -> bool {
        // The kernel clears the word a moment before it hands the child on. By then the number may be another's.
        self.shared.has_thread.load(SeqCst) == 0 && getpgid(Some(self.thread)) != Ok(getpgrp())
    }

    /// Whether it is certain that no program will be executed, for another reason than a kill.
    pub fn has_declined(&self) -> bool {
        self.shared.has_declined.load(SeqCst) || matches!(self.child(), Some(Err(_)))
    }

    /// A child that is not in its cgroup by now will exit as soon as it is.
    pub fn cancel(&self) {
        self.shared.is_cancelled.store(true, SeqCst);
    }
}

impl Drop for Spawn {
    fn drop(&mut self) {
        if self.shared.has_thread.load(SeqCst) != 0 {
            std::mem::forget(self.shared.clone());
        }
    }
}

impl fmt::Debug for Spawn {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Spawn").field(&self.child()).finish()
    }
}

extern "C" fn run(shared: &Shared) -> ! {
    if !shared.is_cancelled.load(SeqCst) {
        (shared.work)(&Borrower(()));
        shared.has_declined.store(true, SeqCst);
    }
    // SAFETY: ends the child alone, and runs nothing on the way.
    unsafe { libc::_exit(u8::MAX.into()) }
}

/// Proof of being such a child. Its methods keep the rules of [`Spawn::start`].
#[derive(Debug)]
pub struct Borrower(());

impl Borrower {
    /// Makes these, which must be above 2, its standard input, output and error. Closes all others.
    pub fn keep_only(&self, stdio: [RawFd; 3]) -> Result<(), Errno> {
        // SAFETY: the table of descriptors is not the parent's, and nothing in the child owns any.
        unsafe {
            for (number, fd) in stdio.into_iter().enumerate() {
                syscall!(Sysno::dup2, fd, number).map_err(errno)?;
            }
            syscall!(Sysno::close_range, 3, u32::MAX, 0).map(drop).map_err(errno)
        }
    }

    /// Returns only if it fails.
    pub fn execute<'a>(
        &self,
        file: &CStr,
        argv: impl Iterator<Item = &'a CStr>,
        environment: impl Iterator<Item = &'a CStr>,
    ) -> Errno {
        let (mut argument_list, mut variable_list) = (List::new(), List::new());
        if !(fill(&mut argument_list, argv) && fill(&mut variable_list, environment)) {
            return Errno::TOOBIG;
        }
        // SAFETY: both lists hold C strings and end in a null pointer.
        let outcome =
            unsafe { syscall!(Sysno::execve, file.as_ptr(), argument_list.as_ptr(), variable_list.as_ptr()) };
        outcome.map_or_else(errno, |_| Errno::INVAL)
    }
}

type List = ArrayVec<*const libc::c_char, { MAX_WORDS + 1 }>;

fn fill<'a>(list: &mut List, words: impl Iterator<Item = &'a CStr>) -> bool {
    words.map(CStr::as_ptr).chain([ptr::null()]).all(|word| list.try_push(word).is_ok())
}

fn errno(errno: syscalls::Errno) -> Errno {
    Errno::from_raw_os_error(errno.into_raw())
}
