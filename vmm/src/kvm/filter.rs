//! The system calls that a running monitor can make. It has no file that it could name, and opens nothing.

use dsec_linux::Result;
use dsec_linux::seccomp::Verdict::{self, Allow, Return};
use dsec_linux::seccomp::{ARCH_X86_64, Abi, Filter, by};
use libc::*;

const REFUSED: Verdict = Return(EPERM);

const ALLOWED: &[&[c_long]] = &[
    // Its disk, its snapshots and its console.
    &[SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_ftruncate, SYS_fstat, SYS_statx, SYS_fadvise64],
    &[SYS_io_uring_enter],
    // The sockets that it was given, the connections that they bring, and its tap.
    &[SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_close, SYS_accept4, SYS_shutdown],
    &[SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg],
    &[SYS_poll, SYS_ppoll, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_timerfd_settime],
    &[SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_getrandom, SYS_clock_gettime, SYS_clock_nanosleep],
    // Threads. It is alone in its pid namespace, so it can signal no other process.
    &[SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_sched_yield, SYS_sigaltstack],
    &[SYS_getpid, SYS_gettid, SYS_tgkill, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn],
    &[SYS_restart_syscall, SYS_exit, SYS_exit_group],
];

const NO_CODE: Verdict = only(2, PROT_EXEC as u32, &[(0, Allow)]);

const OTHERS: [(c_long, Verdict); 7] = [
    (SYS_mmap, NO_CODE),
    (SYS_mprotect, NO_CODE),
    // Its flags are behind a pointer. The C library then uses the older call.
    (SYS_clone3, Return(ENOSYS)),
    (SYS_clone, only(0, CLONE_THREAD as u32, &[(CLONE_THREAD as u32, Allow)])),
    (SYS_prctl, only(0, u32::MAX, &[(PR_SET_NAME as u32, Allow)])),
    (SYS_fcntl, only(1, u32::MAX, &[(F_GETFD as u32, Allow), (F_DUPFD_CLOEXEC as u32, Allow)])),
    // KVM's, by their type, and `FIONBIO`.
    (SYS_ioctl, by(1, 0xff00, &[(0xae00, Allow)], &only(1, u32::MAX, &[(0x5421, Allow)]))),
];

pub fn install() -> Result<()> {
    let number = |call: c_long| u32::try_from(call).expect("it is a small number");
    let allowed = ALLOWED.iter().copied().flatten().map(|call| (*call, Allow));
    let first_unknown = SYS_epoll_pwait2 + 1;
    let rules = (0..first_unknown).map(|call| (call, REFUSED)).chain(allowed).chain(OTHERS);
    let mut abi =
        Abi { arch: ARCH_X86_64, first_unknown: number(first_unknown), verdicts: Default::default() };
    abi.verdicts.extend(rules.map(|(call, verdict)| (number(call), verdict)));
    Filter::compile(&[abi]).install()
}

const fn only(argument: u8, mask: u32, cases: &'static [(u32, Verdict)]) -> Verdict {
    by(argument, mask, cases, &REFUSED)
}
