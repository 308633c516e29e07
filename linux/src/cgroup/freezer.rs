//! Holding a sandbox's commands still.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::set;
use crate::{Context, Result};

/// A cgroup whose processes run again once this is dropped. They cannot tell that they were stopped.
#[derive(Debug)]
pub struct Frozen(PathBuf);

impl Frozen {
    /// Waits at most `patience` for every process to stop. One that takes longer is asleep in a system
    /// call, and stops before it can make another.
    pub(super) fn new(cgroup: PathBuf, patience: Duration) -> Result<Self> {
        set(&cgroup, "cgroup.freeze", 1)?;
        let frozen = Self(cgroup);
        frozen.settle(Instant::now() + patience).step("wait for a cgroup to freeze")?;
        Ok(frozen)
    }

    fn settle(&self, deadline: Instant) -> std::io::Result<()> {
        let events = File::open(self.0.join("cgroup.events"))?;
        let mut text = [0; 128];
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let length = rustix::io::pread(&events, &mut text, 0)?;
            if text[..length].split(|&byte| byte == b'\n').any(|line| line == b"frozen 1") {
                break;
            }
            let left = Timespec::try_from(left).map_err(std::io::Error::other)?;
            match rustix::event::poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&left)) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // This fails only if the cgroup has been removed, and then nothing is left in it.
        let _ = fs::write(self.0.join("cgroup.freeze"), "0");
    }
}
