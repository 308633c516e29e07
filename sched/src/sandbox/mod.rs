//! The life of a shard's sandboxes, as one state machine: [`Event`]s go in with the time, and [`Effect`]s come out.
//!
//! ```text
//!  an order ─▶ its name ─▶ Prepare ─▶ Admit ─▶ (Snapshot) ─▶ Launch ─▶ the journal has it ─┐
//!                                                                                          ▼
//!  an earlier engine's ─▶ Rejoin ─▶ Settle ───────────────────────────────────────────▶ serving ◀──▶ paused
//!                                                                                          │           │
//!                     stopped, expired, abandoned, lost or tainted, at any point above ◀───┴───────────┘
//!                        │
//!                        └─▶ End ─▶ Unlink ─▶ the journal has its results and its end ─▶ Remove ─▶ Release
//! ```
//!
//! | Module | Decides |
//! |---|---|
//! | `create` | Creates and forks: keys, repeats, and that all members are made or none |
//! | `steps` | Commands: that each runs once, who gets its result, and when its agent may forget it |
//! | `pause` | Who waits for whom: calls, pauses, reclaims and snapshots |
//! | `group` | That the members of a group live, sleep and end as one |
//! | `adopt` | What becomes of an earlier engine's sandboxes and commands |
//! | `rollback` | That a sandbox is as it was or as its checkpoint has it, and never a mix |
//! | `deadline` | The stop or the pause that a client has set a time for |
//! | `end` | Stops, expiry, loss and taint, and the order of a removal |
//!
//! Each event changes some state, and then whatever it touched is moved on as far as it can go. So no rule depends on
//! which of two events came first. The driver may die between any two effects: the next one starts from the journal
//! and from what the agents hold. `simulator/` drives this code through such deaths from a seed.

mod adopt;
mod context;
mod create;
mod deadline;
mod effect;
mod end;
mod event;
mod group;
mod journal;
mod pause;
mod rollback;
mod state;
mod steps;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use dsec_journal::{History, Index};
use dsec_proto::journal::Marked;
use dsec_proto::message::{Exec, Mark};
use dsec_proto::{Fault, SandboxId};
use rustc_hash::FxHashMap;

use self::context::{Context, Open, Party};
use self::create::Creation;
use self::pause::Want;
use self::rollback::Rollback;

pub use self::effect::{Effect, Operation, Reply, Run};
pub use self::event::{
    Access, Closing, Deadline, Event, Freed, Launched, Lifetimes, Now, Order, Rejoined, Report, Request,
    RequestId, Source,
};
pub use self::journal::Journal;
pub use self::rollback::rolled_back;
pub use self::state::Sandbox;
pub use self::steps::{INLINE_BYTES, conclusion};

#[derive(Debug)]
pub struct Sandboxes {
    /// From its launch or adoption until its removal.
    live: FxHashMap<SandboxId, Box<Sandbox>>,
    creations: BTreeMap<RequestId, Creation>,
    /// By the sandbox, or the infra container of the group.
    rollbacks: BTreeMap<SandboxId, Rollback>,
    /// Who has each key or attempt, and behind it who waits for that.
    names: HashMap<String, VecDeque<RequestId>>,
    context: Context,
}

impl Sandboxes {
    /// Each sandbox that is alive in `recovered` must be reported as [`Event::Found`] before any request.
    pub fn new(recovered: Index) -> Self {
        Self {
            live: FxHashMap::default(),
            creations: BTreeMap::new(),
            rollbacks: BTreeMap::new(),
            names: HashMap::new(),
            context: Context::new(Journal::new(recovered)),
        }
    }

    pub fn step(&mut self, now: Now, event: Event) {
        self.context.now = now;
        match event {
            Event::Request(request, wanted) => self.open(request, wanted),
            Event::Close(request, closing) => self.close(request, closing),
            Event::Prepared(request, outcome)
            | Event::Admitted(request, outcome)
            | Event::Snapshotted(request, outcome) => {
                self.note_progress(request, outcome);
            }
            Event::Report(id, report) => self.report(id, report),
            Event::Restored(head, outcome) => self.note_restored(head, outcome),
            Event::Found(id, found) => self.adopt(id, found),
            Event::Record(body) => self.context.append(body),
            Event::Written(outcome) => self.context.note_write(outcome),
            Event::Alarm => {
                while let Some((_, id)) =
                    self.context.alarms.first().filter(|(at, _)| *at <= now.monotonic).copied()
                {
                    self.context.alarms.pop_first();
                    self.with(id, |sandbox, _| sandbox.alarm = None);
                }
            }
        }
        while let Some(party) = self.context.due.pop_front() {
            match party {
                Party::Sandbox(id) => {
                    let head = (!self.rollbacks.is_empty()).then(|| self.group_of(id)[0]);
                    self.advance_sandbox(id);
                    head.into_iter().for_each(|head| self.advance_rollback(head));
                }
                Party::Request(request) => self.advance(request),
                Party::Refused(request, fault) => self.refuse_order(request, fault),
            }
        }
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.context.effects.pop_front()
    }

    pub fn has_effects(&self) -> bool {
        !self.context.effects.is_empty()
    }

    pub fn next_alarm(&self) -> Option<Duration> {
        self.context.alarms.first().map(|(at, _)| *at)
    }

    pub fn get(&self, id: SandboxId) -> Option<&Sandbox> {
        self.live.get(&id).map(|sandbox| &**sandbox)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sandbox> {
        self.live.values().map(|sandbox| &**sandbox)
    }

    /// The fault for a sandbox that is not alive.
    pub fn end_reason(&self, id: SandboxId) -> Fault {
        self.get(id).and_then(Sandbox::end_reason).cloned().unwrap_or_else(|| self.context.recorded_end(id))
    }

    /// The same, for a call that was under way as it ended.
    pub fn fault_for_calls(&self, id: SandboxId) -> Fault {
        self.get(id)
            .and_then(|sandbox| sandbox.taint.as_deref().cloned())
            .unwrap_or_else(|| self.end_reason(id))
    }

    /// Whether the command would join or replay a step, and not start one.
    pub fn is_repeat(&self, id: SandboxId, exec: &Exec) -> bool {
        !matches!(steps::find(&self.context, id, exec), Ok(None))
    }

    /// Whether any that it knows of is on another node, or on its way there.
    pub fn has_moved_sandboxes(&self) -> bool {
        self.context.journal.index.has_moved_sandboxes() || self.iter().any(|sandbox| sandbox.is_leaving)
    }

    /// Whether a [`Request::Lock`] would have to wait.
    pub fn is_locked(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    /// The node that a sandbox has left for.
    pub fn moved_to(&self, id: SandboxId) -> Option<u32> {
        self.get(id).map_or_else(|| self.context.history(id)?.moved_to(), |sandbox| sandbox.moved_to)
    }

    /// The record that puts `mark` at the present end of a sandbox's trajectory.
    pub fn marked(&self, id: SandboxId, mark: Mark) -> Marked {
        self.context.marked(id, mark)
    }

    pub fn journal(&self) -> &Journal {
        &self.context.journal
    }

    pub fn journal_mut(&mut self) -> &mut Journal {
        &mut self.context.journal
    }

    /// Whether it holds nothing for any sandbox or request.
    pub fn is_empty(&self) -> bool {
        let Self { live, creations, rollbacks, names, context } = self;
        live.is_empty()
            && rollbacks.is_empty()
            && creations.is_empty()
            && names.is_empty()
            && context.open.is_empty()
            && context.alarms.is_empty()
    }

    /// Changes a sandbox, if it is there, and has it moved on.
    fn with<T>(&mut self, id: SandboxId, change: impl FnOnce(&mut Sandbox, &mut Context) -> T) -> Option<T> {
        let sandbox = self.live.get_mut(&id)?;
        self.context.due.push_back(Party::Sandbox(id));
        Some(change(sandbox, &mut self.context))
    }

    fn open(&mut self, request: RequestId, wanted: Request) {
        let (id, want) = match wanted {
            Request::Create(order) => return self.order(request, *order),
            Request::Lock(name) => {
                self.context.open.insert(request, Open::Locking(name.clone()));
                return self.queue_for_name(request, name);
            }
            Request::Commit => {
                let position = self.context.commit(Party::Request(request));
                return drop(self.context.open.insert(request, Open::Committing(position)));
            }
            Request::Rollback { sandbox, checkpoint, attempt } => {
                self.context.open.insert(request, Open::Waiting(sandbox));
                return self.begin_rollback(request, sandbox, checkpoint, attempt);
            }
            Request::Exec(id, exec) => (id, Want::Exec(exec)),
            Request::Access(id, access) => (id, Want::Access(access)),
            Request::Pause(id) => {
                self.pause_group_of(id);
                (id, Want::Pause)
            }
            Request::Save(id) => (id, Want::Save),
            Request::Reclaim(id) => (id, Want::Reclaim),
            Request::Stop(id) => (id, Want::Stop),
        };
        self.context.open.insert(request, Open::Waiting(id));
        if self.live.contains_key(&id) {
            self.with(id, |sandbox, context| sandbox.enqueue(context, request, want));
            return;
        }
        let reply = match want {
            Want::Stop if self.context.history(id).and_then(History::moved_to).is_none() => {
                Ok(Reply::Stopped(false))
            }
            Want::Exec(exec) => steps::replay(&self.context, id, &exec),
            _ => Err(self.context.recorded_end(id)),
        };
        self.context.finish(request, reply);
    }

    fn close(&mut self, request: RequestId, closing: Closing) {
        match self.context.open.remove(&request) {
            Some(Open::Waiting(id)) => _ = self.with(id, |sandbox, _| sandbox.withdraw(request)),
            Some(Open::Holding(id, access)) => {
                _ = self.with(id, |sandbox, context| sandbox.leave(context, access))
            }
            Some(Open::Watching(id, step)) => {
                self.with(id, |sandbox, context| sandbox.stop_watching(context, request, step, closing));
            }
            Some(Open::Ordering) => self.close_order(request, closing),
            Some(Open::Locking(name)) => self.release_name(request, &name),
            Some(Open::Committing(_)) | None => {}
        }
    }

    fn report(&mut self, id: SandboxId, report: Report) {
        if let Report::Tainted(cause) = &report {
            self.group_of(id).into_iter().for_each(|member| self.taint_forks(member, cause));
        }
        match report {
            Report::Removed => {
                self.live.remove(&id).into_iter().for_each(|sandbox| sandbox.release(&mut self.context));
            }
            // Its sandbox may have been removed while its output was being saved.
            Report::Finished(finished) if !self.live.contains_key(&id) => self.context.append(*finished),
            Report::Launched(outcome) => self.note_launch(id, outcome),
            report => _ = self.with(id, |sandbox, context| sandbox.hear(context, report)),
        }
    }

    fn advance(&mut self, request: RequestId) {
        match self.context.open.get(&request) {
            Some(Open::Ordering) => self.advance_order(request),
            Some(Open::Locking(_)) => self.context.emit(Effect::Reply(request, Ok(Reply::Granted))),
            Some(Open::Committing(position)) => {
                if let Some(outcome) = self.context.journal.outcome(*position) {
                    self.context.finish(request, outcome.map(|()| Reply::Granted));
                }
            }
            _ => {}
        }
    }

    /// The request is moved on once it has the name.
    fn queue_for_name(&mut self, request: RequestId, name: String) {
        let queue = self.names.entry(name).or_default();
        self.context.due.extend(queue.is_empty().then_some(Party::Request(request)));
        queue.push_back(request);
    }

    fn release_name(&mut self, request: RequestId, name: &str) {
        let Some(queue) = self.names.get_mut(name) else { return };
        let had_it = queue.front() == Some(&request);
        queue.retain(|other| *other != request);
        match queue.front() {
            Some(next) => self.context.due.extend(had_it.then_some(Party::Request(*next))),
            None => drop(self.names.remove(name)),
        }
    }
}
