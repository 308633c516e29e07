//! A rollback gives a sandbox, or all of a group, new processes and files under the same ids.
//!
//! ```text
//! serving ─▶ results are recorded ─▶ the journal has it as pending ─▶ Restore ─▶ the journal has it as over ─▶ serving
//!                                        an earlier engine's, if it is pending ──▲
//! ```
//!
//! Nothing of the old state is touched until the journal has the rollback, and no call sees the new one until the
//! journal has its end. In between the sandbox is its checkpoint, so a new engine starts over from that.

use dsec_proto::journal::{Marked, Relaunched};
use dsec_proto::message::{Mark, MarkKind};
use dsec_proto::{Code, Fault, Result, SandboxId};

use super::context::{Context, Party};
use super::journal::Position;
use super::state::{Phase, Sandbox};
use super::{Effect, Reply, RequestId, Sandboxes};

#[derive(Debug)]
pub(super) struct Rollback {
    /// Unless an earlier engine began it.
    request: Option<RequestId>,
    checkpoint: String,
    attempt: u64,
    members: Vec<SandboxId>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    /// Callers may have results that only the agents, which are about to go, could give a new engine.
    AwaitingRecords,
    Recording(Position),
    Restoring,
    Confirming(Position),
}

/// What the calls that are under way get.
pub fn rolled_back(id: SandboxId) -> Fault {
    Fault::new(Code::Cancelled, format!("sandbox {id} was rolled back during the call"))
}

impl Sandboxes {
    /// The caller holds an [`Access::Snapshot`](super::Access::Snapshot) of every member.
    pub(super) fn begin_rollback(
        &mut self,
        request: RequestId,
        head: SandboxId,
        checkpoint: String,
        attempt: u64,
    ) {
        let members = self.group_of(head);
        let ended = members.iter().find(|id| self.get(**id).is_none_or(|member| !member.is_serving()));
        if let Err(fault) =
            ended.map_or(self.context.journal.check_writable(), |id| Err(self.end_reason(*id)))
        {
            return self.context.finish(request, Err(fault));
        }
        if self.context.has_rolled_back(head, attempt) {
            return self.context.finish(request, Ok(Reply::Granted));
        }
        for id in &members {
            self.with(*id, |member, _| {
                member.phase = Phase::RollingBack { is_relaunching: false };
                member.life.adopt_call();
            });
        }
        let rollback =
            Rollback { request: Some(request), checkpoint, attempt, members, stage: Stage::AwaitingRecords };
        self.rollbacks.insert(head, rollback);
    }

    /// For a member whose group has a pending rollback in the journal.
    pub(super) fn adopt_rollback(&mut self, head: SandboxId, members: Vec<SandboxId>, pending: Marked) {
        let (checkpoint, attempt) = (pending.mark.checkpoint.unwrap_or_default(), pending.attempt);
        let stage = Stage::Recording(self.context.journal.written());
        self.rollbacks.entry(head).or_insert(Rollback { request: None, checkpoint, attempt, members, stage });
    }

    /// Called whenever a member has been moved on.
    pub(super) fn advance_rollback(&mut self, head: SandboxId) {
        let Some(rollback @ &Rollback { stage, .. }) = self.rollbacks.get(&head) else { return };
        let members: Vec<_> = rollback.members.iter().filter_map(|id| self.get(*id)).collect();
        let has_ended =
            |id: &&SandboxId| self.context.history(**id).is_none_or(|history| !history.is_alive());
        let ended = members.iter().find(|member| member.end_reason().is_some()).map(|member| member.id);
        let next = match (stage, ended.or(rollback.members.iter().find(has_ended).copied())) {
            (Stage::Restoring, _) => return,
            (_, Some(id)) => return self.end_rollback(head, Err(self.end_reason(id))),
            (Stage::AwaitingRecords, _)
                if members.iter().any(|member| member.has_unrecorded_results(&self.context)) =>
            {
                return;
            }
            (Stage::AwaitingRecords, _) => {
                let marked = Marked { is_pending: true, ..rollback.marked(&self.context, head) };
                for id in rollback.members.clone() {
                    self.with(id, |member, _| member.discards_results = true);
                }
                self.context.append(marked);
                Stage::Recording(self.context.commit_patiently(Party::Sandbox(head)))
            }
            // After a restart, each has yet to be found.
            (Stage::Recording(_), _) if members.len() < rollback.members.len() => return,
            // A record whose write has failed is still written when it can be, so there is no way back.
            (Stage::Recording(position) | Stage::Confirming(position), _)
                if self.context.journal.written() < position =>
            {
                return;
            }
            (Stage::Confirming(_), _) => return self.end_rollback(head, Ok(())),
            (Stage::Recording(_), _) => {
                let (members, checkpoint) = (rollback.members.clone(), rollback.checkpoint.clone());
                self.set_relaunching(&members, true);
                self.context.emit(Effect::Restore(members, checkpoint));
                Stage::Restoring
            }
        };
        self.rollbacks.entry(head).and_modify(|rollback| rollback.stage = next);
    }

    pub(super) fn note_restored(&mut self, head: SandboxId, outcome: Result<Vec<Relaunched>>) {
        let members = self.rollbacks[&head].members.clone();
        self.set_relaunching(&members, false);
        let record = |relaunched: Relaunched| self.context.try_append(relaunched);
        if let Err(fault) = outcome.and_then(|all| all.into_iter().try_for_each(record)) {
            return self.end_rollback(head, Err(fault));
        }
        // The head's is last, since that ends the rollback.
        for id in members.into_iter().rev() {
            let marked = self.rollbacks[&head].marked(&self.context, id);
            self.with(id, |member, context| {
                let _ = member.adopt_steps(context, Vec::new(), Some(rolled_back(id)));
                context.append(marked);
            });
        }
        let position = self.context.commit_patiently(Party::Sandbox(head));
        self.rollbacks.entry(head).and_modify(|rollback| rollback.stage = Stage::Confirming(position));
    }

    /// One that has ended meanwhile is removed only once nothing is being made of it.
    fn set_relaunching(&mut self, members: &[SandboxId], is_relaunching: bool) {
        for id in members {
            self.with(*id, |member, context| match member.end_reason() {
                None => member.phase = Phase::RollingBack { is_relaunching },
                Some(_) => member.begin_removal(context),
            });
        }
    }

    fn end_rollback(&mut self, head: SandboxId, outcome: Result<()>) {
        let Some(Rollback { request, members, .. }) = self.rollbacks.remove(&head) else { return };
        for id in members {
            self.with(id, |member, context| match &outcome {
                Ok(()) => {
                    (member.phase, member.discards_results) = (Phase::Serving, false);
                    member.life.finish_call(context.now.monotonic);
                    context.emit(Effect::Adopted(id));
                }
                Err(fault) => {
                    member.lose(context, format_args!("it could not be rolled back ({fault:.1024})"))
                }
            });
        }
        if let Some(request) = request {
            self.context.finish(request, outcome.map(|()| Reply::Granted).map_err(|_| self.end_reason(head)));
        }
    }
}

impl Rollback {
    /// It takes the place of any earlier record of the same attempt.
    fn marked(&self, context: &Context, id: SandboxId) -> Marked {
        let mark =
            Mark { kind: MarkKind::Rollback, checkpoint: Some(self.checkpoint.clone()), ..Mark::default() };
        let new = Marked { attempt: self.attempt, ..context.marked(id, mark) };
        let last = context.history(id).and_then(|history| history.marks().iter().next_back());
        let is_same = |last: &Marked| last.mark.kind == MarkKind::Rollback && last.attempt == self.attempt;
        Marked { number: last.filter(is_same).map_or(new.number, |last| last.number), ..new }
    }
}

impl Sandbox {
    pub(super) fn is_rolling_back(&self) -> bool {
        matches!(self.phase, Phase::RollingBack { .. })
    }
}

impl Context {
    /// The sandbox's next record of that kind, with `mark` at the present end of its trajectory.
    pub(super) fn marked(&self, id: SandboxId, mark: Mark) -> Marked {
        let (number, after_step) =
            self.history(id).map_or((0, 0), |it| (it.marks().next_number(), it.next_number() - 1));
        let mark = Mark { after_step, unix_s: self.now.unix_s, ..mark }.into();
        Marked { sandbox: id.to_string(), number, mark, ..Marked::default() }
    }

    /// Whether a client's request is a repeat. One comes before many other marks can.
    fn has_rolled_back(&self, id: SandboxId, attempt: u64) -> bool {
        const RECENT: usize = 16;
        let mut recent =
            self.history(id).into_iter().flat_map(|history| history.marks().iter().rev().take(RECENT));
        recent.any(|marked| marked.mark.kind == MarkKind::Rollback && marked.attempt == attempt)
    }
}
