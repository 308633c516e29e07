//! The requests that wait for a sandbox, and the changes that they cause. One change runs at a time, and to its end
//! whatever becomes of its caller.
//!
//! | Change | Steps |
//! |---|---|
//! | pause | the journal, `Freeze`. After a failure it is woken |
//! | save or reclaim | `Save` or `Reclaim`, which give way to any call |
//! | wake | `Load`, and if it is paused: the journal, `Thaw` |
//! | snapshot | whatever its holder does, while calls go on |
//!
//! After a crash in the middle of one, the journal decides.

use std::time::Duration;

use dsec_proto::journal::PauseChanged;
use dsec_proto::message::Exec;
use dsec_proto::{Code, Fault, Result};

use super::context::{Context, Open, Party};
use super::journal::Position;
use super::state::{Phase, Sandbox};
use super::{Access, Effect, Freed, Operation, Reply, RequestId};
use crate::{MAX_CALLS, Refusal, State};

/// How long a request waits for its sandbox to be adopted, which needs the store.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(60);

/// The same for one that is being rolled back or moved, which may take all its memory through the store.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(600);

/// The requests that may wait for one sandbox.
const MAX_WAITING: usize = 4096;

#[derive(Debug)]
pub(super) struct Waiter {
    request: RequestId,
    want: Want,
    since: Duration,
}

#[derive(Debug)]
pub(super) enum Want {
    Exec(Box<Exec>),
    Access(Access),
    Pause,
    Save,
    Reclaim,
    Stop,
}

#[derive(Debug)]
pub(super) enum Change {
    RecordingPause(RequestId, Position),
    Freezing(RequestId),
    Emptying {
        request: RequestId,
        is_interrupted: bool,
    },
    /// A wake may undo a failed request, which hears of its fault only then.
    Waking(Wake, Option<(RequestId, Fault)>),
    Snapshot,
}

#[derive(Debug)]
pub(super) enum Wake {
    Loading,
    Recording(Position),
    Thawing,
}

impl Want {
    fn needs_awake(&self) -> bool {
        matches!(self, Self::Exec(_) | Self::Access(Access::Awake | Access::Call | Access::Snapshot))
    }

    fn is_change(&self) -> bool {
        matches!(self, Self::Pause | Self::Save | Self::Reclaim | Self::Access(Access::Snapshot))
    }
}

impl Sandbox {
    pub(super) fn enqueue(&mut self, context: &mut Context, request: RequestId, want: Want) {
        match want {
            Want::Stop => self.ask_to_stop(context, request),
            // An adoption itself may wait for a handover, which takes a second at most.
            _ if self.waiting.len() >= MAX_WAITING && !matches!(want, Want::Access(Access::Handover)) => {
                let message = format!("{MAX_WAITING} calls are waiting for the sandbox already");
                context.finish(request, Err(Fault::new(Code::Overloaded, message)));
            }
            want => self.waiting.push_back(Waiter { request, want, since: context.now.monotonic }),
        }
    }

    /// For one whose group is to be paused.
    pub(super) fn pause_unasked(&mut self, context: &mut Context) {
        const NOBODY: RequestId = RequestId(u64::MAX);
        if !self.is_to_be_paused() {
            self.enqueue(context, NOBODY, Want::Pause);
        }
    }

    pub(super) fn is_to_be_paused(&self) -> bool {
        self.waiting.iter().any(|waiter| matches!(waiter.want, Want::Pause))
    }

    pub(super) fn has_waiting_call(&self) -> bool {
        self.waiting.iter().any(|waiter| waiter.want.needs_awake())
    }

    /// A pause goes ahead without its caller.
    pub(super) fn withdraw(&mut self, request: RequestId) {
        self.waiting.retain(|waiter| waiter.request != request || matches!(waiter.want, Want::Pause));
    }

    pub(super) fn leave(&mut self, context: &Context, access: Access) {
        match access {
            Access::Call => self.life.finish_call(context.now.monotonic),
            Access::Snapshot => drop(self.change.take_if(|change| matches!(change, Change::Snapshot))),
            Access::Stay => self.stays -= 1,
            Access::Ready | Access::Awake | Access::Handover => {}
        }
    }

    /// Each success must be matched by a `finish_call` of its life.
    pub(super) fn begin_call(&mut self) -> Result<()> {
        self.life.begin_call().map_err(|refusal| match refusal {
            Refusal::Ended(_) => self.end_reason().cloned().expect("its life ends with its phase"),
            Refusal::Starting => still_starting(),
            Refusal::TooManyCalls => Fault::new(
                Code::Overloaded,
                format!("{MAX_CALLS} calls are under way in the sandbox already"),
            ),
        })
    }

    pub(super) fn is_waking(&self) -> bool {
        matches!(self.change, Some(Change::Waking(..))) || (self.is_asleep && self.is_wanted_awake())
    }

    fn is_wanted_awake(&self) -> bool {
        self.wants_wake || self.has_waiting_call()
    }

    pub(super) fn waiters_deadline(&self) -> Option<Duration> {
        Some(self.waiting.front()?.since + self.absence()?.0)
    }

    /// If it takes no request for now: how long one waits, and why it then fails.
    fn absence(&self) -> Option<(Duration, &'static str)> {
        match self.phase {
            Phase::RollingBack { .. } => Some((RESTORE_TIMEOUT, "the sandbox is still being rolled back")),
            Phase::Serving | Phase::Adopting if self.is_adopting() || self.standing.is_adopting => {
                Some((ADOPTION_TIMEOUT, "the sandbox is still being adopted after a restart"))
            }
            Phase::Serving if self.is_leaving => {
                Some((RESTORE_TIMEOUT, "the sandbox is still on its way to another node"))
            }
            _ => None,
        }
    }

    /// In the order that they came, so a pause neither overtakes a call nor waits for those behind it.
    pub(super) fn serve_waiters(&mut self, context: &mut Context) {
        for _ in 0..self.waiting.len() {
            let Some(waiter) = self.waiting.pop_front() else { break };
            let unserved = self.serve(context, waiter);
            self.waiting.extend(unserved);
        }
        self.wants_wake &= self.is_asleep;
        if self.wants_wake && self.is_serving() && !self.is_leaving {
            self.wake(context);
        }
    }

    /// Gives the waiter back if it must wait on.
    fn serve(&mut self, context: &mut Context, waiter: Waiter) -> Option<Waiter> {
        let request = waiter.request;
        let is_adopting = self.is_adopting();
        match &waiter.want {
            Want::Access(Access::Handover) if self.awaits_handover(context) => return Some(waiter),
            Want::Access(Access::Handover) => {
                context.finish(request, Ok(Reply::Granted));
                return None;
            }
            // Until it is adopted, its agent may hold keys that the journal lacks. One that has ended has its results.
            Want::Exec(exec) if !is_adopting && self.repeat(context, request, exec) => return None,
            _ => {}
        }
        let refusal = match (&self.phase, self.absence()) {
            (_, Some((timeout, _))) if context.now.monotonic < waiter.since + timeout => return Some(waiter),
            (_, Some((_, why))) => Some(Fault::new(Code::Unavailable, why)),
            (Phase::Launching | Phase::Launched, _) => Some(still_starting()),
            _ => self.end_reason().cloned(),
        };
        if let Some(fault) = refusal {
            context.finish(request, Err(fault));
            return None;
        }
        if waiter.want.needs_awake() && self.is_asleep {
            self.wake(context);
            return Some(waiter);
        }
        // A snapshot does not wait for the others, whose pause may be waiting for their part of it.
        if waiter.want.needs_awake() && !waiter.want.is_change() && self.standing.is_asleep {
            return Some(waiter);
        }
        if waiter.want.is_change() && self.change.is_some() {
            return Some(waiter);
        }
        match waiter.want {
            Want::Exec(exec) => self.start_step(context, request, *exec),
            Want::Access(access) => self.grant(context, request, access),
            Want::Pause => self.pause(context, request),
            Want::Save => self.empty(context, request, Operation::Save, self.is_frozen),
            Want::Reclaim => {
                let is_idle = self.reclaimable_for(context.now.monotonic).is_some();
                self.empty(context, request, Operation::Reclaim, is_idle);
            }
            Want::Stop => unreachable!("a stop waits in a queue of its own"),
        }
        None
    }

    fn grant(&mut self, context: &mut Context, request: RequestId, access: Access) {
        match access {
            Access::Call => {
                if let Err(fault) = self.begin_call() {
                    return context.finish(request, Err(fault));
                }
            }
            Access::Snapshot => self.change = Some(Change::Snapshot),
            Access::Stay => self.stays += 1,
            Access::Ready | Access::Awake | Access::Handover => {}
        }
        context.reply(request, Reply::Granted, Open::Holding(self.id, access));
    }

    fn pause(&mut self, context: &mut Context, request: RequestId) {
        if self.is_frozen {
            return context.finish(request, Ok(Reply::Granted));
        }
        self.life.pause(context.now.monotonic, self.lifetimes.paused);
        self.is_asleep = true;
        let position = self.record_pause(context, Some(context.now.unix_s));
        self.change = Some(Change::RecordingPause(request, position));
    }

    fn empty(&mut self, context: &mut Context, request: RequestId, operation: Operation, is_at_rest: bool) {
        if !is_at_rest || self.is_wanted_awake() {
            return context.finish(request, Ok(Reply::Emptied(None)));
        }
        self.is_asleep = true;
        self.change = Some(Change::Emptying { request, is_interrupted: false });
        self.operate(context, operation);
    }

    /// Begins a wake, or hastens what stands in its way.
    fn wake(&mut self, context: &mut Context) {
        match &mut self.change {
            None => self.begin_wake(context, None),
            Some(Change::Emptying { is_interrupted: is_interrupted @ false, .. }) => {
                *is_interrupted = true;
                context.emit(Effect::Interrupt(self.id));
            }
            Some(_) => {}
        }
    }

    fn begin_wake(&mut self, context: &mut Context, failed: Option<(RequestId, Fault)>) {
        self.change = Some(Change::Waking(Wake::Loading, failed));
        self.operate(context, Operation::Load);
    }

    /// Goes on with a change whose record has been written, or could not be.
    pub(super) fn advance_change(&mut self, context: &mut Context) {
        match &mut self.change {
            &mut Some(Change::RecordingPause(request, position)) => match context.journal.outcome(position) {
                Some(Ok(())) => {
                    self.change = Some(Change::Freezing(request));
                    self.operate(context, Operation::Freeze);
                }
                Some(Err(fault)) => self.begin_wake(context, Some((request, fault))),
                None => {}
            },
            Some(Change::Waking(wake, _)) => {
                // A full disk must not keep it paused. The record is written once it can be.
                if matches!(wake, Wake::Recording(position) if context.journal.outcome(*position).is_some()) {
                    *wake = Wake::Thawing;
                    self.operate(context, Operation::Thaw);
                }
            }
            _ => {}
        }
    }

    pub(super) fn note_frozen(&mut self, context: &mut Context, outcome: Result<()>) {
        let Some(Change::Freezing(request)) = self.change.take() else { unreachable!("it was freezing") };
        match outcome {
            Ok(()) => {
                self.is_frozen = true;
                context.finish(request, Ok(Reply::Granted));
            }
            Err(fault) => self.begin_wake(context, Some((request, fault))),
        }
    }

    pub(super) fn note_emptied(&mut self, context: &mut Context, outcome: Result<Freed>) {
        let Some(Change::Emptying { request, .. }) = self.change.take() else {
            unreachable!("it was emptying")
        };
        self.life.note_reclaimed(context.now.monotonic);
        context.finish(request, outcome.map(|freed| Reply::Emptied(Some(freed))));
    }

    pub(super) fn note_not_saved(&mut self, context: &mut Context, fault: Fault) {
        let Some(Change::Emptying { request, .. }) = self.change.take() else {
            unreachable!("it was saving")
        };
        self.begin_wake(context, Some((request, fault)));
    }

    pub(super) fn note_loaded(&mut self, context: &mut Context, outcome: Result<()>) {
        if outcome.is_err() || self.life.state() != State::Paused {
            return self.note_woken(context, outcome);
        }
        self.is_frozen = false;
        let position = self.record_pause(context, None);
        let Some(Change::Waking(wake, _)) = &mut self.change else { unreachable!("it was waking") };
        *wake = Wake::Recording(position);
    }

    pub(super) fn note_woken(&mut self, context: &mut Context, outcome: Result<()>) {
        let Some(Change::Waking(_, failed)) = self.change.take() else { unreachable!("it was waking") };
        self.wants_wake = false;
        if let Some((request, fault)) = failed {
            context.finish(request, outcome.clone().and(Err(fault)));
        }
        match outcome {
            Ok(()) => {
                self.life.resume(context.now.monotonic);
                self.is_asleep = false;
            }
            Err(fault) if self.group.is_some() => {
                self.lose(context, format_args!("it could not be woken ({fault:.256})"))
            }
            // The next call tries again.
            Err(fault) => self.waiting.retain(|waiter| {
                let has_failed = waiter.want.needs_awake();
                has_failed.then(|| context.finish(waiter.request, Err(fault.clone()))).is_none()
            }),
        }
    }

    /// For a sandbox that has ended.
    pub(super) fn drop_change(&mut self, context: &mut Context, reason: &Fault) {
        if let Some(
            Change::RecordingPause(request, _)
            | Change::Freezing(request)
            | Change::Emptying { request, .. }
            | Change::Waking(_, Some((request, _))),
        ) = self.change.take()
        {
            context.finish(request, Err(reason.clone()));
        }
    }

    fn record_pause(&self, context: &mut Context, paused_unix_s: Option<f64>) -> Position {
        context.append(PauseChanged { sandbox: self.id.to_string(), paused_unix_s });
        context.commit(Party::Sandbox(self.id))
    }
}

fn still_starting() -> Fault {
    Fault::new(Code::Unavailable, "the sandbox is still starting")
}
