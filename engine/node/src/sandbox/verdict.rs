//! The one exit: every outcome of a call on a sandbox, on any backend, leaves through [`Circumstances::judge`].

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::guest::Call;
use dsec_proto::limits::stretched;
use dsec_proto::message::{Exit, Refusal, RefusalKind, Status};
use dsec_proto::{Code, Fault, Result};
use dsec_sched::stall::OUTAGE;
use dsec_sched::{Ending, Lifecycle, State};
use futures_lite::future;
use futures_util::future::try_join_all;

use super::clock::Reading;
use super::marks::Marks;
use super::{Environment, Sandbox};
use crate::backend::AGENT_GRACE;
use crate::disk::Disk;
use crate::layers::Held;
use crate::refusals;
use crate::state::{START_UNIX_S, now_unix_s};
use crate::stopwatch::store_was_away;

/// Writes may be failing with less than this free, or less than an eighth of a small limit.
const DISK_FULL_BELOW_BYTES: u64 = 1 << 20;

/// An agent that allows only for pauses has timed a command fairly if all else held it back for less than this share.
const NEGLIGIBLE_STALL: f64 = 0.1;

/// An agent that has had this much fair time past a timeout, and has not ended the command, no longer runs.
const HUNG_AFTER: Duration = Duration::from_secs(60);

const KILLED: i32 = 128 + 9;
const TERMINATED: i32 = 128 + 15;

/// How things stood when a call began.
#[derive(Debug)]
pub struct Circumstances<'a> {
    sandbox: &'a Sandbox,
    disk: &'a Disk,
    /// The others of its group, whose faults are its own.
    peers: Vec<Rc<Sandbox>>,
    /// Any fault since these is one of the call's.
    pub(super) marks: Marks,
    clock: Reading,
    paused: Duration,
    signals: u64,
    /// For a command that began under an earlier engine: how long there was none.
    engine_outage: Option<Duration>,
}

impl<'a> Circumstances<'a> {
    /// `adopted` says that the call began under an earlier engine, no sooner than that Unix time.
    pub fn note(env: &'a Environment, sandbox: &'a Sandbox, adopted: Option<f64>) -> Self {
        let is_from_earlier_engine =
            adopted.is_some() && sandbox.context.about.created_unix_s < *START_UNIX_S;
        let outage = || env.engine_ended.and_then(|ended| ended.elapsed().ok()).unwrap_or_default();
        Self {
            sandbox,
            disk: &env.disk,
            peers: sandbox.peers(),
            marks: Marks::note(&env.disk, sandbox, adopted),
            clock: sandbox.clock.read(),
            paused: sandbox.time_paused(),
            signals: sandbox.signals.get(),
            engine_outage: is_from_earlier_engine.then(outage),
        }
    }

    /// While its group starts, when the others may have no agents yet. The group is not made if any has failed.
    pub fn note_alone(env: &'a Environment, sandbox: &'a Sandbox) -> Self {
        Self { peers: Vec::new(), ..Self::note(env, sandbox, None) }
    }

    /// Runs the sandbox's clock, and ends the sandbox if `command` goes unanswered for far longer than its timeout
    /// can stretch. It never resolves.
    pub async fn watch<T>(&self, command: &Call, timeout: Option<Duration>) -> T {
        let Sandbox { context, clock, .. } = self.sandbox;
        let guard = async {
            if let Some(timeout) = timeout {
                context.stillness.sleep(stretched(timeout) + AGENT_GRACE).await;
                // A caller that is slow to take the output is no fault of the agent's.
                if !command.was_answered() {
                    context.lose("its agent did not end a command at its timeout");
                }
            }
            future::pending().await
        };
        // The real root can hang its kernel.
        let hang = async {
            if let Some(timeout) = timeout.filter(|_| context.about.spec.privileged)
                && clock.count(timeout + HUNG_AFTER).await.is_ok()
                && !command.was_answered()
            {
                context.crash("its guest has stopped answering");
            }
            future::pending().await
        };
        future::or(clock.run_for(timeout), future::or(guard, hang)).await
    }

    /// `has_failed` says whether an outcome is one that a program's own deadline could have brought about.
    pub async fn judge<T>(&self, mut outcome: Result<T>, has_failed: impl FnOnce(&T) -> bool) -> Result<T> {
        let Sandbox { context, clock, .. } = self.sandbox;
        let had_no_effect = outcome.as_ref().is_err_and(|fault| fault.had_no_effect);
        if !self.peers.is_empty() && !had_no_effect {
            outcome = Box::pin(self.check_peers()).await.and(outcome);
        }
        clock.settle().await;
        if outcome.as_ref().is_ok_and(has_failed) && self.may_have_waited_out_an_outage() {
            context.taint(store_was_away());
        }
        if let (Err(cause), false) = (self.disk.check_since(self.marks.disk), had_no_effect) {
            context.taint(cause);
        }
        if context.about.spec.gpus > 0
            && !had_no_effect
            && let Err(cause) = self.sandbox.instance.check_gpus().await
        {
            context.taint(cause);
        }
        let is_tainted = self.sandbox.life(Lifecycle::state) == Some(State::Ended(Ending::Tainted));
        let judged = match context.layers().map_or(Ok(()), Held::check_served).and(context.heed(outcome)) {
            _ if is_tainted => Err(context.state.read().fault_for_calls(context.about.id)),
            Ok(_) if self.sandbox.is_winding_down.get() => {
                Err(Fault::new(Code::SandboxNotFound, format!("sandbox {} was stopped", context.about.name)))
            }
            outcome => outcome,
        };
        // An agent must not pass for a lost connection, which clients repeat.
        judged.map_err(|fault| Fault {
            had_no_effect,
            errno: if fault.is_loss() { 0 } else { fault.errno },
            ..fault
        })
    }

    pub async fn judge_command(&self, mut outcome: Result<Exit>, timeout: Option<Duration>) -> Result<Exit> {
        let Sandbox { context, clock, .. } = self.sandbox;
        if let Ok(exit) = &mut outcome {
            self.take_refusals(exit);
            outcome = context.network.check_since(self.marks.network).await.and(outcome);
        }
        // The clock notices a container's reader that is killed while it waits. Of a guest's, only the caller's own
        // kills are known.
        let is_kill_known =
            self.sandbox.instance.agent().is_some() || self.sandbox.signals.get() > self.signals;
        let is_excused = |code| is_kill_known && [KILLED, TERMINATED].contains(&code);
        let has_failed = |exit: &Exit| {
            may_have_failed(exit) && exit.status != Status::TimedOut && !is_excused(exit.exit_code)
        };
        let exit = self.judge(outcome, has_failed).await?;
        let duration = Duration::try_from_secs_f64(exit.duration_s).unwrap_or_default();
        let unwatched = self.engine_outage.unwrap_or_default().min(duration);
        let stalled = clock.read().stalled - self.clock.stalled + unwatched;
        let paused = self.sandbox.time_paused().saturating_sub(self.paused);
        let was_cheated = |timeout: Duration| stalled > paused + timeout.mul_f64(NEGLIGIBLE_STALL);
        if exit.status == Status::TimedOut && clock.is_unheard() && timeout.is_some_and(was_cheated) {
            let message = format!(
                "the command was held back for {stalled:.1?}, and its sandbox's agent is too old to allow for that"
            );
            return Err(Fault::new(Code::Unavailable, message));
        }
        Ok(Exit { stalled_s: stalled.as_secs_f64(), ..exit })
    }

    /// Only a service's own agent knows at once that the host has killed one of its processes.
    async fn check_peers(&self) -> Result<()> {
        let check = async |peer: &Rc<Sandbox>| {
            let network = &peer.context.network;
            let mark = self.marks.of_peer(peer.id()).unwrap_or_else(|| network.mark(None));
            peer.context.check_untainted().await?;
            network.check_since(mark).await
        };
        try_join_all(self.peers.iter().map(check)).await.map(drop)
    }

    /// While there was no engine, nobody saw whose reads were waiting.
    fn may_have_waited_out_an_outage(&self) -> bool {
        let Sandbox { context, clock, .. } = self.sandbox;
        clock.read().outage_laps > self.marks.outage_laps
            || (self.engine_outage.is_some()
                && self
                    .peers
                    .iter()
                    .map(|peer| &peer.context)
                    .chain([context])
                    .filter_map(|it| it.layers())
                    .any(|held| held.inherited_wait() >= OUTAGE))
    }

    /// Takes those that an agent has sent with a command's end, and adds those that show in it.
    fn take_refusals(&self, exit: &mut Exit) {
        let Sandbox { context, instance, .. } = self.sandbox;
        // Nothing counts the writes that a quota refuses, so this looks for a cause when a command has failed.
        let is_disk_full = || {
            let limit_bytes = context.about.spec.disk_limit_mb << 20;
            let left_bytes =
                instance.disk_used_bytes().map(|used_bytes| limit_bytes.saturating_sub(used_bytes));
            left_bytes.is_some_and(|left_bytes| left_bytes < DISK_FULL_BELOW_BYTES.min(limit_bytes / 8))
        };
        let was_cut = exit.stdout_dropped_bytes > 0 || exit.stderr_dropped_bytes > 0;
        let reached = [("output", was_cut), ("disk", may_have_failed(exit) && is_disk_full())];
        let limits = reached.into_iter().filter(|(_, is_reached)| *is_reached).map(|(name, _)| Refusal {
            kind: RefusalKind::Limit,
            target: name.into(),
            count: 1,
            unix_s: now_unix_s(),
        });
        refusals::record(
            &context.state,
            context.about.id,
            limits.chain(exit.refusals.take().into_iter().flatten()).collect(),
        );
    }
}

/// Of a program that waits at its prompt, nothing tells how its last input fared.
fn may_have_failed(exit: &Exit) -> bool {
    exit.exit_code != 0 && exit.status != Status::Running
}
