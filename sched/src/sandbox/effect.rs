//! What comes out of the state machine. A driver begins effects in their order, and may finish them in any.

use std::sync::Arc;

use dsec_journal::Record;
use dsec_proto::journal::Finished;
use dsec_proto::message::Exec;
use dsec_proto::{Fault, Result, SandboxId};

use super::{Freed, RequestId};
use crate::Ending;

#[derive(Debug)]
pub enum Effect {
    /// A fault is a request's last reply.
    Reply(RequestId, Result<Reply>),
    /// The journal has records to write. Unless it is urgent, more may gather first.
    Write {
        is_urgent: bool,
    },

    /// Check that the node can serve an order, and fetch its image.
    Prepare(RequestId),
    /// Wait for a permit for one of its members. It must be held, or waited for, until `Release`.
    Admit(RequestId, SandboxId),
    /// Take the snapshot of the original that a fork's members start from, under an
    /// [`Access::Snapshot`](super::Access::Snapshot) as a pack does.
    Snapshot(RequestId, SandboxId),
    /// Start a member. It is reported even if the sandbox ends first.
    Launch(RequestId, SandboxId),
    /// The last effect of every order: its image or snapshot is needed no longer.
    Discard(RequestId),

    /// Fail the calls of a sandbox or of a whole group, remove all that it has on the host, and launch it from this
    /// checkpoint. It is reported even if the sandbox ends first.
    Restore(Vec<SandboxId>, String),

    Operate(SandboxId, Operation),
    /// Cut short the `Save` or `Reclaim` that is under way, if it can be.
    Interrupt(SandboxId),
    /// Its adoption, or its rollback, is over.
    Adopted(SandboxId),
    /// It has ended: fail its calls with this.
    End(SandboxId, Ending, Fault),
    /// Give up its permit, and forget it.
    Release(SandboxId),

    /// Have the agent run a step, or join the one of that number which it holds.
    Run(SandboxId, Box<Run>),
    /// Kill a step, and report it as this fault. If it was adopted and its agent has a result, that stands: a client
    /// may have had it from the earlier engine.
    Cancel(SandboxId, u64, Fault),
    /// The step's result is in the journal, so the agent can let go of it.
    Forget(SandboxId, u64),
}

/// Work on one sandbox, which ends in the [`Report`](super::Report) of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Reach the agent that an earlier engine left. One that `may_stay_saved` need not be restored for that.
    Rejoin {
        may_stay_saved: bool,
    },
    /// Undo whatever the earlier engine was killed in the middle of.
    Settle {
        is_paused: bool,
    },
    /// Stop its processes, and the clock of their timeouts.
    Freeze,
    /// These two end in `Emptied`. The first is for one that is frozen. It may leave that as no more than a
    /// snapshot, or end in `NotSaved`.
    Save,
    Reclaim,
    /// Undo `Save` or `Reclaim`.
    Load,
    Thaw,
    /// Fetch the refusals that its agent has counted.
    Collect,
    /// Take it off the network.
    Unlink,
    /// Kill its processes, and delete all that it has on the host.
    Remove,
}

#[derive(Debug)]
pub struct Run {
    /// With its step's number.
    pub exec: Exec,
    /// The command's own record, if it is too long for the journal and goes to a file.
    pub whole: Option<Record>,
    /// If it began under an earlier engine or in another sandbox: no sooner than this Unix time.
    pub adopted: Option<f64>,
}

#[derive(Debug)]
pub enum Reply {
    Granted,
    Created(Vec<SandboxId>),
    /// The command is this step. Its input may be fed to it now.
    Watching(u64),
    Finished(Arc<Finished>),
    /// The caller runs the step itself, and reports it as `Finished`.
    Stream(u64, Box<Run>),
    /// Nothing, if a call came first.
    Emptied(Option<Freed>),
    /// With whether it was this request that ended it.
    Stopped(bool),
}
