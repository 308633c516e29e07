//! The system calls that a container cannot make. Calls that are newer than this list are refused too.

use std::collections::BTreeMap;

use dsec_linux::seccomp::{Abi, Filter, Verdict};
use libc::{AF_ALG, AF_VSOCK, EAFNOSUPPORT, ENOSYS, EPERM};

const DENIED: Verdict = Verdict::Return(EPERM);

/// Programs take this as a kernel without the feature, and do without.
const ABSENT: Verdict = Verdict::Return(ENOSYS);

/// A name that a calling convention lacks is skipped there.
const POLICY: &[(Verdict, &[&str])] = &[
    // The launcher is under this filter too, since compiling it for each sandbox would cost a tenth of a
    // create. So the calls that it makes mounts and namespaces with stay. The kernel refuses them all to
    // the workload, which lacks CAP_SYS_ADMIN and cannot make a user namespace to regain it in.
    (DENIED, &["mount", "umount", "umount2", "pivot_root", "fspick", "open_by_handle_at"]),
    // These concern the whole host.
    (DENIED, &["init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot"]),
    (
        DENIED,
        &["swapon", "swapoff", "acct", "quotactl", "quotactl_fd", "syslog", "iopl", "ioperm", "vhangup"],
    ),
    (DENIED, &["settimeofday", "stime", "clock_settime", "clock_settime64"]),
    // Keyrings have no namespace.
    (ABSENT, &["add_key", "request_key", "keyctl"]),
    // Large parts of the kernel that ordinary programs do not need.
    (DENIED, &["bpf", "perf_event_open", "userfaultfd", "fanotify_init"]),
    (ABSENT, &["io_uring_setup", "io_uring_enter", "io_uring_register"]),
    (ABSENT, &["modify_ldt", "vm86", "vm86old", "uselib", "ustat", "sysfs"]),
    // A vsock has no namespace, and reaches the hypervisor. AF_ALG is the kernel's crypto code.
    (
        Verdict::ReturnIf { index: 0, values: &[AF_VSOCK as u32, AF_ALG as u32], errno: EAFNOSUPPORT },
        &["socket"],
    ),
    // The old 32-bit way to `socket` hides the family behind a pointer.
    (Verdict::ReturnIf { index: 0, values: &[1], errno: ENOSYS }, &["socketcall"]),
    // It would flush every other sandbox's files, and this one's do not outlive the host anyway.
    (Verdict::Return(0), &["sync"]),
];

macro_rules! abi {
    ($arch:expr, $calls:ty) => {
        abi($arch, <$calls>::iter().map(|call| (call.name(), call.id().cast_unsigned())))
    };
}

pub fn filter() -> Filter {
    use dsec_linux::seccomp::{ARCH_I386, ARCH_X86_64};
    Filter::compile(&[abi!(ARCH_X86_64, syscalls::x86_64::Sysno), abi!(ARCH_I386, syscalls::x86::Sysno)])
}

fn abi(arch: u32, calls: impl Iterator<Item = (&'static str, u32)>) -> Abi {
    let numbers: BTreeMap<_, _> = calls.collect();
    let rules = POLICY.iter().flat_map(|(verdict, names)| names.iter().map(move |name| (name, verdict)));
    let verdicts = rules.filter_map(|(name, verdict)| Some((*numbers.get(name)?, *verdict))).collect();
    Abi { arch, first_unknown: numbers[NEWEST_REVIEWED] + 1, verdicts }
}

/// Raise it only after reading what the newer calls do.
const NEWEST_REVIEWED: &str = "open_tree_attr";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_in_the_policy_is_a_system_call() {
        for name in POLICY.iter().flat_map(|(_, names)| *names) {
            assert!(
                name.parse::<syscalls::x86_64::Sysno>().is_ok()
                    || name.parse::<syscalls::x86::Sysno>().is_ok(),
                "{name}"
            );
        }
    }
}
