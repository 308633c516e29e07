//! The bounds that both ends of a connection rely on.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::generated::dsec::FaultT as Fault;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The largest frame. It bounds a script, and a command's arguments and variables.
pub const MAX_FRAME_BYTES: usize = 8 * MIB;

/// The largest frame before the handshake, so that a stranger cannot make a node buffer more.
pub const MAX_HANDSHAKE_BYTES: usize = 4 * KIB;

/// The calls that may be open on one connection.
pub const MAX_CALLS: usize = 65_536;

/// What one side of a call may send ahead of the other's reading.
pub const WINDOW_BYTES: u32 = 512 * 1024;

/// The size into which senders cut a stream.
pub const CHUNK_BYTES: usize = 64 * KIB;

/// What is kept of each of a command's output streams, unless the call says otherwise.
pub const DEFAULT_OUTPUT_BYTES: usize = 10 * MIB;

/// The most that a call may ask to have kept of each output stream.
pub const MAX_OUTPUT_BYTES: usize = 64 * MIB;

/// The most that one call types into a session's interactive command, and the most that may wait to be read there.
pub const MAX_TYPED_BYTES: usize = 64 * KIB;

/// The largest file that is read whole into a client's memory.
pub const MAX_READ_FILE_BYTES: usize = 1024 * MIB;

/// The longest timeout or time to live: 30 days.
pub const MAX_SECONDS: f64 = 30.0 * 86_400.0;

/// How long a create or a fork may take, unless it says otherwise.
pub const DEFAULT_CREATE_TIMEOUT_S: f64 = 120.0;

/// The most that a function call takes in as stdin and files together, and the most that it fetches.
pub const MAX_FNCALL_DATA_BYTES: usize = 128 * MIB;

/// The most files that a function call takes in, and the most that it fetches.
pub const MAX_FNCALL_FILES: usize = 4096;

/// The longest key of a create, a command or a session.
pub const MAX_KEY_BYTES: usize = 256;

/// The largest screenshot.
pub const MAX_SCREENSHOT_BYTES: usize = 32 * MIB;

/// What a full VM keeps of its serial console, and the most that one call writes there.
pub const MAX_CONSOLE_BYTES: usize = MIB;

/// The most copies that one fork makes.
pub const MAX_FORKS: usize = 256;

/// The checkpoints that one sandbox may hold.
pub const MAX_CHECKPOINTS: usize = 256;

/// The durable checkpoints of one project.
pub const MAX_DURABLE_CHECKPOINTS: usize = 65_536;

/// How long a durable checkpoint is kept, unless it says otherwise: 7 days.
pub const DEFAULT_CHECKPOINT_TTL_S: f64 = 7.0 * 86_400.0;

/// What is kept of a main process's output, half from each end.
pub const MAX_LOG_BYTES: usize = 2 * MIB;

/// What is kept of a job's output, unless it says otherwise. It may ask for up to [`MAX_OUTPUT_BYTES`].
pub const DEFAULT_JOB_LOG_BYTES: usize = MIB;

/// The jobs that may run in one sandbox.
pub const MAX_JOBS: usize = 256;

/// Of all the annotations of one sandbox.
pub const MAX_ANNOTATION_BYTES: usize = 2 * MIB;

/// In one listing of a folder, and in one reading of a watcher.
pub const MAX_LISTED_FILES: usize = 200_000;

/// In one answer to a search. The next search goes on from there.
pub const MAX_SEARCH_RESULTS: u32 = 1000;

/// In one list of what a sandbox has changed, and the bytes of their paths.
pub const MAX_CHANGED_FILES: usize = 10_000;
pub const MAX_CHANGED_PATH_BYTES: usize = MIB;

/// Of one container on one switch.
pub const MAX_NEIGHBOURS: usize = 256;

/// That one name server knows.
pub const MAX_NAMES: usize = 16_384;

/// What is kept of a health check's output.
pub const MAX_CHECK_OUTPUT_BYTES: usize = 4 * KIB;

/// In one group.
pub const MAX_SERVICES: usize = 64;
pub const MAX_NETWORKS: usize = 16;

/// Of one service on one network.
pub const MAX_ALIASES: usize = 32;

/// Of one sandbox, or of one command.
pub const MAX_MOUNTS: usize = 64;

/// The largest user or group id in a sandbox.
pub const MAX_ID: u32 = (1 << 31) - 2;

/// How many times its timeout a command may take while the platform holds it back. Past that the node is overloaded.
pub const MAX_STRETCH: u32 = 20;

/// Any busy host holds a command back for some multiples of a very short timeout.
pub const MIN_STRETCHED: Duration = Duration::from_secs(10);

/// The longest that `timeout` can last on the wall clock, outside pauses.
pub fn stretched(timeout: Duration) -> Duration {
    (timeout * MAX_STRETCH).max(MIN_STRETCHED)
}

/// Gives `value`, or a fault that names it as `what`.
pub fn within<T: PartialOrd + Display>(what: &str, value: T, range: RangeInclusive<T>) -> Result<T, Fault> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Fault::invalid(format!("{what} must be from {} to {}, not {value}", range.start(), range.end())))
}

/// Of a node, where each MIG slice is one.
pub const MAX_GPUS: u32 = 256;
