//! What goes into the state machine.

use std::sync::Arc;
use std::time::Duration;

use dsec_proto::journal::{self, Created, Finished, Relaunched};
use dsec_proto::message::Exec;
use dsec_proto::{Fault, Result, SandboxId};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Since any fixed moment of this engine's life. Deadlines go by it.
    pub monotonic: Duration,
    /// Only records go by this one.
    pub unix_s: f64,
}

/// Chosen by the driver, and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Debug)]
pub enum Event {
    /// A request is open, and keeps whatever it was granted, until it is closed.
    Request(RequestId, Request),
    Close(RequestId, Closing),
    /// The ends of [`Prepare`](super::Effect::Prepare), of one [`Admit`](super::Effect::Admit), and of
    /// [`Snapshot`](super::Effect::Snapshot).
    Prepared(RequestId, Result<()>),
    Admitted(RequestId, Result<()>),
    Snapshotted(RequestId, Result<()>),
    /// The end of [`Restore`](super::Effect::Restore), by its first member.
    Restored(SandboxId, Result<Vec<Relaunched>>),
    /// News of one sandbox.
    Report(SandboxId, Report),
    /// A sandbox that is alive in the recovered journal was found on the host or, with the reason, was not.
    Found(SandboxId, Result<(), &'static str>),
    /// A record that changes no sandbox's state.
    Record(journal::Body),
    /// So many of the unwritten records are now in the file, or else why none could be written.
    Written(Result<usize>),
    /// The time of [`next_alarm`](super::Sandboxes::next_alarm) has come.
    Alarm,
}

#[derive(Debug)]
pub enum Request {
    /// Answered with `Created`. Closing it as `Done` confirms that the client has the ids.
    Create(Box<Order>),
    /// Answered with `Watching` and then `Finished`, with `Finished` alone, or with `Stream`.
    Exec(SandboxId, Box<Exec>),
    /// Answered with `Granted`.
    Access(SandboxId, Access),
    /// Answered with `Granted`, once its processes stand still.
    Pause(SandboxId),
    /// Takes the memory of one that is paused. Answered with `Emptied`.
    Save(SandboxId),
    /// Takes the memory of one that is paused or idle, for a node that is short of it. Answered with `Emptied`.
    Reclaim(SandboxId),
    /// For a caller that holds an [`Access::Snapshot`] of the sandbox, or of all its group. Answered with `Granted`,
    /// once it is as the checkpoint has it. It goes on without its caller, and a repeat of `attempt` does nothing.
    Rollback { sandbox: SandboxId, checkpoint: String, attempt: u64 },
    /// Answered with `Stopped`, once nothing is left of it.
    Stop(SandboxId),
    /// Answered with `Granted`, once no other request has this name.
    Lock(String),
    /// Answered with `Granted`, once all records so far are written.
    Commit,
}

/// What a request needs of a sandbox. All but the last wait for the end of its adoption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing more. It is not woken.
    Ready,
    /// It is woken. This is for the calls that make room in a sandbox which is at its limit of calls.
    Awake,
    /// It is woken, and is not idle meanwhile.
    Call,
    /// It is woken, and meanwhile is neither paused nor has another snapshot taken.
    Snapshot,
    /// It is not woken, and meanwhile does not leave for another node. It counts against no limit of calls.
    Stay,
    /// The results that its agent held at its adoption have had time to come.
    Handover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    Done,
    /// The client does not want it any more.
    Cancelled,
    /// The client is out of reach, and may come back.
    Disconnected,
}

/// Sandboxes that are made together, or not at all.
#[derive(Debug)]
pub struct Order {
    pub project: String,
    pub source: Source,
    /// Each with the attempt by which a repeat finds it.
    pub members: Vec<(SandboxId, Option<String>)>,
    /// Empty, unless the members are groups: the services of each.
    pub services: Vec<Vec<SandboxId>>,
    /// With the digest of the create, for an order of one.
    pub key: Option<(String, Vec<u8>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    Image(Lifetimes),
    Fork(SandboxId),
    /// They come from another node, and keep their ids and records.
    Move(Lifetimes),
}

/// For how long a sandbox may be idle, and be paused.
#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub idle: Duration,
    pub paused: Duration,
}

/// When a running sandbox is stopped, or paused, however busy it is.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub left: Duration,
    pub pauses: bool,
}

/// The end of an [`Operation`](super::Operation) or of a step, or a loss.
#[derive(Debug)]
pub enum Report {
    Launched(Result<Box<Launched>>),
    Rejoined(Result<Rejoined>),
    /// With whether some of its memory is in swap.
    Settled(Result<bool>),
    Frozen(Result<()>),
    Emptied(Result<Freed>),
    /// It may not stay frozen with its memory, and is to be woken.
    NotSaved(Fault),
    Loaded(Result<()>),
    Thawed(Result<()>),
    Collected,
    Unlinked,
    Removed,
    /// A step's result, whole, ahead of its record. Callers need not wait for long output to be saved.
    Exited(Arc<Finished>),
    /// The record of a step's result.
    Finished(Box<Finished>),
    /// A client has set it or, with none, taken it away.
    Deadline(Option<Deadline>),
    /// While it is leaving for another node, every request waits. The reporter holds an [`Access::Snapshot`] as that
    /// begins.
    Leaving(bool),
    /// This node has it now.
    Moved(u32),
    /// The platform has failed it, for this reason.
    Lost(String),
    /// Its own root has ended its machine, in this way.
    Crashed(String),
    /// It may have seen this fault, or is about to. Whoever would show it the fault waits for a
    /// [`Commit`](Request::Commit) first.
    Tainted(Fault),
}

#[derive(Debug)]
pub struct Launched {
    /// Without its key and attempt.
    pub record: Created,
    /// The commands that were under way in the original of a fork, and that run on here.
    pub inherited: Vec<Exec>,
    /// The records that follow: where it came from, or all that its last node had.
    pub history: Vec<journal::Body>,
}

#[derive(Debug)]
pub enum Rejoined {
    /// The steps that its agent holds.
    Holding(Vec<Exec>),
    /// It has a new agent, and the steps went with the last.
    Restarted(Fault),
    /// It stays a snapshot until it is woken.
    Saved,
}

/// The memory that a sandbox held before and after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Freed {
    pub before_bytes: u64,
    pub after_bytes: u64,
}

impl Freed {
    pub fn bytes(self) -> u64 {
        self.before_bytes.saturating_sub(self.after_bytes)
    }
}
