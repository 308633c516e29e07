//! A process that the supervisor started, and the build that it is of.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use dsec_linux::cgroup::Tree;
use dsec_linux::channel::Channel;
use dsec_linux::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};

/// How long it has to write its last records and logs.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

const OWN: &str = "/proc/self/exe";

/// A `dsec` binary. It is held open, so it can be started again whatever becomes of its path.
pub struct Build(File);

impl Build {
    pub fn own() -> Result<Self> {
        Self::open(OWN.as_ref())
    }

    pub fn open(path: &Path) -> Result<Self> {
        File::open(path).map(Self).step(format_args!("open {path:?}"))
    }

    /// Whether this process runs it.
    pub fn is_own(&self) -> bool {
        let identity = |file: Metadata| (file.dev(), file.ino());
        self.0.metadata().map(identity).ok() == std::fs::metadata(OWN).map(identity).ok()
    }

    /// It leads there for as long as this lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

impl From<OwnedFd> for Build {
    fn from(file: OwnedFd) -> Self {
        Self(file.into())
    }
}

impl AsFd for Build {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Child {
    pub pid: Pid,
    /// All but the cache exit when this closes, and so never outlive the supervisor for long.
    pub channel: Channel,
}

impl Child {
    /// First ends whatever is left of the last one in this `role`, such as a launcher in mid-launch.
    pub fn start(build: &Build, role: &str, cgroups: &Tree) -> Result<Self> {
        cgroups.kill_role(role)?;
        let (child, channel) =
            crate::interface::start(&build.path(), role).step(format_args!("start the {role}"))?;
        // It starts nothing before it has heard from us.
        let pid = Pid::from_child(&child);
        cgroups.add_role(role, pid).map(|()| Self { pid, channel })
    }

    /// It is reaped with the supervisor's other children.
    pub fn stop(self) -> Result<()> {
        let process = rustix::process::pidfd_open(self.pid, PidfdFlags::empty()).step("watch a child")?;
        drop(self.channel);
        is_readable_within(process.as_fd(), EXIT_TIMEOUT);
        let _ = rustix::process::pidfd_send_signal(&process, Signal::KILL);
        Ok(())
    }
}

pub fn is_readable_within(source: BorrowedFd, time: Duration) -> bool {
    let mut sources = [PollFd::new(&source, PollFlags::IN)];
    rustix::event::poll(&mut sources, time.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
}
