//! Holding a sandbox's commands still. They cannot tell that they were stopped, and its agent runs on.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::usage::number;
use super::{Tree, set};
use crate::{Context, Result};

/// A cgroup that is as it was before once this is dropped.
#[derive(Debug)]
pub struct Frozen {
    to_thaw: Option<PathBuf>,
}

/// Calls on one sandbox must take turns.
impl Tree {
    /// Stops a sandbox's commands, those that start meanwhile too, and waits at most `timeout` for that.
    /// A process that takes longer is asleep in a system call, and stops before it can make another.
    pub fn freeze_sandbox(&self, name: &str, timeout: Duration) -> Result<Frozen> {
        let cgroup = self.sandbox(name).unified;
        let was_frozen = number(&cgroup, "cgroup.freeze")? == 1;
        set(&cgroup, "cgroup.freeze", 1)?;
        let frozen = Frozen { to_thaw: (!was_frozen).then(|| cgroup.clone()) };
        settle(&cgroup, Instant::now() + timeout).step("wait for a cgroup to freeze")?;
        Ok(frozen)
    }

    /// Stops all sandboxes, or lets them go on. One that is frozen by itself stays so.
    pub fn set_all_frozen(&self, is_frozen: bool) -> Result<()> {
        set(&self.0.unified.join("sandboxes"), "cgroup.freeze", u8::from(is_frozen))
    }

    /// The agents go first, or one could report its commands' deaths as their results.
    pub fn kill_all_sandboxes(&self) -> Result<()> {
        ["agents", "sandboxes"].iter().try_for_each(|part| set(&self.0.unified.join(part), "cgroup.kill", 1))
    }

    /// Does not wait for its commands to stop.
    pub fn refreeze_sandbox(&self, name: &str) -> Result<()> {
        set(&self.sandbox(name).unified, "cgroup.freeze", 1)
    }

    pub fn thaw_sandbox(&self, name: &str) -> Result<()> {
        set(&self.sandbox(name).unified, "cgroup.freeze", 0)
    }
}

impl Frozen {
    /// Leaves it frozen until [`Tree::thaw_sandbox`].
    pub fn keep(mut self) {
        self.to_thaw = None;
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Some(cgroup) = &self.to_thaw {
            // This fails only if the cgroup has been removed, and then nothing is left in it.
            let _ = fs::write(cgroup.join("cgroup.freeze"), "0");
        }
    }
}

fn settle(cgroup: &Path, deadline: Instant) -> std::io::Result<()> {
    let events = File::open(cgroup.join("cgroup.events"))?;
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
