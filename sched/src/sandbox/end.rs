//! A sandbox's end. The first reason stands, and the removal then runs through whatever fails on the way.

use std::fmt::Display;
use std::time::Duration;

use dsec_journal::History;
use dsec_proto::journal::Ended;
use dsec_proto::message::Blame;
use dsec_proto::{Code, Fault};

use super::context::{Context, Party};
use super::journal::Position;
use super::state::{Phase, Sandbox};
use super::{Effect, Operation, Reply, RequestId};
use crate::{Ending, State};

/// How long a stop waits for an adoption. Until then, an agent may have the only record of results that its client
/// has had.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a removal waits for the journal. Stopping is how a user makes room on a full disk.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(2);

/// It has room for the last lines of a guest's console.
const MAX_REASON_CHARS: usize = 32_000;

#[derive(Debug, Default)]
pub(super) struct Stopping {
    requests: Vec<RequestId>,
    /// Of the first one's wait for an adoption.
    deadline: Option<Duration>,
    is_collecting: bool,
}

impl Stopping {
    pub(super) fn is_wanted(&self) -> bool {
        self.is_collecting || !self.requests.is_empty()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Removal {
    /// What is still being made could not be removed.
    AwaitingLaunch,
    Unlinking,
    /// Results come first: once the end is written, no later engine asks the agent for them.
    AwaitingResults {
        deadline: Duration,
    },
    /// The agent goes only after the journal has what it holds.
    Recording {
        deadline: Duration,
        position: Position,
    },
    Removing,
}

impl Sandbox {
    pub(super) fn ask_to_stop(&mut self, context: &Context, request: RequestId) {
        self.stopping.requests.push(request);
        self.stopping.deadline.get_or_insert(context.now.monotonic + ADOPTION_TIMEOUT);
    }

    pub(super) fn lose(&mut self, context: &mut Context, why: impl Display) {
        self.end(context, Ending::Lost, self.loss(why));
    }

    /// Its own root has ended its machine.
    pub(super) fn crash(&mut self, context: &mut Context, how: impl Display) {
        self.end(context, Ending::Lost, self.loss(how).by_workload());
    }

    fn loss(&self, why: impl Display) -> Fault {
        Fault::new(Code::SandboxLost, format!("sandbox {} was lost: {why}", self.id))
    }

    /// No later call could have a result, so it ends. Its end is recorded at once, since results no longer matter and
    /// the next engine must not adopt it. The calls under way fail with `cause`.
    pub(super) fn taint(&mut self, context: &mut Context, cause: Fault) {
        if self.taint.is_some() {
            return;
        }
        let message = format!("sandbox {} was tainted, and so ended: {cause:.1024}", self.id);
        let cause = Fault { message: message.clone(), blame: Blame::Platform, had_no_effect: false, ..cause };
        self.taint = Some(cause.into());
        self.end(context, Ending::Tainted, Fault::new(Code::SandboxLost, message));
        if context.history(self.id).is_some() {
            self.fail_unadopted_steps(context);
            self.record_end(context);
        }
    }

    /// Clients take its fault for a lost connection, and so ask their gateway again.
    pub(super) fn end_by_move(&mut self, context: &mut Context, node: u32) {
        self.moved_to = Some(node);
        let message =
            format!("sandbox {} has moved to the node {node:08x}, and a gateway finds it there", self.id);
        self.end(context, Ending::Stopped, Fault::new(Code::Unavailable, message).into_loss());
    }

    /// For one that no client has the id of.
    pub(super) fn abandon(&mut self, context: &mut Context) {
        self.end_as(context, Ending::Abandoned, "was given up by its creator");
    }

    fn end_as(&mut self, context: &mut Context, ending: Ending, why: impl Display) {
        self.end(context, ending, Fault::new(Code::SandboxNotFound, format!("sandbox {} {why}", self.id)));
    }

    pub(super) fn end(&mut self, context: &mut Context, ending: Ending, reason: Fault) {
        if !self.life.end(ending) {
            return;
        }
        // An agent may have written it, and it goes into a record.
        let reason = Fault { message: format!("{:.MAX_REASON_CHARS$}", reason.message), ..reason };
        let for_calls = self.taint.as_deref().unwrap_or(&reason).clone();
        context.emit(Effect::End(self.id, ending, for_calls.clone()));
        self.drop_change(context, &for_calls);
        let is_launching =
            matches!(self.phase, Phase::Launching | Phase::RollingBack { is_relaunching: true });
        context.due.extend(self.order.map(|order| Party::Refused(order, for_calls)));
        context.due.push_back(Party::Sandbox(self.id));
        self.phase = Phase::Ended(reason, Removal::AwaitingLaunch);
        if !is_launching {
            self.begin_removal(context);
        }
    }

    pub(super) fn begin_removal(&mut self, context: &mut Context) {
        self.set_removal(Removal::Unlinking);
        self.operate(context, Operation::Unlink);
    }

    pub(super) fn advance_end(&mut self, context: &mut Context) {
        let now = context.now.monotonic;
        let is_asked = !self.stopping.requests.is_empty();
        match &self.phase {
            Phase::Ended(_, removal) => self.advance_removal(context, *removal),
            Phase::Launching | Phase::Launched if is_asked => {
                self.end_as(context, Ending::Stopped, "was stopped")
            }
            // Another node may have it already, so a stop or an expiry waits to hear where it is.
            _ if self.stopping.is_collecting || self.is_rolling_back() || self.is_leaving => {}
            phase => {
                let is_adopting = matches!(phase, Phase::Adopting)
                    || self.awaits_handover(context)
                    || self.standing.is_adopting
                    || self.standing.awaits_handover;
                let may_stop = is_asked && (!is_adopting || self.stopping.deadline <= Some(now));
                if may_stop || self.has_expired(now) || self.is_due_to_stop(now) {
                    self.stopping.is_collecting = true;
                    self.operate(context, Operation::Collect);
                }
            }
        }
    }

    /// A call may have come meanwhile, and saved it from expiry.
    pub(super) fn note_collected(&mut self, context: &mut Context) {
        self.stopping.is_collecting = false;
        if !self.stopping.requests.is_empty() {
            self.end_as(context, Ending::Stopped, "was stopped");
        } else if self.is_due_to_stop(context.now.monotonic) {
            self.end_as(context, Ending::Expired, "was stopped at its deadline");
        } else if self.has_expired(context.now.monotonic) {
            let (state, limit, time) = match self.life.state() {
                State::Paused => ("paused", "ttl_paused_stop", self.lifetimes.paused),
                _ => ("idle", "ttl_running_stop", self.lifetimes.idle),
            };
            let why = format!("was stopped after it was {state} for its {limit} of {} s", time.as_secs_f64());
            self.end_as(context, Ending::Expired, why);
        }
    }

    fn has_expired(&self, now: Duration) -> bool {
        self.life.next_check(now).is_none()
            && !self.is_waking()
            && !self.standing.is_busy
            && !self.standing.is_adopting
    }

    pub(super) fn note_unlinked(&mut self, context: &Context) {
        self.set_removal(Removal::AwaitingResults { deadline: context.now.monotonic + JOURNAL_TIMEOUT });
    }

    fn advance_removal(&mut self, context: &mut Context, removal: Removal) {
        let now = context.now;
        match removal {
            Removal::AwaitingResults { .. } if context.history(self.id).is_none() => self.remove(context),
            Removal::AwaitingResults { deadline }
                if deadline <= now.monotonic || !self.has_unrecorded_steps() =>
            {
                self.record_end(context);
                let recording =
                    Removal::Recording { deadline, position: context.commit(Party::Sandbox(self.id)) };
                self.set_removal(recording);
                self.advance_removal(context, recording);
            }
            Removal::Recording { deadline, position }
                if deadline <= now.monotonic || context.journal.outcome(position).is_some() =>
            {
                self.remove(context);
            }
            _ => {}
        }
    }

    fn record_end(&self, context: &mut Context) {
        if context.history(self.id).is_some_and(History::is_alive) {
            context.append(Ended {
                sandbox: self.id.to_string(),
                unix_s: context.now.unix_s,
                reason: self.end_reason().cloned().expect("it has ended").into(),
                frees_key: self.was_given_up(),
                moved_to: self.moved_to,
            });
        }
    }

    fn remove(&mut self, context: &mut Context) {
        if self.is_infra() && self.standing.has_services {
            return;
        }
        self.set_removal(Removal::Removing);
        self.operate(context, Operation::Remove);
    }

    /// Nothing is left of it on the host.
    pub(super) fn release(mut self: Box<Self>, context: &mut Context) {
        let reason = self.end_reason().cloned().expect("only one that has ended is removed");
        self.clear_alarm(context);
        self.dismiss_watchers(context, &reason);
        self.serve_waiters(context);
        context.emit(Effect::Release(self.id));
        context.advance_rest_of(self.group.as_ref());
        let was_stopped = self.life.state() == State::Ended(Ending::Stopped);
        for (place, request) in self.stopping.requests.into_iter().enumerate() {
            let stopped = Ok(Reply::Stopped(was_stopped && place == 0));
            context.finish(request, self.moved_to.map_or(stopped, |_| Err(reason.clone())));
        }
    }

    pub(super) fn end_deadlines(&self, now: Duration) -> impl Iterator<Item = Duration> {
        let own = match self.phase {
            Phase::Ended(_, Removal::AwaitingResults { deadline } | Removal::Recording { deadline, .. }) => {
                Some(deadline)
            }
            Phase::Ended(..) => None,
            _ if self.is_leaving => None,
            _ => self.life.next_check(now),
        };
        own.into_iter().chain(self.stopping.deadline)
    }

    fn set_removal(&mut self, next: Removal) {
        let Phase::Ended(_, removal) = &mut self.phase else {
            unreachable!("only one that has ended is removed")
        };
        *removal = next;
    }
}
