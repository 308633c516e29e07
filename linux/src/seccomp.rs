//! System call filters.
//!
//! General libraries filter one calling convention and kill any other. A sandbox must run 32-bit
//! programs too, under the same rules, so this compiles each convention to a binary search of its own.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::error::checked;
use crate::{Context, Result};

pub use linux_raw_sys::ptrace::{AUDIT_ARCH_I386 as ARCH_I386, AUDIT_ARCH_X86_64 as ARCH_X86_64};

const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    /// Returns this error number without doing anything. With 0, the call seems to succeed.
    Return(i32),
    /// Returns `errno` if the low half of the argument at `index` is one of `values`.
    ReturnIf {
        index: u32,
        values: &'static [u32],
        errno: i32,
    },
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
        let mut program = vec![load(ARCH_OFFSET)];
        for abi in abis {
            let body = [vec![load(NUMBER_OFFSET)], search(&ranges(abi))].concat();
            program.push(jump(BPF_JEQ, abi.arch, 0, body.len()));
            program.extend(body);
        }
        program.extend(carry_out(Verdict::Return(libc::ENOSYS)));
        Self(program)
    }

    /// Binds the calling thread and all that it starts. It needs `CAP_SYS_ADMIN`, and so leaves
    /// set-id programs such as `sudo` working.
    pub fn install(&self) -> Result<()> {
        let len = self.0.len().try_into().expect("jumps of one byte keep a filter short");
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the kernel copies `len` instructions from `filter`, and writes nothing.
        checked(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program)
        })
        .map(drop)
        .step("install the seccomp filter")
    }
}

/// Each verdict with the first number that it holds for.
fn ranges(abi: &Abi) -> Vec<(u32, Verdict)> {
    let known =
        (0..abi.first_unknown).map(|number| (number, *abi.verdicts.get(&number).unwrap_or(&Verdict::Allow)));
    let mut ranges: Vec<_> = known.chain([(abi.first_unknown, Verdict::Return(libc::ENOSYS))]).collect();
    ranges.dedup_by_key(|(_, verdict)| *verdict);
    ranges
}

fn search(ranges: &[(u32, Verdict)]) -> Vec<sock_filter> {
    if let [(_, verdict)] = ranges {
        return carry_out(*verdict);
    }
    let (below, above) = ranges.split_at(ranges.len() / 2);
    let lower = search(below);
    [vec![jump(BPF_JGE, above[0].0, lower.len(), 0)], lower, search(above)].concat()
}

fn carry_out(verdict: Verdict) -> Vec<sock_filter> {
    match verdict {
        Verdict::Allow => vec![statement(BPF_RET, libc::SECCOMP_RET_ALLOW)],
        Verdict::Return(errno) => vec![statement(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())],
        Verdict::ReturnIf { index, values, errno } => {
            let tests =
                values.iter().enumerate().map(|(at, value)| jump(BPF_JEQ, *value, values.len() - at, 0));
            let argument = vec![load(ARGUMENTS_OFFSET + 8 * index)];
            [argument, tests.collect(), carry_out(Verdict::Allow), carry_out(Verdict::Return(errno))].concat()
        }
    }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn jump(test: u32, value: u32, if_true: usize, if_false: usize) -> sock_filter {
    let distance =
        |skip: usize| skip.try_into().expect("the policy has too many ranges for a jump of one byte");
    sock_filter { jt: distance(if_true), jf: distance(if_false), ..statement(BPF_JMP | test, value) }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code.try_into().expect("an opcode is one byte"), jt: 0, jf: 0, k }
}
