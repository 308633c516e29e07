//! System call filters.
//!
//! General libraries filter one calling convention and kill any other. A sandbox must run 32-bit
//! programs too, under the same rules, so this compiles each convention to a binary search of its own.

mod allocation;
mod compile;
mod device;
mod listener;
mod policy;

use std::collections::BTreeMap;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{c_long, c_ulong, sock_filter};

use crate::error::checked;
use crate::{Context, Result};

pub use allocation::Allocation;
pub use device::Device;
pub use linux_raw_sys::ptrace::{AUDIT_ARCH_I386 as ARCH_I386, AUDIT_ARCH_X86_64 as ARCH_X86_64};
pub use listener::{Heard, Listener, Waiting};
pub use policy::Policy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    /// Returns this error number without doing anything. With 0, the call seems to succeed.
    Return(i32),
    /// Returns `EPERM`. If the filter has a [`Listener`], that is told this name first.
    Report(&'static str),
    /// Allows it. If the filter has a [`Listener`], the call waits for that first.
    Ask,
    /// Seems not to exist. If the filter has a [`Listener`], that may let it through instead.
    Withhold,
    /// Goes by the bits of `mask` in one half of an argument. Each has two words, the low one first.
    Match {
        word: u8,
        mask: u32,
        cases: &'static [(u32, Verdict)],
        otherwise: &'static Verdict,
    },
}

/// Goes by the low half of an argument.
pub const fn by(
    argument: u8,
    mask: u32,
    cases: &'static [(u32, Verdict)],
    otherwise: &'static Verdict,
) -> Verdict {
    Verdict::Match { word: 2 * argument, mask, cases, otherwise }
}

/// The rules for one calling convention.
#[derive(Debug)]
pub struct Abi {
    /// Its `AUDIT_ARCH_*` value.
    pub arch: u32,
    /// Calls from this number up are newer than the policy, and seem not to exist.
    pub first_unknown: u32,
    /// Other known calls are allowed.
    pub verdicts: BTreeMap<u32, Verdict>,
}

#[derive(Debug)]
pub struct Filter(Vec<sock_filter>);

impl Filter {
    /// Under any other calling convention, no call seems to exist.
    pub fn compile(abis: &[Abi]) -> Self {
        Self(compile::program(abis, false))
    }

    /// Binds the calling thread and all that it starts. It needs `CAP_SYS_ADMIN`, and so leaves
    /// set-id programs such as `sudo` working.
    pub fn install(&self) -> Result<()> {
        self.install_with(0).map(drop)
    }

    fn install_with_listener(&self) -> Result<OwnedFd> {
        // A call that has been heard is then not cut short by a signal, with an error that it never has elsewhere.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let number = self.install_with(flags)?;
        // SAFETY: with that flag, the call returns a new descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(RawFd::try_from(number).expect("a descriptor is an int")) })
    }

    fn install_with(&self, flags: c_ulong) -> Result<c_long> {
        let len = self.0.len().try_into().expect("a filter has a few hundred instructions");
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel copies `len` instructions from `filter`, and writes nothing.
        checked(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
        .step("install the seccomp filter")
    }
}

impl Verdict {
    /// What it comes to for these arguments, which is never a `Match`.
    fn given(self, arguments: &[u64; 6]) -> Self {
        let Self::Match { word, mask, cases, otherwise } = self else { return self };
        let bits = arguments[usize::from(word / 2)] >> (32 * (word % 2)) & u64::from(mask);
        let case = cases.iter().find(|(value, _)| u64::from(*value) == bits);
        case.map_or(otherwise, |(_, verdict)| verdict).given(arguments)
    }
}
