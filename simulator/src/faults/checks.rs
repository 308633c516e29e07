//! One checker for each promise. They go by what clients and the host have seen, and never by the state machine's word.

use std::collections::{BTreeMap, BTreeSet};

use dsec_proto::message::{Exec, Exit};
use dsec_proto::{Fault, SandboxId};
use dsec_sched::Ending;
use dsec_sched::sandbox::{Lifetimes, rolled_back};

use super::clients::Intent;
use super::{Promise, World};

#[derive(Debug, Default)]
pub struct Checks {
    /// The first.
    pub broken: Option<(Promise, String)>,
    pub lifetimes: BTreeMap<SandboxId, Lifetimes>,
    /// For each member of a group: all of them, the infra container first.
    groups: BTreeMap<SandboxId, Vec<SandboxId>>,
    /// The token of each command that has started, by its script, and whether a client has had its result.
    runs: BTreeMap<(SandboxId, Option<String>), (i32, bool)>,
    tokens: i32,
    confirmed: BTreeSet<SandboxId>,
    keys: BTreeMap<String, SandboxId>,
    /// Those that have been asked to stop, and those that have ended with good reason.
    stopping: BTreeSet<SandboxId>,
    excused: BTreeSet<SandboxId>,
    /// Those with a pause, a wake, a reclaim or a snapshot under way.
    changing: BTreeSet<SandboxId>,
    /// Those for which a read is to fail, and those that have seen that, in themselves or in their originals.
    touched: BTreeSet<SandboxId>,
    spoiled: BTreeSet<SandboxId>,
    /// Of the commands that ended there afterwards.
    spoiled_tokens: BTreeSet<(SandboxId, i32)>,
    /// The checkpoint that each was last brought back to, and all that it has been, each with whether a call saw that.
    restored_to: BTreeMap<SandboxId, String>,
    restores: BTreeMap<(SandboxId, String), bool>,
    /// The commands that a rollback undid before anyone had their results. A repeat of one is its first run.
    undone: BTreeSet<(SandboxId, Option<String>)>,
    /// Those whose results may be with their agents alone. Like a stop, a rollback waits only a second for them.
    handed_over: BTreeSet<(SandboxId, Option<String>)>,
}

impl Checks {
    fn require(&mut self, holds: bool, promise: Promise, detail: impl FnOnce() -> String) {
        if !holds {
            self.broken.get_or_insert_with(|| (promise, detail()));
        }
    }
}

/// What holds for one member of a group holds for all.
impl Checks {
    pub fn grouped(&mut self, infra: SandboxId, services: &[SandboxId]) {
        let members = [&[infra], services].concat();
        self.groups.extend(members.iter().map(|id| (*id, members.clone())));
    }

    pub fn group_of(&self, id: SandboxId) -> Vec<SandboxId> {
        self.groups.get(&id).cloned().unwrap_or_else(|| vec![id])
    }

    /// `state` is whether one is frozen, if it is on the host.
    fn expect_alike(&mut self, state: impl Fn(SandboxId) -> Option<bool>) {
        let odd =
            self.groups.iter().find(|(id, members)| state(**id) != state(members[0])).map(|(id, _)| *id);
        self.require(odd.is_none(), Promise::GroupIsOne, || {
            format!("{odd:?} is not as the rest of its group")
        });
    }
}

/// A command runs once, and everyone who asks for it gets the result of that run.
impl Checks {
    /// Gives its token.
    pub fn started(&mut self, id: SandboxId, exec: &Exec) -> i32 {
        self.tokens += 1;
        self.inherited(id, exec, self.tokens);
        self.tokens
    }

    pub fn inherited(&mut self, id: SandboxId, exec: &Exec, token: i32) {
        let is_first = self.runs.insert((id, exec.script.clone()), (token, false)).is_none()
            || self.undone.remove(&(id, exec.script.clone()));
        self.require(is_first, Promise::CommandRunsOnce, || format!("{:?} ran twice in {id}", exec.script));
    }

    pub fn joined(&mut self, id: SandboxId, held: &Exec, sent: &Exec) {
        let detail = || format!("{:?} got the step of {:?} in {id}", sent.script, held.script);
        self.require(held.script == sent.script, Promise::CommandRunsOnce, detail);
    }

    pub fn answered(&mut self, id: SandboxId, exec: &Exec, outcome: Result<Exit, Option<&Fault>>) {
        let exit = match outcome {
            Ok(exit) => exit,
            Err(fault) => return self.refused(id, exec, fault.expect("a step has a result or a fault")),
        };
        let is_sound = !self.spoiled_tokens.contains(&(id, exit.exit_code));
        self.require(is_sound, Promise::NoResultIsTainted, || {
            format!("{:?} saw a fault in {id}", exec.script)
        });
        let run = self.runs.get_mut(&(id, exec.script.clone())).filter(|(token, _)| *token == exit.exit_code);
        let is_its_own = run.map(|(_, is_answered)| *is_answered = true).is_some();
        self.require(is_its_own, Promise::CommandRunsOnce, || {
            format!("{:?} got another's result in {id}", exec.script)
        });
    }

    pub fn refused(&mut self, id: SandboxId, exec: &Exec, fault: &Fault) {
        let run = self.runs.get(&(id, exec.script.clone())).copied();
        let detail = |what| format!("{:?} in {id} {what}, and then got '{fault}'", exec.script);
        let has_run = run.is_some() && !self.undone.contains(&(id, exec.script.clone()));
        self.require(!has_run || !fault.had_no_effect, Promise::CommandRunsOnce, || detail("ran"));
        let came_late = fault.message.starts_with(&rolled_back(id).message);
        let was_answered = run.is_some_and(|(_, is_answered)| is_answered)
            && !(came_late && self.handed_over.contains(&(id, exec.script.clone())));
        self.require(!was_answered || self.excused.contains(&id), Promise::CommandRunsOnce, || {
            detail("had a result")
        });
    }
}

/// A sandbox that a client has confirmed ends only for a stop, for idleness, or with its agent.
impl Checks {
    pub fn confirmed(&mut self, id: SandboxId, key: Option<String>) {
        self.confirmed.extend(self.group_of(id));
        key.into_iter().for_each(|key| _ = self.keys.entry(key).or_insert(id));
    }

    pub fn stopping(&mut self, id: SandboxId) {
        self.stopping.extend(self.group_of(id));
    }

    pub fn excuse(&mut self, id: SandboxId) {
        self.excused.extend(self.group_of(id));
    }

    pub fn ended(&mut self, id: SandboxId, ending: Ending, is_busy: bool) {
        let has_reason = match ending {
            Ending::Stopped => self.stopping.contains(&id),
            Ending::Expired => !is_busy,
            Ending::Abandoned => !self.confirmed.contains(&id),
            Ending::Lost => false,
            Ending::Tainted => {
                let is_touched = self.touched.contains(&id);
                self.require(is_touched, Promise::OnlyTheTouchedAreTainted, || format!("{id} was tainted"));
                true
            }
        };
        let holds = has_reason || self.excused.contains(&id);
        self.require(holds, Promise::AcknowledgedSandboxIsKept, || format!("{id} was {ending:?}"));
        self.excuse(id);
    }

    pub fn recovered(&mut self, is_alive: impl Fn(SandboxId) -> bool) {
        let missing = self.confirmed.difference(&self.excused).find(|id| !is_alive(**id)).copied();
        self.require(missing.is_none(), Promise::AcknowledgedSandboxIsKept, || {
            format!("the journal lacks {missing:?}")
        });
    }
}

/// No result leaves a sandbox that has seen a fault, and neither does a fork or a pack. No other sandbox is tainted.
impl Checks {
    pub fn touched(&mut self, id: SandboxId) {
        self.touched.extend(self.group_of(id));
        self.excuse(id);
    }

    pub fn saw_a_fault(&mut self, id: SandboxId) {
        self.spoiled.extend(self.group_of(id));
    }

    pub fn has_seen_a_fault(&self, id: SandboxId) -> bool {
        self.spoiled.contains(&id)
    }

    pub fn step_ended(&mut self, id: SandboxId, token: i32) {
        self.spoiled_tokens.extend(self.has_seen_a_fault(id).then_some((id, token)));
    }

    pub fn copied(&mut self, is_spoiled: bool, what: impl FnOnce() -> String) {
        self.require(!is_spoiled, Promise::NoResultIsTainted, || format!("{} has seen a fault", what()));
    }
}

/// Once a client has confirmed a key's sandbox, the key gives no other.
impl Checks {
    pub fn given(&mut self, key: &str, id: SandboxId) {
        let first = self.keys.get(key).copied().unwrap_or(id);
        self.require(first == id, Promise::KeyFindsItsSandbox, || {
            format!("'{key}' gave {first}, and then {id}")
        });
    }
}

/// A pause ends with the processes still, a call begins with them running, and no two changes overlap.
impl Checks {
    pub fn expect_frozen(&mut self, id: SandboxId, is_frozen: bool, expected: bool) {
        self.require(is_frozen == expected, Promise::PausedMeansStill, || {
            format!("{id} had frozen = {is_frozen}")
        });
    }

    pub fn begin_change(&mut self, id: SandboxId) {
        let is_alone = self.changing.insert(id);
        self.require(is_alone, Promise::PausedMeansStill, || format!("{id} had two changes at once"));
    }

    pub fn end_change(&mut self, id: SandboxId) {
        self.changing.remove(&id);
    }

    pub fn crashed(&mut self) {
        self.changing.clear();
    }
}

/// A call sees all of a sandbox or a group as it was, or all of it as its checkpoint has it. A rollback happens once.
impl Checks {
    pub fn left_with_agent(&mut self, id: SandboxId, exec: &Exec) {
        self.handed_over.insert((id, exec.script.clone()));
    }

    pub fn restoring(&mut self, id: SandboxId, checkpoint: &str) {
        let unanswered =
            self.runs.iter().filter(|((sandbox, _), (_, is_answered))| *sandbox == id && !is_answered);
        self.undone.extend(unanswered.map(|(command, _)| command.clone()));
        let was_seen = self.restores.get(&(id, checkpoint.into())) == Some(&true);
        self.require(!was_seen, Promise::RollbackIsWhole, || format!("{id} went back to {checkpoint} twice"));
    }

    pub fn restored(&mut self, id: SandboxId, checkpoint: &str) {
        self.restored_to.insert(id, checkpoint.into());
        self.restores.insert((id, checkpoint.into()), false);
    }

    pub fn rolled_back(&mut self, head: SandboxId, checkpoint: &str) {
        let is_done =
            self.group_of(head).into_iter().all(|id| self.restores.contains_key(&(id, checkpoint.into())));
        self.require(is_done, Promise::RollbackIsWhole, || format!("{head} never went back to {checkpoint}"));
    }
}

/// Nothing leaks, and no call waits for ever.
impl Checks {
    pub fn launched(&mut self, id: SandboxId, sharer: Option<SandboxId>) {
        self.require(sharer.is_none(), Promise::NothingLeaks, || {
            format!("{id} got the permit of {sharer:?}")
        });
    }

    pub fn stopped(&mut self, id: SandboxId, is_on_host: bool) {
        self.require(!is_on_host, Promise::NothingLeaks, || format!("{id} was still there after its stop"));
    }
}

impl World {
    /// A call has reached it.
    pub(super) fn check_is_whole(&mut self, id: SandboxId) {
        let (state, checks) = (self.checks.restored_to.get(&id).cloned(), &mut self.checks);
        let is_odd = |member: &SandboxId| {
            self.guests.get(member).is_some_and(|guest| guest.is_half_made)
                || checks.restored_to.get(member) != state.as_ref()
        };
        let odd = checks.group_of(id).into_iter().find(is_odd);
        checks.require(odd.is_none(), Promise::RollbackIsWhole, || {
            format!("a call in {id} saw {odd:?} half rolled back")
        });
        checks.restores.extend(state.map(|checkpoint| ((id, checkpoint), true)));
    }

    /// Long after the last call, only a paused sandbox has anything under way.
    pub(super) fn check_quiet(&mut self) {
        let is_running = |id: &SandboxId| self.guests.get(id).is_none_or(|guest| !guest.is_frozen);
        let holder = self
            .guests
            .iter()
            .find(|(id, guest)| is_running(id) && !guest.held.is_empty())
            .map(|(id, _)| *id);
        self.checks.expect_alike(|id| self.guests.get(&id).map(|guest| guest.is_frozen));
        let calls = self.engine.iter().flat_map(|engine| engine.calls.values());
        let waiting = calls
            .map(|call| &call.intent)
            .find(|intent| !matches!(intent, Intent::Exec(id, _) if !is_running(id)));
        self.checks.require(holder.is_none(), Promise::NothingLeaks, || {
            format!("the agent of {holder:?} holds a step")
        });
        self.checks
            .require(waiting.is_none(), Promise::EveryCallIsAnswered, || format!("{waiting:?} still waits"));
    }

    /// Every sandbox has had time to expire.
    pub(super) fn check_empty(&mut self) {
        let Some(engine) = &self.engine else { return };
        let load = engine.admission.load();
        let left = [
            ("sandboxes on the host", self.guests.len()),
            ("permits", load.taken + load.queued),
            ("calls", engine.calls.len()),
            ("plans", engine.plans.len()),
            ("live sandboxes in the journal", self.disk.recover().0.live().count()),
            ("state machines that hold something", usize::from(!engine.machine.is_empty())),
        ];
        for (what, count) in left {
            self.checks.require(count == 0, Promise::NothingLeaks, || format!("{count} {what} were left"));
        }
    }
}
