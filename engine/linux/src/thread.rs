//! What the kernel says of one thread. It is read from `status`, which unlike `stat` waits for no lock of the thread's.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use rustix::thread::CapabilitySet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// On a core, or waiting for one.
    Runnable,
    /// In a wait that no ordinary signal ends, such as for a page of a file.
    Blocked,
    /// It waits by its own choice, or has been stopped, or has ended.
    Asleep,
}

#[derive(Debug)]
pub struct Status(String);

impl Status {
    /// `None` if the thread has gone.
    pub fn of(thread: Pid) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{thread}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub fn state(&self) -> State {
        match self.field("State:") {
            Some("R") => State::Runnable,
            Some("D") => State::Blocked,
            _ => State::Asleep,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.field("State:") == Some("T")
    }

    /// It is in a wait that a signal would end, and so is neither stopped nor dead.
    pub fn is_sleeping(&self) -> bool {
        self.field("State:") == Some("S")
    }

    /// How often it has left a core. A thread that is seen asleep twice with one count has not run in between.
    pub fn switches(&self) -> u64 {
        let names = ["voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
        names.into_iter().filter_map(|name| self.field(name)?.parse::<u64>().ok()).sum()
    }

    pub fn has_handler_for(&self, signal: Signal) -> bool {
        let caught = self.field("SigCgt:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        caught.is_some_and(|mask| mask & 1 << (signal.as_raw() - 1) != 0)
    }

    pub fn process(&self) -> Option<Pid> {
        Pid::from_raw(self.field("Tgid:")?.parse().ok()?)
    }

    pub fn parent(&self) -> Option<Pid> {
        Pid::from_raw(self.field("PPid:")?.parse().ok()?)
    }

    /// Its number in the outermost pid namespace below the reader's.
    pub fn number_inside(&self) -> Option<i32> {
        self.0.lines().find_map(|line| line.strip_prefix("NSpid:")?.split_whitespace().nth(1)?.parse().ok())
    }

    pub fn name(&self) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix("Name:")).unwrap_or_default().trim()
    }

    /// Whether it is root, as the reader's user namespace has it, with this capability.
    pub fn is_root_with(&self, capability: CapabilitySet) -> bool {
        let held = self.field("CapEff:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        self.effective_id("Uid:") == Some(0) && held.is_some_and(|mask| mask & capability.bits() != 0)
    }

    pub fn group(&self) -> Option<u32> {
        self.effective_id("Gid:")
    }

    pub fn umask(&self) -> Option<u32> {
        u32::from_str_radix(self.field("Umask:")?, 8).ok()
    }

    fn effective_id(&self, name: &str) -> Option<u32> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok())
    }

    /// It has been killed, or has given up its memory on its way out.
    pub fn is_ending(&self) -> bool {
        let pending = self.field("SigPnd:").and_then(|mask| u64::from_str_radix(mask, 16).ok());
        self.field("VmHWM:").is_none() || pending.is_some_and(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
    }

    /// The most that its process has had in memory since its last `exec`.
    fn peak_rss_bytes(&self) -> u64 {
        self.field("VmHWM:").and_then(|kilobytes| kilobytes.parse::<u64>().ok()).unwrap_or(0) << 10
    }

    fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
    }
}

/// How long it has been on a core. `None` if it has gone, or if the kernel does not count that.
pub fn cpu_time(thread: Pid) -> Option<Duration> {
    let figures = fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?;
    figures.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}

/// The most that any of `processes` has had in memory.
pub fn peak_rss_bytes(processes: impl IntoIterator<Item = Pid>) -> u64 {
    processes.into_iter().filter_map(Status::of).map(|status| status.peak_rss_bytes()).max().unwrap_or(0)
}
