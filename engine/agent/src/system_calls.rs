//! Answers the system calls that the sandbox's filter holds up.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::seccomp::{Heard, Listener};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::process::{End, Kind, Process, Running, Stdio};
use crate::runner::Runner;

/// The agent is outside the sandbox's limits, so it answers no more calls than this before it rests.
/// Those that come meanwhile wait, asleep.
const BATCH: usize = 100;
const REST: Duration = Duration::from_millis(100);

pub async fn answer(listener: Listener, runner: Rc<Runner>) {
    loop {
        // It is watched only for a batch, or callers that interrupt themselves could wake the agent at will.
        // SAFETY: the descriptor is borrowed, so it stays open and the same.
        if let Ok(watched) = unsafe { AsyncFd::register_with_interest(listener.as_fd(), Interest::READABLE) }
        {
            for _ in 0..BATCH {
                let Ok(mut ready) = watched.readable().await else { break };
                let allows_namespaces =
                    runner.defaults().system.as_ref().is_some_and(|it| it.allow_namespaces);
                match listener.hear_next(allows_namespaces) {
                    Some(Heard::Refused(name)) => runner.refused.note_system_call(name),
                    Some(Heard::Allocation(allocation)) => {
                        // A large one fails as a whole and leaves the disk as it was, so only its error shows that the
                        // node was short. The sandbox's own limit gives another.
                        if !runner.refused.has_own_disk.get()
                            && in_helper(&runner, || allocation.reserve()).await == Err(Errno::NOSPC)
                        {
                            let megabytes = allocation.length_bytes >> 20;
                            let _ = runner
                                .failure
                                .set(format!("the node's disk had no room for a file of {megabytes} MiB"));
                        }
                        listener.allow(allocation);
                    }
                    Some(Heard::Device(device)) => {
                        let outcome = in_helper(&runner, || device.make_substitute()).await;
                        listener.conclude(device, outcome.err());
                    }
                    Some(Heard::DeathSignal(call)) => {
                        runner.reaper.await_spawns().await;
                        listener.allow(call);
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

/// A helper's time and waits count as the sandbox's.
async fn in_helper(runner: &Rc<Runner>, work: impl Fn() -> Result<(), Errno>) -> Result<(), Errno> {
    let attempt =
        |_: &Stdio| Ok(work().err().map_or(0, |errno| errno.raw_os_error().try_into().unwrap_or(u8::MAX)));
    let (helper, _streams) = Process::spawn(runner, Kind::Helper, false, attempt).or(Err(Errno::NOMEM))?;
    match helper.ended().await {
        End::Code(0) => Ok(()),
        End::Code(code) => Err(Errno::from_raw_os_error(code)),
        End::Signal(_) => Err(Errno::INTR),
    }
}
