//! Creates and forks. A sandbox is in the journal before any client has its id.
//!
//! Orders with the same key or attempt go one at a time, so a repeat finds what the first has made. Until a client
//! confirms that it has the ids nobody could stop the sandboxes, so those without a key are then given up.

use dsec_journal::History;
use dsec_proto::journal::Created;
use dsec_proto::message::{Blame, Exec};
use dsec_proto::{Code, Fault, Result, SandboxId, project};

use super::context::{Open, Party};
use super::deadline::Due;
use super::group::Members;
use super::journal::Position;
use super::state::{Phase, Sandbox};
use super::{Access, Closing, Effect, Launched, Lifetimes, Order, Reply, RequestId, Sandboxes, Source};
use crate::{Ending, keys};

#[derive(Debug)]
pub(super) struct Creation {
    order: Order,
    stage: Stage,
    /// The effects of this stage that have yet to be reported.
    pending: usize,
    /// The original of a fork, which is not idle meanwhile.
    original: Option<SandboxId>,
    /// What has tainted that meanwhile.
    taint: Option<Fault>,
    launched: Vec<(SandboxId, Launched)>,
}

#[derive(Debug)]
enum Stage {
    AwaitingName,
    Preparing(Lifetimes),
    Admitting(Lifetimes),
    Snapshotting(Lifetimes),
    Launching,
    Recording(Position),
    Offered(Vec<SandboxId>),
}

impl Order {
    fn name(&self) -> Option<&String> {
        self.key.as_ref().map(|(key, _)| key).or(self.members[0].1.as_ref())
    }

    /// All that it makes.
    fn ids(&self) -> Vec<SandboxId> {
        self.members.iter().map(|(id, _)| *id).chain(self.services.iter().flatten().copied()).collect()
    }

    fn groups(&self) -> impl Iterator<Item = Members> {
        self.members
            .iter()
            .zip(&self.services)
            .map(|((infra, _), services)| [infra].into_iter().chain(services).copied().collect())
    }
}

impl Sandboxes {
    /// The sandbox that a key or an attempt has made, although it may have ended.
    pub fn made_by(&self, key: Option<&str>, attempt: Option<&str>) -> Option<SandboxId> {
        let index = &self.context.journal.index;
        let id = key.map_or_else(|| index.sandbox_of_attempt(attempt?), |key| index.sandbox_of_key(key))?;
        // One that was given up a moment ago has not yet ended in the index, but its names are free.
        Some(id).filter(|id| self.get(*id).is_none_or(|sandbox| !sandbox.was_given_up()))
    }

    pub(super) fn order(&mut self, request: RequestId, order: Order) {
        self.context.open.insert(request, Open::Ordering);
        match order.name() {
            Some(name) => self.queue_for_name(request, name.clone()),
            None => self.context.due.push_back(Party::Request(request)),
        }
        let creation = Creation {
            order,
            stage: Stage::AwaitingName,
            pending: 0,
            original: None,
            taint: None,
            launched: Vec::new(),
        };
        self.creations.insert(request, creation);
    }

    pub(super) fn note_progress(&mut self, request: RequestId, outcome: Result<()>) {
        let Some(creation) = self.creations.get_mut(&request) else { return };
        match outcome {
            Ok(()) => {
                creation.pending -= 1;
                self.context.due.push_back(Party::Request(request));
            }
            Err(fault) => self.refuse_order(request, fault),
        }
    }

    /// For the forks of `id` that are yet to be launched.
    pub(super) fn taint_forks(&mut self, id: SandboxId, cause: &Fault) {
        for creation in self.creations.values_mut().filter(|creation| creation.original == Some(id)) {
            creation.taint.get_or_insert_with(|| Fault { blame: Blame::Platform, ..cause.clone() });
        }
    }

    pub(super) fn note_launch(&mut self, id: SandboxId, outcome: Result<Box<Launched>>) {
        let Some(sandbox) = self.live.get_mut(&id) else { return };
        if sandbox.end_reason().is_some() {
            return sandbox.begin_removal(&mut self.context);
        }
        sandbox.phase = Phase::Launched;
        let request = sandbox.order.expect("an order that ends gives up its members");
        match outcome {
            Ok(launched) => {
                self.creations.entry(request).and_modify(|creation| creation.launched.push((id, *launched)));
                self.note_progress(request, Ok(()));
            }
            Err(fault) => sandbox.end(&mut self.context, Ending::Abandoned, fault),
        }
    }

    pub(super) fn advance_order(&mut self, request: RequestId) {
        let Some(mut creation) = self.creations.remove(&request) else { return };
        let outcome = if creation.pending == 0 { self.next_stage(request, &mut creation) } else { Ok(()) };
        self.creations.insert(request, creation);
        outcome.unwrap_or_else(|fault| self.refuse_order(request, fault));
    }

    fn next_stage(&mut self, request: RequestId, creation: &mut Creation) -> Result<()> {
        let (ids, source) = (creation.order.ids(), creation.order.source);
        (creation.stage, creation.pending) = match (&creation.stage, source) {
            (Stage::AwaitingName, _) => match self.made_before(&creation.order)? {
                Some(earlier) => (self.offer(request, creation, earlier), 0),
                None => {
                    creation.order.key.iter().try_for_each(|_| self.context.journal.index.check_new_key())?;
                    let lifetimes = self.hold_source(creation)?;
                    self.context.emit(Effect::Prepare(request));
                    (Stage::Preparing(lifetimes), 1)
                }
            },
            (&Stage::Preparing(lifetimes), _) => {
                self.context.effects.extend(ids.iter().map(|id| Effect::Admit(request, *id)));
                (Stage::Admitting(lifetimes), ids.len())
            }
            (&Stage::Admitting(lifetimes), Source::Fork(original)) => {
                self.context.emit(Effect::Snapshot(request, original));
                (Stage::Snapshotting(lifetimes), 1)
            }
            (&Stage::Admitting(lifetimes) | &Stage::Snapshotting(lifetimes), _) => {
                self.context.journal.check_writable()?;
                // The snapshot may hold whatever tainted the original.
                if let Some(cause) = creation.taint.take() {
                    return Err(cause);
                }
                for &id in &ids {
                    let sandbox =
                        Sandbox { order: Some(request), ..Sandbox::new(id, lifetimes, Phase::Launching) };
                    self.live.insert(id, sandbox.into());
                    self.context.emit(Effect::Launch(request, id));
                }
                for members in creation.order.groups() {
                    for id in members.iter() {
                        self.live.entry(*id).and_modify(|member| member.group = Some(members.clone()));
                    }
                }
                (Stage::Launching, ids.len())
            }
            (Stage::Launching, _) => {
                self.record(creation)?;
                (Stage::Recording(self.context.commit(Party::Request(request))), 0)
            }
            (&Stage::Recording(position), _) => {
                let Some(outcome) = self.context.journal.outcome(position) else { return Ok(()) };
                outcome?;
                for (id, Launched { inherited, .. }) in std::mem::take(&mut creation.launched) {
                    self.start(id, inherited)?;
                }
                // A client gets a group's id, and its services stand or fall with that.
                for id in creation.order.services.iter().flatten() {
                    self.with(*id, |service, _| service.order = None);
                }
                let members = creation.order.members.iter().map(|(id, _)| *id).collect();
                (self.offer(request, creation, members), 0)
            }
            (Stage::Offered(_), _) => return Ok(()),
        };
        Ok(())
    }

    /// What an earlier sending of the order has made.
    fn made_before(&mut self, order: &Order) -> Result<Option<Vec<SandboxId>>> {
        if let Source::Move(_) = order.source {
            let id = order.members[0].0;
            return match (self.get(id), self.context.history(id)) {
                (Some(earlier), _) if earlier.end_reason().is_some() => Err(Fault::new(
                    Code::Unavailable,
                    "the node is still removing what it had of the sandbox",
                )),
                (_, history) => Ok(history.filter(|history| history.is_alive()).map(|_| vec![id])),
            };
        }
        let (key, digest) = order.key.clone().unzip();
        let made =
            order.members.iter().filter_map(|(_, attempt)| self.made_by(key.as_deref(), attempt.as_deref()));
        let mut made: Vec<_> = made.collect();
        if let Source::Fork(_) = order.source {
            made.retain(|id| self.get(*id).is_some_and(|sandbox| sandbox.end_reason().is_none()));
        }
        if made.len() < order.members.len() {
            // All must be of one moment, so a part of them is of no use.
            made.into_iter().for_each(|id| _ = self.with(id, Sandbox::abandon));
            return Ok(None);
        }
        let created =
            self.context.history(made[0]).expect("an index has the histories that it names").created();
        if created.digest != digest || created.info.project != order.project {
            return Err(keys::conflict(project::unscoped(&created.key.unwrap_or_default()), "create"));
        }
        Ok(Some(made))
    }

    fn hold_source(&mut self, creation: &mut Creation) -> Result<Lifetimes> {
        let original = match creation.order.source {
            Source::Image(lifetimes) | Source::Move(lifetimes) => return Ok(lifetimes),
            Source::Fork(original) => original,
        };
        let held = self.with(original, |sandbox, _| {
            sandbox.begin_call()?;
            sandbox.wants_wake = true;
            Ok(sandbox.lifetimes)
        });
        held.unwrap_or_else(|| Err(self.end_reason(original))).inspect(|_| creation.original = Some(original))
    }

    fn record(&mut self, Creation { order, launched, .. }: &mut Creation) -> Result<()> {
        for (id, Launched { record, history, .. }) in launched {
            // A group's services are found through it.
            let member = order.members.iter().find(|(member, _)| member == id);
            let attempt = member.and_then(|(_, attempt)| attempt.clone());
            let (key, digest) = member.and(order.key.clone()).unzip();
            self.context.try_append(match (order.source, std::mem::take(record)) {
                (Source::Move(_), record) => record,
                (_, record) => Created { key, attempt, digest, ..record },
            })?;
            history.drain(..).try_for_each(|record| self.context.try_append(record))?;
        }
        Ok(())
    }

    fn start(&mut self, id: SandboxId, inherited: Vec<Exec>) -> Result<()> {
        // No caller will come to watch them, and a command that has none and no key is killed.
        let keep = |exec: Exec| match keys::is_users(&exec) {
            true => exec,
            false => Exec {
                key: exec.step.map(|step| format!("forked step {step}")),
                key_is_transient: false,
                ..exec
            },
        };
        let started = self.with(id, |sandbox, context| {
            sandbox.end_reason().cloned().map_or(Ok(()), Err)?;
            sandbox.phase = Phase::Serving;
            sandbox.life.started(context.now.monotonic);
            sandbox.due =
                context.history(id).and_then(History::deadline).and_then(|it| Due::recorded(context, &it));
            sandbox.adopt_steps(context, inherited.into_iter().map(keep).collect(), None)
        });
        started.unwrap_or_else(|| Err(self.end_reason(id)))
    }

    fn offer(&mut self, request: RequestId, creation: &mut Creation, ids: Vec<SandboxId>) -> Stage {
        for id in &ids {
            self.with(*id, |sandbox, _| (sandbox.order, sandbox.claims) = (None, sandbox.claims + 1));
        }
        self.release_source(request, creation);
        self.context.reply(request, Reply::Created(ids.clone()), Open::Ordering);
        Stage::Offered(ids)
    }

    pub(super) fn refuse_order(&mut self, request: RequestId, fault: Fault) {
        self.context.finish(request, Err(fault));
        self.close_order(request, Closing::Cancelled);
    }

    pub(super) fn close_order(&mut self, request: RequestId, closing: Closing) {
        let Some(mut creation) = self.creations.remove(&request) else { return };
        let ids = creation.order.ids();
        match &creation.stage {
            Stage::Offered(ids) => {
                let is_kept = closing == Closing::Done
                    || matches!(creation.order.source, Source::Move(_))
                    || (closing == Closing::Disconnected && creation.order.key.is_some());
                for id in ids.iter().filter(|_| !is_kept) {
                    self.with(*id, |sandbox, context| {
                        sandbox.claims -= 1;
                        if sandbox.claims == 0 {
                            sandbox.abandon(context);
                        }
                    });
                }
                return;
            }
            Stage::AwaitingName | Stage::Preparing(_) => {}
            Stage::Admitting(_) | Stage::Snapshotting(_) => {
                self.context.effects.extend(ids.into_iter().map(Effect::Release))
            }
            Stage::Launching | Stage::Recording(_) => {
                ids.into_iter().for_each(|id| _ = self.with(id, Sandbox::abandon))
            }
        }
        self.release_source(request, &mut creation);
    }

    /// Lets go of the order's name, its image or snapshot, and a fork's original.
    fn release_source(&mut self, request: RequestId, creation: &mut Creation) {
        self.context.emit(Effect::Discard(request));
        if let Some(original) = creation.original.take() {
            self.with(original, |sandbox, context| sandbox.leave(context, Access::Call));
        }
        creation.order.name().into_iter().for_each(|name| self.release_name(request, name));
    }
}
