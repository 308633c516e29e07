//! A process that the keeper started.

use std::io;
use std::time::Duration;

use dsec_linux::channel::Channel;
use dsec_linux::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

/// How long it has to write its last logs.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

pub struct Child {
    pub pid: Pid,
    /// It exits when this closes, so it never outlives the keeper.
    pub channel: Channel,
}

impl Child {
    pub fn start(role: &str) -> io::Result<Self> {
        crate::start_process(role).map(|(child, channel)| Self { pid: Pid::from_child(&child), channel })
    }

    pub fn stop(self) -> Result<()> {
        let process = rustix::process::pidfd_open(self.pid, PidfdFlags::empty()).step("watch a child")?;
        drop(self.channel);
        let patience = EXIT_PATIENCE.try_into().ok();
        let _ = rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], patience.as_ref());
        let _ = rustix::process::pidfd_send_signal(&process, Signal::KILL);
        rustix::process::waitpid(Some(self.pid), WaitOptions::empty()).map(drop).step("wait for a child")
    }
}
