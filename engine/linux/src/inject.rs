//! Having another thread make a system call, for what a thread can only do to itself.

use std::io;
use std::ops::RangeInclusive;

use libc::{c_long, c_uint, user_regs_struct};
use rustix::process::{Pid, WaitOptions};

use crate::error::checked;
use crate::{Context, Result};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const RESTART_CODES: RangeInclusive<i64> = -516..=-512;
const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// A thread that has stopped just behind a `syscall` instruction. It goes on as it was once this is dropped.
#[derive(Debug)]
pub struct Stopped {
    thread: Pid,
    registers: user_regs_struct,
}

impl Stopped {
    /// For a thread that waits in a system call, or is about to.
    pub fn in_call(thread: Pid) -> Result<Self> {
        let stop = || {
            request(libc::PTRACE_SEIZE, thread, 0, libc::PTRACE_O_TRACESYSGOOD as usize)?;
            request(libc::PTRACE_INTERRUPT, thread, 0, 0)?;
            wait(thread)?;
            let stopped = Self { thread, registers: registers(thread)? };
            if stopped.registers.orig_rax.cast_signed() >= 0 {
                Ok(stopped)
            } else {
                stopped.after_next_call()
            }
        };
        stop().step(format_args!("stop the thread {thread}"))
    }

    /// For a child that `release` lets execute a program. It stops after that program's first system call.
    pub fn after_exec(child: Pid, release: impl FnOnce() -> Result<()>) -> Result<Self> {
        const STEP: &str = "follow a new program";
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC;
        request(libc::PTRACE_SEIZE, child, 0, options.cast_unsigned() as usize).step(STEP)?;
        release()?;
        let follow = || {
            wait(child)?;
            // To the end of `execve` itself.
            run_to_stop(child)?;
            Self { thread: child, registers: registers(child)? }.after_next_call()
        };
        follow().step(STEP)
    }

    /// Only for calls that take numbers, and never wait.
    pub fn call(&self, number: c_long, [rdi, rsi, rdx]: [u64; 3]) -> io::Result<u64> {
        let (rip, rax) = (self.registers.rip - SYSCALL.len() as u64, number.cast_unsigned());
        // With no call to go back to, the kernel restarts none.
        self.set(&user_regs_struct { rip, rax, rdi, rsi, rdx, orig_rax: u64::MAX, ..self.registers })?;
        run_to_stop(self.thread).and_then(|()| run_to_stop(self.thread))?;
        let result = registers(self.thread)?.rax;
        match i32::try_from(result.wrapping_neg()) {
            Ok(errno @ 1..4096) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(result),
        }
    }

    /// Lets it run to the end of the last of these calls, which it makes in this order. They seem to succeed, and do
    /// nothing.
    pub fn skip(mut self, calls: &[c_long]) -> io::Result<()> {
        let (mut calls, mut at) = (calls.iter().peekable(), self.registers);
        // After a call of ours, the kernel no longer restarts the one that it was waiting in.
        if RESTART_CODES.contains(&at.rax.cast_signed()) {
            (at.rip, at.rax, at.orig_rax) = (at.rip - SYSCALL.len() as u64, at.orig_rax, u64::MAX);
        }
        self.set(&at)?;
        while calls.peek().is_some() {
            run_to_stop(self.thread)?;
            let entry = registers(self.thread)?;
            let is_skipped = calls.next_if(|call| call.cast_unsigned() == entry.orig_rax).is_some();
            if is_skipped {
                self.set(&user_regs_struct { orig_rax: u64::MAX, ..entry })?;
            }
            run_to_stop(self.thread)?;
            self.registers = registers(self.thread)?;
            if is_skipped {
                self.registers.rax = 0;
                self.set(&self.registers)?;
            }
        }
        Ok(())
    }

    fn after_next_call(mut self) -> io::Result<Self> {
        run_to_stop(self.thread)?;
        // A call that would wait gives way at once, and is restarted later.
        request(libc::PTRACE_SYSCALL, self.thread, 0, 0)?;
        request(libc::PTRACE_INTERRUPT, self.thread, 0, 0)?;
        wait(self.thread)?;
        self.registers = registers(self.thread)?;
        Ok(self)
    }

    fn set(&self, registers: &user_regs_struct) -> io::Result<()> {
        request(libc::PTRACE_SETREGS, self.thread, 0, std::ptr::from_ref(registers).expose_provenance())
    }
}

impl Drop for Stopped {
    /// A detach wakes it as a signal would, so the kernel restarts a call that was cut short.
    fn drop(&mut self) {
        let _ = self.set(&self.registers).and_then(|()| request(libc::PTRACE_DETACH, self.thread, 0, 0));
    }
}

/// To the next start or end of a system call.
fn run_to_stop(thread: Pid) -> io::Result<()> {
    loop {
        request(libc::PTRACE_SYSCALL, thread, 0, 0)?;
        match wait(thread)? {
            SYSCALL_STOP => return Ok(()),
            libc::SIGTRAP => {}
            signal => return Err(io::Error::other(format!("it got the signal {signal}"))),
        }
    }
}

/// Gives the signal that it has stopped with.
fn wait(thread: Pid) -> io::Result<i32> {
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());
    let status = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(thread), any_kind))?;
    status.and_then(|(_, status)| status.stopping_signal()).ok_or_else(|| io::Error::other("it has ended"))
}

fn registers(thread: Pid) -> io::Result<user_regs_struct> {
    // SAFETY: it is all integers.
    let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
    request(libc::PTRACE_GETREGS, thread, 0, (&raw mut registers).expose_provenance()).map(|()| registers)
}

fn request(what: c_uint, thread: Pid, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: in this module `data` is a number, or else the address of the whole registers that the request takes.
    checked(unsafe { libc::ptrace(what, thread.as_raw_pid(), address, data) }).map(drop)
}
