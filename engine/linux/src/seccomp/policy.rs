//! The system calls that a sandbox cannot make. Calls that are newer than this list are refused too.
//!
//! What ordinary programs try, and then do without, fails quietly. The rest is reported.
//!
//! The calls with which an agent makes mounts and namespaces stay. The kernel refuses them all to the
//! workload, which lacks `CAP_SYS_ADMIN`. Only with `allow_namespaces` can it make a user namespace to regain that in.

use libc::{EAFNOSUPPORT, EBUSY, ENOPKG, ENOSYS, EPERM, EPROTONOSUPPORT, ESOCKTNOSUPPORT};
use syscalls::{x86, x86_64};

use super::Verdict::{self, Allow, Ask, Match, Report, Return, Withhold};
use super::allocation::{LARGE_BYTES, OWN_CALL};
use super::{ARCH_I386, ARCH_X86_64, Abi, Filter, by};
use crate::Result;

/// Raise it only after reading what the newer calls do. They have the same numbers everywhere.
const NEWEST_REVIEWED: u32 = x86_64::Sysno::open_tree_attr as u32;

const ARCHES: [u32; 2] = [ARCH_X86_64, ARCH_I386];

/// Calls, each with its name and its numbers in the order of [`ARCHES`].
type Calls = &'static [(&'static str, [Option<u32>; 2])];

/// Those after the semicolon are for 32-bit programs only.
macro_rules! calls {
    ($($both:ident),* $(; $($old:ident),*)?) => {
        &[
            $((stringify!($both), [Some(x86_64::Sysno::$both as u32), Some(x86::Sysno::$both as u32)]),)*
            $($((stringify!($old), [None, Some(x86::Sysno::$old as u32)]),)*)?
        ]
    };
}

const REPORTED: &[Calls] = &[
    calls![mount, umount2, pivot_root, fspick, open_by_handle_at; umount],
    // These concern the whole host.
    calls![init_module, finit_module, delete_module, kexec_load, reboot, swapon, swapoff, acct],
    &[("kexec_file_load", [Some(x86_64::Sysno::kexec_file_load as u32), None])],
    calls![syslog, iopl, ioperm, settimeofday, clock_settime; stime, clock_settime64],
    // Large parts of the kernel that ordinary programs do not need.
    calls![bpf, perf_event_open, userfaultfd, fanotify_init],
];

/// Programs take this as a kernel without the feature.
const ABSENT: Verdict = Return(ENOSYS);

const OTHERS: &[(Verdict, Calls)] = &[
    // Keyrings have no namespace.
    (ABSENT, calls![add_key, request_key, keyctl]),
    (ABSENT, calls![io_uring_setup, io_uring_enter, io_uring_register, memfd_secret]),
    // CRIU fills pipes with it.
    (Withhold, calls![vmsplice]),
    (ABSENT, calls![modify_ldt, uselib, ustat, sysfs; vm86, vm86old]),
    // The host has one small allowance of contexts for asynchronous I/O.
    (ABSENT, calls![io_setup]),
    (Return(EPERM), calls![quotactl, quotactl_fd, vhangup, migrate_pages, move_pages]),
    // They would flush every other sandbox's files, and this one's do not outlive the host anyway.
    (Return(0), calls![sync, syncfs]),
    // Process 1 is the agent. It aborts by `tgkill`, and could not answer its own report.
    (by(0, u32::MAX, &[(1, SIGNAL_TO_AGENT)], &Allow), calls![kill, rt_sigqueueinfo]),
    (by(0, u32::MAX, &[(1, Return(EPERM))], &Allow), calls![tkill, tgkill, rt_tgsigqueueinfo]),
    // A command's parent is at first a thread of the agent, whose end would send this signal.
    (by(0, u32::MAX, &[(libc::PR_SET_PDEATHSIG as u32, Ask)], &Allow), calls![prctl]),
    (IOCTL, calls![ioctl]),
    (FALLOCATE, &[("fallocate", [Some(x86_64::Sysno::fallocate as u32), None])]),
    (OLD_FALLOCATE, calls![; fallocate]),
    (by(1, libc::S_IFMT, &[(libc::S_IFCHR, DEVICE), (libc::S_IFBLK, DEVICE)], &Allow), calls![mknod]),
    (by(2, libc::S_IFMT, &[(libc::S_IFCHR, DEVICE_AT), (libc::S_IFBLK, DEVICE_AT)], &Allow), calls![mknodat]),
    (SOCKET, calls![socket, socketpair]),
    // The old 32-bit way to those two hides their arguments behind a pointer.
    (by(0, u32::MAX, &[(1, ABSENT), (8, ABSENT)], &Allow), calls![; socketcall]),
    (by(0, NEW_USER, &[(NEW_USER, Report(NEW_USER_NAMESPACE))], &Allow), calls![unshare]),
    // The kernel answers so too while ours is open. Afterwards, a second listener could let reported calls through.
    (by(1, NEW_LISTENER, &[(NEW_LISTENER, Return(EBUSY))], &Allow), calls![seccomp]),
];

/// The reported call that goes ahead in a sandbox which may make namespaces.
pub(super) const NEW_USER_NAMESPACE: &str = "unshare CLONE_NEWUSER";

/// All the ways to a mount namespace of one's own. Unknown flags of `unshare` may be further ones.
const MOUNT_NAMESPACES: &[(Verdict, Calls)] = &[
    (by(0, NEW_MOUNTS, &[(0, Allow)], &Return(EPERM)), calls![clone]),
    (by(0, !OTHER_UNSHARE_FLAGS, &[(0, Allow)], &Return(EPERM)), calls![unshare]),
    // Its flags are behind a pointer. Programs then use `clone`.
    (ABSENT, calls![clone3]),
    (Return(EPERM), calls![open_tree, open_tree_attr, fsmount]),
];

const NEW_MOUNTS: u32 = libc::CLONE_NEWNS.cast_unsigned();
const OTHER_UNSHARE_FLAGS: u32 = (libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SYSVSEM
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS)
    .cast_unsigned();

/// Number 0 is no device, and the agent itself makes it.
const DEVICE: Verdict = by(2, u32::MAX, &[(0, Allow)], &Ask);
const DEVICE_AT: Verdict = by(3, u32::MAX, &[(0, Allow)], &Ask);

/// Signal 0 only asks whether it lives.
const SIGNAL_TO_AGENT: Verdict = by(1, u32::MAX, &[(0, Allow)], &Report("kill 1"));

const NEW_USER: u32 = linux_raw_sys::general::CLONE_NEWUSER;
const NEW_LISTENER: u32 = linux_raw_sys::ptrace::SECCOMP_FILTER_FLAG_NEW_LISTENER;

/// The listener hears of a large one, unless that takes no space or is its own.
const FALLOCATE: Verdict = by(4, u32::MAX, &[(OWN_CALL, Allow)], &by(1, OTHER_MODES, &[(0, LENGTH)], &Allow));
const LENGTH: Verdict =
    Match { word: 7, mask: u32::MAX, cases: &[(0, by(3, LARGE, &[(0, Allow)], &Ask))], otherwise: &Ask };

/// A 32-bit program gives the length in two arguments.
const OLD_FALLOCATE: Verdict = by(1, OTHER_MODES, &[(0, OLD_LENGTH)], &Allow);
const OLD_LENGTH: Verdict = by(5, u32::MAX, &[(0, by(4, LARGE, &[(0, Allow)], &Ask))], &Ask);

const OTHER_MODES: u32 = !(libc::FALLOC_FL_KEEP_SIZE | libc::FALLOC_FL_ZERO_RANGE).cast_unsigned();
const LARGE: u32 = !(LARGE_BYTES - 1);

/// By a request's type and number. Its other bits hold a size, which differs between calling conventions.
const IOCTL: Verdict = by(
    1,
    0xffff,
    &[
        // These move blocks between files, past the rules on either.
        (0x586d, Report("ioctl XFS_IOC_SWAPEXT")),
        (0x5881, Report("ioctl XFS_IOC_EXCHANGE_RANGE")),
        (0x5883, Report("ioctl XFS_IOC_COMMIT_RANGE")),
        (0x660f, Report("ioctl EXT4_IOC_MOVE_EXT")),
        (0x6611, Report("ioctl EXT4_IOC_SWAP_BOOT")),
        (0xf509, Report("ioctl F2FS_IOC_MOVE_RANGE")),
        (0x9436, Report("ioctl FIDEDUPERANGE")),
        // These halt a whole file system.
        (0x5877, Report("ioctl FIFREEZE")),
        (0x587d, Report("ioctl FS_IOC_SHUTDOWN")),
        // These type into a terminal, or load a line discipline.
        (0x5412, Report("ioctl TIOCSTI")),
        (0x541c, Report("ioctl TIOCLINUX")),
        (0x5423, Report("ioctl TIOCSETD")),
        // Asking for bridges or VLANs loads their modules.
        (0x8940, Return(ENOPKG)),
        (0x8941, Return(ENOPKG)),
        (0x89a0, Return(ENOPKG)),
        (0x89a1, Return(ENOPKG)),
        (0x89a2, Return(ENOPKG)),
        (0x89a3, Return(ENOPKG)),
        (0x8982, Return(ENOPKG)),
        (0x8983, Return(ENOPKG)),
        // FICLONE and FICLONERANGE, which `cp` uses, have btrfs's type.
        (0x9409, Allow),
        (0x940d, Allow),
    ],
    &by(1, 0xff00, &[(0x9400, Report("ioctl BTRFS_IOC_*"))], &Allow),
);

/// Only what is named is allowed, since the kernel loads a module for any family or protocol that is asked for.
const SOCKET: Verdict = by(
    0,
    u32::MAX,
    &[
        (libc::AF_UNIX as u32, Allow),
        (libc::AF_INET as u32, INTERNET),
        (libc::AF_INET6 as u32, INTERNET),
        (libc::AF_NETLINK as u32, NETLINK),
        (libc::AF_PACKET as u32, PACKET),
        (libc::AF_ALG as u32, Report("socket AF_ALG")),
        // It has no namespace, and reaches the hypervisor.
        (libc::AF_VSOCK as u32, Report("socket AF_VSOCK")),
    ],
    &Return(EAFNOSUPPORT),
);

const PACKET: Verdict = Report("socket AF_PACKET");

/// By type, without its flags. Type 10 is an old way to a packet socket.
const INTERNET: Verdict = by(
    1,
    0xf,
    &[
        (libc::SOCK_STREAM as u32, TRANSPORT),
        (libc::SOCK_DGRAM as u32, TRANSPORT),
        (libc::SOCK_RAW as u32, Allow),
        (10, PACKET),
    ],
    &Return(ESOCKTNOSUPPORT),
);

const TRANSPORT: Verdict = by(
    2,
    u32::MAX,
    &[
        (0, Allow),
        (libc::IPPROTO_TCP as u32, Allow),
        (libc::IPPROTO_UDP as u32, Allow),
        (libc::IPPROTO_ICMP as u32, Allow),
        (libc::IPPROTO_ICMPV6 as u32, Allow),
    ],
    &Return(EPROTONOSUPPORT),
);

/// For `ip`, `ss`, `sudo` and libudev.
const NETLINK: Verdict = by(
    2,
    u32::MAX,
    &[
        (libc::NETLINK_ROUTE as u32, Allow),
        (libc::NETLINK_SOCK_DIAG as u32, Allow),
        (libc::NETLINK_AUDIT as u32, Allow),
        (libc::NETLINK_KOBJECT_UEVENT as u32, Allow),
    ],
    &Return(EPROTONOSUPPORT),
);

/// The rules of every sandbox. [`Listener`](super::Listener) installs them so that refusals can be counted.
#[derive(Debug)]
pub struct Policy(pub(super) [Abi; 2]);

impl Default for Policy {
    fn default() -> Self {
        Self::of(REPORTED, OTHERS)
    }
}

impl Policy {
    /// To go on top of the default. From another mount namespace, any mount point of the sandbox could be moved or
    /// removed.
    pub fn without_mount_namespaces() -> Self {
        Self::of(&[], MOUNT_NAMESPACES)
    }

    /// Installs them with nobody to report to.
    pub fn install(&self) -> Result<()> {
        Filter::compile(&self.0).install()
    }

    /// The call's name, and its verdict under the default.
    pub(super) fn find(arch: u32, number: u32) -> Option<(&'static str, Verdict)> {
        rules(arch, REPORTED, OTHERS)
            .find_map(|(other, name, verdict)| (other == number).then_some((name, verdict)))
    }

    fn of(reported: &'static [Calls], others: &'static [(Verdict, Calls)]) -> Self {
        Self(ARCHES.map(|arch| Abi {
            arch,
            first_unknown: NEWEST_REVIEWED + 1,
            verdicts: rules(arch, reported, others).map(|(number, _, verdict)| (number, verdict)).collect(),
        }))
    }
}

fn rules(
    arch: u32,
    reported: &'static [Calls],
    others: &'static [(Verdict, Calls)],
) -> impl Iterator<Item = (u32, &'static str, Verdict)> {
    let column = ARCHES.iter().position(|known| *known == arch);
    let reported = reported.iter().copied().flatten().map(|call| (call, Report(call.0)));
    let others = others.iter().flat_map(|(verdict, calls)| calls.iter().map(|call| (call, *verdict)));
    reported
        .chain(others)
        .filter_map(move |((name, numbers), verdict)| Some((numbers[column?]?, *name, verdict)))
}
