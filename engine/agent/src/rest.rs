//! When a program that is starting up has come to rest, and waits for the outside.

use std::time::Duration;

use dsec_linux::cgroup::Command;
use dsec_linux::thread::{State, Status};
use futures_lite::future;
use rustix::process::Pid;
use tokio::time::sleep;

use crate::allowance::Allowance;
use crate::process::{Process, Running};

/// Docker takes about this long from a start to a first command, and entrypoints count on it.
const HEAD_START: Duration = Duration::from_millis(300);

const GLANCE: Duration = Duration::from_millis(1);

/// For a script that waits in a way that does not show as a timer.
const WATCH: Duration = Duration::from_millis(300);

const LONGEST_BACKOFF: Duration = Duration::from_millis(100);

/// A server's own timers take less than one part in so many of a core.
const IDLE_SHARE: u32 = 10;

/// Returns once it first waits for something, so that no command races what it does at once.
pub async fn give_head_start(process: &Process) {
    let settled = future::or(reached(process, GLANCE), async { _ = process.ended().await });
    let _ = Allowance::patient(HEAD_START).spend_on(settled).await;
}

/// Resolves once all its threads are asleep at both ends of `window`, and have done next to nothing between.
async fn reached(process: &Process, window: Duration) {
    let (Some(cgroup), mut backoff) = (process.cgroup(), GLANCE) else { return };
    while !stays_at_rest(cgroup, window).await {
        sleep(backoff).await;
        backoff = LONGEST_BACKOFF.min(backoff * 5 / 4);
    }
}

/// The same, and the program has taken over from its entrypoint. Until then a script may run it only to set it up, as
/// those of databases do, so a mix of programs has to stay at rest for longer, with none in a timed sleep.
pub async fn reached_for_good(process: &Process) {
    let Some(cgroup) = process.cgroup() else { return };
    loop {
        reached(process, GLANCE).await;
        let processes = cgroup.processes().unwrap_or_default();
        let mut programs = processes.iter().map(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
        let first = programs.next();
        if programs.all(|program| Some(program) == first)
            || (stays_at_rest(cgroup, WATCH).await && !processes.iter().any(is_in_timed_sleep))
        {
            return;
        }
    }
}

/// As `sleep` is. One that has gone may have been.
fn is_in_timed_sleep(pid: &Pid) -> bool {
    let call = std::fs::read_to_string(format!("/proc/{pid}/syscall")).ok();
    let number = call.and_then(|call| call.split(' ').next()?.parse().ok());
    number.is_none_or(|number| {
        [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_restart_syscall].contains(&number)
    })
}

async fn stays_at_rest(cgroup: &Command, window: Duration) -> bool {
    let cpu_used = || cgroup.cpu_used().unwrap_or_default();
    let (Some(before), cpu_before) = (sleepers(cgroup), cpu_used()) else { return false };
    sleep(window).await;
    cpu_used().saturating_sub(cpu_before) * IDLE_SHARE < window && sleepers(cgroup) == Some(before)
}

/// Its threads, if all are asleep. One that is held back is not.
fn sleepers(cgroup: &Command) -> Option<Vec<Pid>> {
    let is_asleep = |thread: &Pid| Status::of(*thread).is_some_and(|status| status.state() == State::Asleep);
    cgroup.threads().ok().filter(|threads| threads.iter().all(is_asleep))
}
