//! One sandbox's state.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use dsec_proto::journal::Finished;
use dsec_proto::{Fault, SandboxId};

use super::context::Context;
use super::deadline::Due;
use super::end::{Removal, Stopping};
use super::group::{Members, Standing};
use super::pause::{Change, Waiter};
use super::steps::{Step, StepDeadlines};
use super::{Effect, Lifetimes, Operation, Report, RequestId};
use crate::{Ending, Lifecycle, State};

#[derive(Debug)]
pub struct Sandbox {
    pub(super) id: SandboxId,
    pub(super) lifetimes: Lifetimes,
    pub(super) due: Option<Due>,
    pub(super) life: Lifecycle,
    pub(super) phase: Phase,
    pub(super) group: Option<Members>,
    pub(super) standing: Standing,
    /// The order that is making it, until that gives its id to a client.
    pub(super) order: Option<RequestId>,
    /// The orders that have been given its id, and have not let go of it.
    pub(super) claims: u32,
    pub(super) waiting: VecDeque<Waiter>,
    pub(super) change: Option<Change>,
    /// From the start of a pause or a reclaim to the end of the next wake.
    pub(super) is_asleep: bool,
    /// Its processes are known to stand still. One that is paused may run, if its pause and then its wake have failed.
    pub(super) is_frozen: bool,
    /// It is to be woken, although no request waits for that.
    pub(super) wants_wake: bool,
    /// Those whose results are not yet in the journal's index.
    pub(super) steps: BTreeMap<u64, Step>,
    pub(super) deadlines: StepDeadlines,
    /// The requests that keep it on this node.
    pub(super) stays: u32,
    pub(super) is_leaving: bool,
    /// From the record of a rollback to its end.
    pub(super) discards_results: bool,
    pub(super) moved_to: Option<u32>,
    pub(super) stopping: Stopping,
    /// The fault that it may have seen.
    pub(super) taint: Option<Box<Fault>>,
    /// Its entry in the shard's alarms.
    pub(super) alarm: Option<Duration>,
}

#[derive(Debug)]
pub(super) enum Phase {
    Launching,
    /// It waits for the other members of its order, and for the journal.
    Launched,
    Adopting,
    Serving,
    RollingBack {
        is_relaunching: bool,
    },
    /// With what every call now gets.
    Ended(Fault, Removal),
}

impl Sandbox {
    pub(super) fn new(id: SandboxId, lifetimes: Lifetimes, phase: Phase) -> Self {
        Self {
            id,
            lifetimes,
            due: None,
            life: Lifecycle::new(lifetimes.idle),
            phase,
            group: None,
            standing: Standing::default(),
            order: None,
            claims: 0,
            waiting: VecDeque::new(),
            change: None,
            is_asleep: false,
            is_frozen: false,
            wants_wake: false,
            steps: BTreeMap::new(),
            deadlines: StepDeadlines::default(),
            stays: 0,
            is_leaving: false,
            discards_results: false,
            moved_to: None,
            stopping: Stopping::default(),
            taint: None,
            alarm: None,
        }
    }

    pub fn id(&self) -> SandboxId {
        self.id
    }

    pub fn life(&self) -> &Lifecycle {
        &self.life
    }

    pub fn end_reason(&self) -> Option<&Fault> {
        if let Phase::Ended(reason, _) = &self.phase { Some(reason) } else { None }
    }

    /// Its agent is not yet this engine's, as after a restart or in a rollback.
    pub fn is_adopting(&self) -> bool {
        matches!(self.phase, Phase::Adopting | Phase::RollingBack { .. })
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// No call is under way in it, or waits for it.
    pub fn may_leave(&self) -> bool {
        self.is_serving()
            && self.life.calls() + self.stays == 0
            && self.steps.is_empty()
            && self.waiting.is_empty()
            && !self.stopping.is_wanted()
    }

    /// It has been created or adopted, and has not ended.
    pub(super) fn is_serving(&self) -> bool {
        matches!(self.phase, Phase::Serving)
    }

    /// It has ended, and no client has its id. Its key is free for another.
    pub(super) fn was_given_up(&self) -> bool {
        self.life.state() == State::Ended(Ending::Abandoned)
            || (self.order.is_some() && self.end_reason().is_some())
    }

    /// For how long it has been idle or paused, if the node may take its memory now.
    pub fn reclaimable_for(&self, now: Duration) -> Option<Duration> {
        self.life
            .reclaimable_for(now)
            .filter(|_| self.is_serving() && !self.standing.is_busy && !self.is_leaving)
    }

    /// The numbers of the steps whose results are not yet in the journal's index.
    pub fn running_steps(&self) -> impl Iterator<Item = u64> {
        self.steps.keys().copied()
    }

    /// The result of such a step, if it has one.
    pub fn early_result(&self, step: u64) -> Option<&Finished> {
        self.steps.get(&step)?.result.as_deref()
    }

    pub(super) fn operate(&self, context: &mut Context, operation: Operation) {
        context.emit(Effect::Operate(self.id, operation));
    }

    pub(super) fn hear(&mut self, context: &mut Context, report: Report) {
        match report {
            Report::Exited(result) => self.note_exit(context, &result),
            Report::Finished(finished) => self.note_finish(context, *finished),
            Report::Unlinked => self.note_unlinked(context),
            Report::Tainted(cause) => self.taint(context, cause),
            // What was under way when it ended no longer matters.
            _ if self.end_reason().is_some() => {}
            Report::Deadline(deadline) => self.set_deadline(context, deadline),
            Report::Leaving(is_leaving) => self.is_leaving = is_leaving,
            Report::Moved(node) => self.end_by_move(context, node),
            Report::Lost(why) => self.lose(context, why),
            Report::Crashed(how) => self.crash(context, how),
            Report::Rejoined(outcome) => self.note_rejoined(context, outcome),
            Report::Settled(outcome) => self.note_settled(context, outcome),
            Report::Frozen(outcome) => self.note_frozen(context, outcome),
            Report::Emptied(outcome) => self.note_emptied(context, outcome),
            Report::NotSaved(fault) => self.note_not_saved(context, fault),
            Report::Loaded(outcome) => self.note_loaded(context, outcome),
            Report::Thawed(outcome) => self.note_woken(context, outcome),
            Report::Collected => self.note_collected(context),
            Report::Launched(_) | Report::Removed => unreachable!("the shard's own state takes these"),
        }
    }

    /// Does all that can be done now. It is harmless at any time.
    pub(super) fn advance(&mut self, context: &mut Context) {
        self.advance_steps(context);
        self.advance_change(context);
        self.advance_deadline(context);
        self.serve_waiters(context);
        self.advance_end(context);
        self.set_alarm(context);
    }

    /// An alarm that would ring too soon is left alone, so that a call need not touch it.
    fn set_alarm(&mut self, context: &mut Context) {
        let now = context.now.monotonic;
        let deadlines =
            self.deadlines.next().chain(self.waiters_deadline()).chain(self.due.map(|due| due.at));
        let next = deadlines.chain(self.end_deadlines(now)).filter(|deadline| *deadline > now).min();
        if let Some(next) = next.filter(|next| self.alarm.is_none_or(|alarm| *next < alarm)) {
            self.clear_alarm(context);
            context.alarms.insert((*self.alarm.insert(next), self.id));
        }
    }

    pub(super) fn clear_alarm(&mut self, context: &mut Context) {
        if let Some(alarm) = self.alarm.take() {
            context.alarms.remove(&(alarm, self.id));
        }
    }
}
