//! What an engine does with a monitor, and the messages between them. Every function here blocks.
//!
//! ```text
//!             start                 snapshot
//! Origin ───────────▶ running ─────────────────▶ Frozen ──kill──▶ ended: a pause, or a template
//!                      │   ▲                        │
//!                      │   └──────── drop ──────────┘  a fork: start the clones from the snapshot
//!                      └──▶ ended, by itself or by SIGKILL ──▶ exit_report
//! ```
//!
//! All that an engine needs is the VM's folder, so a new engine carries on where the last one was. It notices
//! an end by the agent's socket closing. A VM is frozen only while the connection that asked for it lasts.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fmt, fs};

use dsec_linux::channel::Channel;
use dsec_linux::{Context, Error, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::process::{Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

pub use crate::console::{ExitReport, exit_report, last_lines};
use crate::folder::{self, Kind, Parts};
use crate::snapshot::{self, Identity};
use crate::socket;
use crate::spec::{Confinement, Launch, Origin};

/// A monitor outlives upgrades, so messages only gain variants and defaulted fields within a version.
pub(crate) const VERSION: u32 = 1;

/// The longest that a monitor may take over anything but writing memory and disk.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Writing those may take as long as it would at this rate, besides.
const SLOWEST_DISK_BYTES_PER_S: u64 = 10 << 20;

/// To a new monitor, on its standard input.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StartRequest {
    Micro { launch: Launch, parts: Parts },
    Full(crate::full::Launch),
}

impl StartRequest {
    fn folder(&self) -> &Path {
        match self {
            Self::Micro { launch, .. } => &launch.folder,
            Self::Full(launch) => &launch.folder,
        }
    }

    pub fn confinement(&self) -> &Confinement {
        match self {
            Self::Micro { launch, .. } => &launch.confinement,
            Self::Full(launch) => &launch.confinement,
        }
    }
}

/// Two processes answer a [`StartRequest`], so these come in any order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Progress {
    Forked { pid: i32 },
    Running,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub version: u32,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Action {
    Freeze,
    /// Comes after `Freeze`, with an empty file of this generation for the disk's newest layers.
    Merge {
        generation: u32,
    },
    /// Comes after `Freeze`, with three empty files of this generation: memory, state and the disk's next top.
    Save {
        generation: u32,
    },
    /// Comes with the tap.
    AttachTap,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Frozen { identity: Identity, needs_merge: bool },
    Saved { parts: Parts },
    Failed { reason: String },
}

#[derive(Debug)]
pub enum StartError {
    /// The snapshot is damaged or foreign, and no retry will help.
    Refused(Error),
    Failed(Error),
}

impl fmt::Display for StartError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(error) | Self::Failed(error)) = self;
        error.fmt(formatter)
    }
}

impl std::error::Error for StartError {}

impl From<Error> for StartError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Starts `dsec internal monitor`, and returns once the guest runs. The monitor is then the caller's child, to
/// be ended with `SIGKILL`. A failure leaves no process, but may leave the folder and the agent's socket.
pub fn start(launch: &Launch) -> Result<Pid, StartError> {
    launch.shape.check()?;
    folder::recreate(&launch.folder)?;
    let parts = match &launch.origin {
        Origin::Boot { blank_disk } => Parts::for_boot(blank_disk, &launch.folder)?,
        Origin::Restore { snapshot } => {
            let parts = snapshot::check(snapshot, &Identity::of(launch)).map_err(StartError::Refused)?;
            parts.link(snapshot, &launch.folder).map(|()| parts)?
        }
    };
    Ok(run_monitor(&StartRequest::Micro { launch: launch.clone(), parts })?)
}

pub(crate) fn run_monitor(request: &StartRequest) -> Result<Pid> {
    const STEP: &str = "start a monitor";
    let folder = request.folder();
    let (channel, theirs) = Channel::pair().step(STEP)?;
    wait_at_most(&channel, TIMEOUT).and_then(|()| channel.send(request, &[])).step(STEP)?;
    let complaints = fs::File::create_new(folder.join(folder::ENDING)).step(STEP)?;
    let mut starter = Command::new("/proc/self/exe");
    std::os::unix::process::CommandExt::arg0(&mut starter, "dsec").args(["internal", "monitor"]);
    dsec_linux::process::withhold_store_credentials(&mut starter);
    let spawned = starter.stdin(theirs).stdout(Stdio::null()).stderr(complaints).spawn();
    drop(starter); // It holds the other end of the channel.
    let mut starter = spawned.step(STEP)?;

    let (mut monitor, mut is_running) = (None, false);
    let outcome = loop {
        match (monitor, is_running) {
            (Some(pid), true) => break Ok(pid),
            _ => match channel.receive() {
                Ok((Progress::Forked { pid }, _)) => monitor = Pid::from_raw(pid),
                Ok((Progress::Running, _)) => is_running = true,
                Err(error) => break Err(error),
            },
        }
    };
    let _ = starter.kill().and_then(|()| starter.wait());
    outcome.map_err(|error| {
        if let Some(pid) = monitor {
            end(pid);
        }
        match error.kind() {
            ErrorKind::WouldBlock => Error::new(STEP, "it did not answer"),
            _ => Error::new(STEP, exit_report(folder).to_string()),
        }
    })
}

/// Kills and reaps a monitor that the caller started.
pub fn end(monitor: Pid) {
    let _ = rustix::process::kill_process(monitor, Signal::KILL);
    let _ = rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(monitor), WaitOptions::empty()));
}

/// The VM stands still until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Frozen {
    _connection: Connection,
}

/// Writes a snapshot to the folder `to`, which is made anew and from then on needs no other. After a failure
/// there is no such folder, and the VM runs on.
pub fn snapshot(folder: &Path, to: &Path) -> Result<Frozen> {
    const STEP: &str = "take a snapshot";
    let connection = Connection::to(folder)?;
    let Reply::Frozen { identity, needs_merge } = connection.ask(STEP, Action::Freeze, &[])? else {
        return Err(Error::new(STEP, "the monitor answered another question"));
    };
    let writing = (identity.shape.memory_bytes + identity.shape.disk_bytes) / SLOWEST_DISK_BYTES_PER_S;
    wait_at_most(&connection.0, TIMEOUT + Duration::from_secs(writing)).step(STEP)?;
    if needs_merge {
        let generation = folder::next_generation(folder)?;
        connection.ask(
            STEP,
            Action::Merge { generation },
            &[Kind::Disk.create(folder, generation)?.as_fd()],
        )?;
    }
    let generation = folder::next_generation(folder)?;
    let files = Kind::ALL.iter().map(|kind| kind.create(folder, generation)).collect::<Result<Vec<_>>>()?;
    let files = files.iter().map(AsFd::as_fd).collect::<Vec<_>>();
    let Reply::Saved { parts } = connection.ask(STEP, Action::Save { generation }, &files)? else {
        return Err(Error::new(STEP, "the monitor answered another question"));
    };
    parts.remove_others(folder, generation)?;
    snapshot::write(folder, to, identity, parts)?;
    Ok(Frozen { _connection: connection })
}

/// Connects the guest's network device, in place of any earlier tap. A restored VM has none.
pub fn attach_tap(folder: &Path, tap: BorrowedFd) -> Result<()> {
    Connection::to(folder)?.ask("attach a tap", Action::AttachTap, &[tap]).map(drop)
}

#[derive(Debug)]
struct Connection(Channel);

impl Connection {
    fn to(folder: &Path) -> Result<Self> {
        let connect = || -> io::Result<OwnedFd> {
            let socket = socket::new(rustix::net::SocketType::SEQPACKET)?;
            wait_at_most(&socket, TIMEOUT)?;
            socket::connect(&socket, &folder.join(folder::CONTROL))?;
            Ok(socket)
        };
        connect().map(|socket| Self(socket.into())).step("reach the monitor")
    }

    fn ask(&self, step: &str, action: Action, fds: &[BorrowedFd]) -> Result<Reply> {
        self.0.send(&Request { version: VERSION, action }, fds).step(step)?;
        match self.0.receive().map(|(reply, _)| reply) {
            Ok(Reply::Failed { reason }) => Err(Error::new(step, reason)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(Error::new(step, "the monitor did not answer"))
            }
            reply => reply.step(step),
        }
    }
}

fn wait_at_most(socket: impl AsFd, time: Duration) -> io::Result<()> {
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(time))?;
    Ok(sockopt::set_socket_timeout(socket, Timeout::Recv, Some(time))?)
}
