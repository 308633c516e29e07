//! A file that is read through a mapping, with no system call for each piece.
//!
//! A page that cannot be read raises SIGBUS. So all copies are made by one instruction, and a handler steps over that
//! one when it faults, as the kernel does for its own copies.

use std::arch::naked_asm;
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::{io, ptr};

/// The length of `rep movsb`.
const COPY_INSTRUCTION_BYTES: i64 = 2;
const LINE_BYTES: usize = 64;
/// After so many lines the processor fetches ahead by itself.
const PREFETCH_LINES: usize = 8;

/// The first one takes over SIGBUS for the process. A thread that copies must not block that signal.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the memory is read-only, and no reference ever points into it.
unsafe impl Send for Mapping {}
// SAFETY: likewise.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// All that the file has now.
    pub fn new(file: &File) -> io::Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(install_handler);
        let bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let (access, descriptor) = (libc::PROT_READ, file.as_raw_fd());
        // SAFETY: a new mapping, where the kernel chooses, overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE, descriptor, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), bytes })
    }

    pub fn size_bytes(&self) -> u64 {
        self.bytes as u64
    }

    /// Tells whether all of `buffer` could be read. If the file has shrunk, the rest of its last page reads as zeros.
    #[must_use]
    pub fn copy_to(&self, buffer: &mut [u8], offset: u64) -> bool {
        let is_inside = |at: &usize| at.checked_add(buffer.len()).is_some_and(|end| end <= self.bytes);
        let Some(at) = usize::try_from(offset).ok().filter(is_inside) else { return false };
        // SAFETY: the source is inside the mapping, which no buffer overlaps, and a fault only ends the copy.
        unsafe { copy(buffer.as_mut_ptr(), self.start.add(at), 0, buffer.len()) == 0 }
    }

    /// Starts to bring what is at `offset` into the processor's cache.
    pub fn prefetch(&self, offset: u64) {
        let first = self.start.wrapping_add(usize::try_from(offset).unwrap_or(0));
        for line in 0..PREFETCH_LINES {
            // SAFETY: it is a hint, which faults for no address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(first.wrapping_add(line * LINE_BYTES).cast()) };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our own, and no copy outlasts its borrow.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}

/// Gives how many bytes were left. The third argument only puts `bytes` in the register that counts them.
#[unsafe(naked)]
unsafe extern "sysv64" fn copy(to: *mut u8, from: *const u8, _: usize, bytes: usize) -> usize {
    naked_asm!("rep movsb", "mov rax, rcx", "ret")
}

fn install_handler() {
    // SAFETY: zeros are a valid action, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &raw const action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both for this thread alone, and a handler may call `signal` and `raise`.
    unsafe {
        let next = &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_RIP as usize];
        let is_fault = (*info).si_code > 0;
        if is_fault && next.cast_unsigned() == copy as *const () as u64 {
            *next += COPY_INSTRUCTION_BYTES;
        } else {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
