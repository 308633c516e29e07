//! What the node answers.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use dsec_proto::{Fault, message};

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    Exited,
    Signaled,
    TimedOut,
    OutOfMemory,
    /// A session's [interactive](crate::Session::interact) command waits for input.
    Waiting,
    /// It has neither ended nor asked for input within the call's timeout.
    Running,
}

/// How a command ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Exit {
    pub status: Status,
    /// 128 + n after signal n, and -1 while it has not ended.
    pub code: i32,
    /// On the wall clock, outside pauses.
    pub duration: Duration,
    pub cpu: Duration,
    /// For how long the platform held it back. Its timeout did not count that.
    pub stalled: Duration,
    /// Of its largest process.
    pub max_rss_bytes: u64,
    /// Whether the middle of either output stream was left out.
    pub truncated: bool,
    /// Whether a session's shell ended, so that its next command gets a new one.
    pub shell_replaced: bool,
    /// Whether a function call was refused a process or a thread.
    pub pids_limit_reached: bool,
    /// Whether another function call had one of its GPUs meanwhile.
    pub shared_gpu: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    pub exit: Exit,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ImageInfo {
    pub name: String,
    /// Their digests, lowest first.
    pub layers: Vec<String>,
    pub size_bytes: u64,
    /// What it takes in the store, compressed.
    pub stored_bytes: u64,
    pub created: SystemTime,
    /// The size of the disk, if the image is one.
    pub disk_bytes: Option<u64>,
    pub labels: BTreeMap<String, String>,
    /// Its name is removed once it has been unused for this long.
    pub ttl: Option<Duration>,
    /// On any node. This and the next two are known only in a list.
    pub last_used: Option<SystemTime>,
    /// By a live or paused sandbox, or by a function call.
    pub is_in_use: bool,
    /// It is the operator's, so the project cannot remove it, and sees only its own uses of it.
    pub is_shared: bool,
}

/// The layers that a collection deleted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Collected {
    pub layers: u64,
    pub stored_bytes: u64,
}

/// Sums over the sandboxes that a pause left paused.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Paused {
    pub count: u32,
    pub reclaimed_bytes: u64,
    /// What they still hold in memory.
    pub resident_bytes: u64,
    /// Without swap, only cached files can be reclaimed.
    pub has_swap: bool,
}

impl Paused {
    pub(crate) fn from_wire(paused: message::Paused) -> Self {
        let message::Paused { count, reclaimed_bytes, resident_bytes, has_swap } = paused;
        Self { count, reclaimed_bytes, resident_bytes, has_swap }
    }
}

impl Output {
    /// Standard output, with what is not UTF-8 replaced.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.stdout)
    }
}

impl Exit {
    /// Whether it exited by itself, with code 0.
    pub fn succeeded(&self) -> bool {
        self.status == Status::Exited && self.code == 0
    }

    pub(crate) fn from_wire(exit: &message::Exit) -> Result<Self> {
        let status = match exit.status {
            message::Status::Exited => Status::Exited,
            message::Status::Signaled => Status::Signaled,
            message::Status::TimedOut => Status::TimedOut,
            message::Status::OutOfMemory => Status::OutOfMemory,
            message::Status::Waiting => Status::Waiting,
            message::Status::Running => Status::Running,
            other => return Err(Fault::protocol(format!("unknown command status {other:?}")).into()),
        };
        let truncated = exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0;
        Ok(Self {
            status,
            code: exit.exit_code,
            duration: seconds(exit.duration_s),
            cpu: seconds(exit.cpu_s),
            stalled: seconds(exit.stalled_s),
            max_rss_bytes: exit.max_rss_bytes,
            truncated,
            shell_replaced: exit.shell_replaced,
            pids_limit_reached: exit.pids_limit_reached,
            shared_gpu: exit.shared_gpu,
        })
    }
}

#[doc(hidden)]
impl From<message::ImageInfo> for ImageInfo {
    fn from(info: message::ImageInfo) -> Self {
        Self {
            name: info.name,
            layers: info.layers,
            size_bytes: info.size_bytes,
            stored_bytes: info.stored_bytes,
            created: after_epoch(Duration::from_secs(info.created_unix_s)),
            disk_bytes: info.disk_bytes,
            labels: info.config.map(|config| by_name(config.labels)).unwrap_or_default(),
            ttl: info.ttl_s.map(seconds),
            last_used: info.last_used_unix_s.map(|unix_s| after_epoch(seconds(unix_s))),
            is_in_use: info.is_in_use,
            is_shared: info.is_shared,
        }
    }
}

pub(crate) fn by_name(pairs: Vec<message::Pair>) -> BTreeMap<String, String> {
    pairs.into_iter().map(|pair| (pair.name, pair.value)).collect()
}

pub(crate) fn seconds(value: f64) -> Duration {
    Duration::try_from_secs_f64(value).unwrap_or_default()
}

pub(crate) fn after_epoch(time: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH.checked_add(time).unwrap_or(SystemTime::UNIX_EPOCH)
}
