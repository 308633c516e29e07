//! Trainers. They draw their keys from a few, so that calls often repeat or race each other.

use std::time::Duration;

use dsec_proto::message::{Exec, Exit};
use dsec_proto::{Code, Fault, Result, SandboxId, project};
use dsec_sched::sandbox::{
    Access, Closing, Event, Lifetimes, Order, Reply, Report, Request, RequestId, Source, conclusion,
};

use super::engine::Plan;
use super::{Bug, Happening, Local, QUIET, World};

/// As an SDK's, for a create that waits for a permit.
const CREATE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub enum Intent {
    Create {
        key: Option<String>,
        attempt: String,
        lifetimes: Lifetimes,
        /// With none, it is no group.
        services: usize,
    },
    Fork {
        original: SandboxId,
        count: usize,
        attempt: String,
    },
    Exec(SandboxId, Box<Exec>),
    Access(SandboxId, Access),
    Pause(SandboxId),
    Save(SandboxId),
    Reclaim(SandboxId),
    /// With its attempt, which also names its checkpoint.
    Rollback(SandboxId, u64),
    Stop(SandboxId),
    /// No client's, but the cache's: a read of the sandbox's is to fail.
    FailARead(SandboxId),
}

#[derive(Debug)]
pub struct Call {
    pub intent: Intent,
    /// What it has been given, and will confirm or report when it is done.
    created: Vec<SandboxId>,
    streamed_step: Option<u64>,
    has_snapshot: bool,
}

impl World {
    pub(super) fn new_call(&mut self) {
        self.calls_left -= 1;
        let intent = self.pick();
        self.send(intent);
        let time = self.a_while();
        self.plan(
            if self.calls_left > 0 { time } else { QUIET },
            if self.calls_left > 0 { Happening::NewCall } else { Happening::CheckQuiet },
        );
        if self.strikes(self.rates.failure / 2.0, "full disks") {
            let full_for = 3 * self.a_while();
            self.disk.is_full = true;
            self.plan(full_for, Happening::SetDiskFull(false));
        }
        if self.calls_left > 0 && self.rng.f64() < self.rates.failure / 2.0 {
            self.plan(time / 2, Happening::KillAnAgent);
        }
    }

    fn pick(&mut self) -> Intent {
        let unique = format!("call {}", self.calls_left);
        // Mostly one of the latest, which are likely to be alive.
        let latest = &self.known[self.known.len().saturating_sub(3)..];
        let Some(&id) = self.rng.choice(latest).filter(|_| self.rng.u8(..6) > 0) else {
            let seconds = |seconds| Duration::from_secs(if seconds { 3 } else { 500 });
            let lifetimes =
                Lifetimes { idle: seconds(self.rng.u8(..5) == 0), paused: seconds(self.rng.u8(..5) == 0) };
            let key = self.rng.bool().then(|| format!("sandbox {}", self.rng.u8(..3)));
            let services = self.rng.usize(..6).saturating_sub(3);
            return Intent::Create { key, attempt: unique, lifetimes, services };
        };
        let exec = |key: Option<String>, key_is_transient, streamed| {
            let script = key.clone().or(Some(unique.clone()));
            Intent::Exec(
                id,
                Exec { sandbox: id.to_string(), script, key, key_is_transient, streamed, ..Exec::default() }
                    .into(),
            )
        };
        match self.rng.u8(..27) {
            0..8 => exec(Some(format!("command {}", self.rng.u8(..4))), false, false),
            8..12 => exec(Some(unique.clone()), true, false),
            12 => exec(None, false, false),
            13 => exec(None, false, true),
            14 | 15 => Intent::Fork {
                original: self.checks.group_of(id)[0],
                count: self.rng.usize(1..=2),
                attempt: unique,
            },
            16 | 17 => Intent::Pause(id),
            18 => Intent::Reclaim(id),
            19 => Intent::Access(id, Access::Call),
            20 => Intent::Access(id, Access::Awake),
            21 => Intent::Access(id, Access::Snapshot),
            22 => Intent::FailARead(id),
            23 | 24 => Intent::Rollback(self.checks.group_of(id)[0], self.calls_left.into()),
            _ => Intent::Stop(id),
        }
    }

    pub(super) fn send(&mut self, intent: Intent) {
        if self.engine.is_none() {
            let back_off = self.a_while();
            return self.plan(back_off, Happening::Send(intent));
        }
        self.serial += 1;
        let id = RequestId(self.serial);
        let call =
            Call { intent: intent.clone(), created: Vec::new(), streamed_step: None, has_snapshot: false };
        self.engine().calls.insert(id, call);
        let request = match intent {
            Intent::Rollback(head, attempt) => {
                self.hold_for_rollback(id, head, attempt);
                return self.run_effects();
            }
            Intent::Create { key, attempt, lifetimes, services } => {
                let members = vec![(self.new_id(), key.is_none().then_some(attempt))];
                self.order(id, Source::Image(lifetimes), lifetimes, (members, services), key)
            }
            Intent::Fork { original, count, attempt } => {
                let members =
                    (0..count).map(|index| (self.new_id(), Some(format!("{attempt}, {index}")))).collect();
                let lifetimes = self.checks.lifetimes[&original];
                let services = self.checks.group_of(original).len() - 1;
                self.order(id, Source::Fork(original), lifetimes, (members, services), None)
            }
            Intent::Exec(sandbox, exec) => Request::Exec(sandbox, exec),
            Intent::Access(sandbox, access) => Request::Access(sandbox, access),
            Intent::Pause(sandbox) => Request::Pause(sandbox),
            Intent::Save(sandbox) => Request::Save(sandbox),
            Intent::Reclaim(sandbox) => Request::Reclaim(sandbox),
            Intent::FailARead(sandbox) => {
                self.checks.touched(sandbox);
                if self.bug == Some(Bug::ShowsAFaultUnrecorded) {
                    self.checks.saw_a_fault(sandbox);
                }
                self.step(Event::Report(
                    sandbox,
                    Report::Tainted(Fault::new(Code::BadImage, "a chunk is damaged")),
                ));
                Request::Commit
            }
            Intent::Stop(sandbox) => {
                self.checks.stopping(sandbox);
                Request::Stop(sandbox)
            }
        };
        if self.strikes(self.rates.hang_up, "hang-ups") {
            let closing = if self.rng.u8(..3) == 0 { Closing::Cancelled } else { Closing::Disconnected };
            self.soon(Local::HangUp(id, closing));
        }
        self.step(Event::Request(id, request));
        self.run_effects();
    }

    fn new_id(&mut self) -> SandboxId {
        SandboxId::new(std::array::from_fn(|_| self.rng.u8(..)), 0, 0)
    }

    fn order(
        &mut self,
        id: RequestId,
        source: Source,
        lifetimes: Lifetimes,
        (members, services): (Vec<(SandboxId, Option<String>)>, usize),
        key: Option<String>,
    ) -> Request {
        let groups = members.iter().filter(|_| services > 0);
        let services: Vec<Vec<_>> = groups.map(|_| (0..services).map(|_| self.new_id()).collect()).collect();
        members
            .iter()
            .zip(&services)
            .for_each(|((infra, _), services)| self.checks.grouped(*infra, services));
        self.checks.lifetimes.extend(members.iter().map(|(member, _)| (*member, lifetimes)));
        self.engine().plans.insert(id, Plan { lifetimes, inherited: Vec::new(), is_spoiled: false });
        self.plan(CREATE_TIMEOUT, Happening::InEngine(self.engines, Local::HangUp(id, Closing::Cancelled)));
        Request::Create(
            Order {
                project: project::DEFAULT.into(),
                source,
                members,
                services,
                key: key.map(|key| (key, Vec::new())),
            }
            .into(),
        )
    }

    pub(super) fn hear(&mut self, request: RequestId, reply: Result<Reply>) {
        if self.hear_of_rollback(request, &reply) {
            return;
        }
        let Some(intent) = self.engine().calls.get(&request).map(|call| call.intent.clone()) else { return };
        let is_frozen = |world: &Self, id| world.guests.get(&id).is_some_and(|guest| guest.is_frozen);
        match (reply, intent) {
            (Ok(Reply::Watching(_)), _) => return,
            (Ok(Reply::Created(ids)), intent) => {
                if let Intent::Create { key: Some(key), .. } = intent {
                    self.checks.given(&key, ids[0]);
                }
                self.engine().calls.entry(request).and_modify(|call| call.created = ids);
            }
            (Ok(Reply::Stream(step, _)), _) => {
                _ = self.engine().calls.entry(request).and_modify(|call| call.streamed_step = Some(step))
            }
            (Ok(Reply::Finished(finished)), Intent::Exec(id, exec)) => {
                self.count("results");
                self.checks.answered(
                    id,
                    &exec,
                    finished.exit.as_deref().cloned().ok_or(finished.fault.as_deref()),
                );
            }
            (Err(fault), Intent::Exec(id, exec)) => self.checks.refused(id, &exec, &fault),
            (Ok(_), Intent::Access(id, access)) => {
                self.check_is_whole(id);
                let members = if access == Access::Snapshot { vec![id] } else { self.checks.group_of(id) };
                members
                    .into_iter()
                    .for_each(|member| self.checks.expect_frozen(member, is_frozen(self, member), false));
                if access == Access::Snapshot {
                    self.checks.copied(self.checks.has_seen_a_fault(id), || format!("a pack of {id}"));
                    self.checks.begin_change(id);
                    self.engine().calls.entry(request).and_modify(|call| call.has_snapshot = true);
                }
            }
            (Ok(_), Intent::Pause(id)) => {
                self.count("pauses");
                self.checks.expect_frozen(id, is_frozen(self, id), true);
                self.plan(Duration::ZERO, Happening::Send(Intent::Save(id)));
            }
            (Ok(_), Intent::FailARead(id)) => {
                self.count("reads failed");
                self.checks.saw_a_fault(id);
            }
            (Ok(_), Intent::Stop(id)) => self.checks.stopped(id, self.guests.contains_key(&id)),
            _ => {}
        }
        self.soon(Local::HangUp(request, Closing::Done));
    }

    pub(super) fn hang_up(&mut self, request: RequestId, closing: Closing) {
        let Some(Call { intent, created, streamed_step, has_snapshot }) =
            self.engine().calls.remove(&request)
        else {
            return;
        };
        match (&intent, streamed_step) {
            (&Intent::Exec(id, _), Some(step)) => {
                self.step(Event::Report(
                    id,
                    Report::Finished(conclusion(id, step, Ok(Exit::default())).into()),
                ));
            }
            (&Intent::Access(id, _), _) if has_snapshot => self.checks.end_change(id),
            _ => {}
        }
        self.step(Event::Close(request, closing));
        match closing {
            Closing::Done => {
                let key = if let Intent::Create { key, .. } = intent { key } else { None };
                for id in created {
                    self.count("sandboxes");
                    self.checks.confirmed(id, key.clone());
                    self.known.extend(self.checks.group_of(id));
                    (self.checks.group_of(id).len() > 1).then(|| self.count("groups"));
                }
            }
            Closing::Disconnected => self.perhaps_repeat(intent),
            Closing::Cancelled => {}
        }
    }

    /// After a lost connection. A command with no key cannot be repeated, and some clients have died.
    pub(super) fn perhaps_repeat(&mut self, intent: Intent) {
        if !matches!(&intent, Intent::Exec(_, exec) if exec.key.is_none())
            && !self.strikes(0.15, "clients lost")
        {
            self.count("repeats");
            let back_off = self.a_while();
            self.plan(back_off, Happening::Send(intent));
        }
    }
}
