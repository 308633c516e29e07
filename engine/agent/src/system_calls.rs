//! Answers the system calls that the sandbox's filter holds up.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::seccomp::{Allocation, Heard, Listener};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::process::{End, Kind, Process, Running, Stdio};
use crate::runner::Runner;

/// The agent is outside the sandbox's limits, so it answers no more calls than this before it rests.
/// Those that come meanwhile wait, asleep.
const BATCH: usize = 100;
const REST: Duration = Duration::from_millis(100);

/// As a helper's exit code.
const NO_ROOM: u8 = 28;

pub async fn answer(listener: Listener, runner: Rc<Runner>) {
    loop {
        // It is watched only for a batch, or callers that interrupt themselves could wake the agent at will.
        // SAFETY: the descriptor is borrowed, so it stays open and the same.
        if let Ok(watched) = unsafe { AsyncFd::register_with_interest(listener.as_fd(), Interest::READABLE) }
        {
            for _ in 0..BATCH {
                let Ok(mut ready) = watched.readable().await else { break };
                match listener.hear_next() {
                    Some(Heard::Refused(name)) => runner.refused.note_system_call(name),
                    Some(Heard::Allocation(allocation)) => {
                        if !runner.refused.has_own_disk.get() && lacks_room(&runner, &allocation).await {
                            runner.unbacked_bytes.set(Some(allocation.length_bytes));
                        }
                        listener.allow(allocation);
                    }
                    None => {}
                }
                if !listener.has_caller() {
                    ready.clear_ready();
                }
            }
        }
        tokio::time::sleep(REST).await;
    }
}

/// A large allocation fails as a whole and leaves the disk as it was, so only its error shows that the node was short.
/// The sandbox's own limit gives another. A helper tries it, whose time and waits count as the sandbox's.
async fn lacks_room(runner: &Rc<Runner>, allocation: &Allocation) -> bool {
    let attempt = |_: &Stdio| Ok(if allocation.reserve() == Err(Errno::NOSPC) { NO_ROOM } else { 0 });
    let Ok((helper, _streams)) = Process::spawn(runner, Kind::Helper, false, attempt) else { return false };
    matches!(helper.ended().await, End::Code(code) if code == i32::from(NO_ROOM))
}
