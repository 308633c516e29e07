//! A shard's driver, which carries out the real state machine's effects and may die between any two.

use std::collections::BTreeMap;
use std::time::Duration;

use dsec_journal::Record;
use dsec_proto::journal::Created;
use dsec_proto::message::{Exit, Group, SandboxInfo, Service};
use dsec_proto::shard::Permit;
use dsec_proto::{Code, Fault, Result, SandboxId, project};
use dsec_sched::sandbox::{
    Effect, Event, Freed, Launched, Lifetimes, Now, Operation, Rejoined, Report, RequestId, Sandboxes,
    conclusion,
};
use dsec_sched::{Admission, Capacity, Ticket};

use super::clients::Call;
use super::host::{Guest, Held, Message};
use super::rollbacks::Rollback;
use super::{Bug, Happening, Local, World};

const CAPACITY: Capacity = Capacity { permits: 5, queue: 4, cores: 2 };
const WRITE_RETRY_PERIOD: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Engine {
    pub machine: Sandboxes,
    pub admission: Admission,
    pub calls: BTreeMap<RequestId, Call>,
    pub plans: BTreeMap<RequestId, Plan>,
    pub rollbacks: BTreeMap<RequestId, Rollback>,
    started: Duration,
    /// With the order that waits for it, and its number once it has been granted.
    permits: BTreeMap<SandboxId, (Ticket, Option<RequestId>, Option<u32>)>,
    /// The steps whose results it waits for, each with whether it was adopted.
    running: BTreeMap<(SandboxId, u64), bool>,
    /// The records of the write that is under way.
    writing: Option<Vec<Record>>,
    alarm: Option<Duration>,
}

#[derive(Debug)]
pub struct Plan {
    pub lifetimes: Lifetimes,
    /// Of a fork: the commands that were running in its snapshot.
    pub inherited: Vec<Held>,
    /// Its original had seen a fault by the end of that.
    pub is_spoiled: bool,
}

impl World {
    pub(super) fn start_engine(&mut self) {
        let (index, was_torn) = self.disk.recover();
        was_torn.then(|| self.count("torn tails"));
        let live: BTreeMap<_, _> =
            index.live().map(|(id, history)| (id, *history.created().permit)).collect();
        self.checks.recovered(|id| live.contains_key(&id));
        self.guests.retain(|id, guest| live.contains_key(id) && !guest.is_dead);

        let (mut admission, mut permits) = (Admission::new(CAPACITY), BTreeMap::new());
        for (id, Permit { number, cores, .. }) in
            live.clone().into_iter().filter(|(id, _)| self.guests.contains_key(id))
        {
            let ticket = admission.restore(dsec_sched::Permit { number, cores }, self.weight(id));
            permits.insert(id, (ticket, None, Some(number)));
        }
        let mut machine = Sandboxes::new(index);
        let now = Now { monotonic: Duration::ZERO, unix_s: self.now.as_secs_f64() };
        for id in live.into_keys() {
            machine
                .step(now, Event::Found(id, self.guests.contains_key(&id).then_some(()).ok_or("it is gone")));
        }
        let (calls, plans, rollbacks, running) = Default::default();
        self.engines += 1;
        self.engine = Some(Engine {
            machine,
            admission,
            calls,
            plans,
            rollbacks,
            started: self.now,
            permits,
            running,
            writing: None,
            alarm: None,
        });
        self.run_effects();
    }

    /// It may have sent or written a part of what it meant to.
    pub(super) fn crash(&mut self) {
        self.note(|| "the engine dies".into());
        let engine = self.engine.take().expect("it was running");
        engine.writing.into_iter().for_each(|records| self.disk.tear(&records, &mut self.rng));
        for id in self.guests.keys().copied().collect::<Vec<_>>() {
            (0..self.rng.usize(..=self.guests[&id].inbox.len())).for_each(|_| self.deliver(id));
            self.guests.entry(id).and_modify(|guest| guest.inbox.clear());
            self.guests[&id].held.values().for_each(|held| self.checks.left_with_agent(id, &held.exec));
        }
        self.checks.crashed();
        engine.calls.into_values().for_each(|call| self.perhaps_repeat(call.intent));
        let downtime = self.a_while();
        self.plan(downtime, Happening::StartEngine);
    }

    pub(super) fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("only a running engine does anything")
    }

    pub(super) fn step(&mut self, event: Event) {
        self.note(|| format!("<- {event:?}"));
        let now = Now { monotonic: self.now - self.engine().started, unix_s: self.now.as_secs_f64() };
        self.engine().machine.step(now, event);
    }

    pub(super) fn run_effects(&mut self) {
        if self.engine.is_none() {
            return;
        }
        while let Some(effect) = self.engine().machine.next_effect() {
            if self.strikes(self.rates.crash, "crashes") {
                return self.crash();
            }
            self.note(|| format!("-> {effect:?}"));
            self.execute(effect);
        }
        let (now, engine) = (self.now, self.engine());
        let next = engine.machine.next_alarm().map(|time| time + engine.started);
        if let Some(time) = next.filter(|time| engine.alarm.is_none_or(|set| *time < set)) {
            engine.alarm = Some(time);
            self.plan(time.saturating_sub(now), Happening::InEngine(self.engines, Local::Alarm));
        }
    }

    pub(super) fn in_engine(&mut self, local: Local) {
        match local {
            Local::Event(event) => self.step(event),
            Local::Alarm => {
                let now = self.now;
                self.engine().alarm.take_if(|time| *time <= now);
                self.step(Event::Alarm);
            }
            Local::Write => self.begin_write(),
            Local::FinishWrite => self.finish_write(),
            Local::Deliver(id) => self.deliver(id),
            Local::Operated(id, operation) => self.finish_operation(id, operation),
            Local::Snapshotted(request, original) => {
                let (outcome, is_spoiled) =
                    (self.outcome("snapshots failed"), self.checks.has_seen_a_fault(original));
                self.engine().plans.entry(request).and_modify(|plan| plan.is_spoiled = is_spoiled);
                let is_whole = self.checks.group_of(original).iter().all(|id| self.guests.contains_key(id));
                self.step(Event::Snapshotted(
                    request,
                    if is_whole { outcome } else { Err(original.unknown()) },
                ));
            }
            Local::Launched(request, id) => self.finish_launch(request, id),
            Local::Restored(ids, place, checkpoint) => self.restore_member(ids, place, checkpoint),
            Local::Result(id, step) => {
                let result = self.guests.get(&id).and_then(|guest| guest.held.get(&step)?.result.clone());
                result.into_iter().for_each(|result| self.conclude(id, step, result));
            }
            Local::HangUp(request, closing) => self.hang_up(request, closing),
        }
        self.run_effects();
    }

    fn execute(&mut self, effect: Effect) {
        match effect {
            Effect::Reply(request, reply) => self.hear(request, reply),
            Effect::Write { is_urgent } => {
                let gathering = Duration::from_millis(if is_urgent { 0 } else { 50 });
                self.plan(gathering, Happening::InEngine(self.engines, Local::Write));
            }
            Effect::Prepare(request) => {
                let outcome = self.outcome("images not found");
                self.soon(Local::Event(Event::Prepared(request, outcome)));
            }
            Effect::Admit(request, id) => self.queue(request, id),
            Effect::Snapshot(request, original) => {
                let (guests, engine) = (&self.guests, self.engine.as_mut().expect("it runs"));
                let held = guests.get(&original).into_iter().flat_map(|guest| &guest.held);
                let running = held.filter(|(step, held)| {
                    held.result.is_none() && engine.running.contains_key(&(original, **step))
                });
                let inherited = running.map(|(_, held)| held.clone()).collect();
                engine.plans.entry(request).and_modify(|plan| plan.inherited = inherited);
                self.soon(Local::Snapshotted(request, original));
            }
            Effect::Launch(request, id) => {
                let permit = self.engine().permits[&id].2.expect("a launch comes after its permit");
                self.checks.launched(
                    id,
                    self.guests.iter().find(|(_, guest)| guest.permit == permit).map(|(id, _)| *id),
                );
                let is_spoiled = self.engine().plans.get(&request).is_some_and(|plan| plan.is_spoiled);
                self.checks.copied(is_spoiled, || format!("the fork {id}"));
                self.guests.insert(id, Guest { permit, ..Guest::default() });
                self.soon(Local::Launched(request, id));
            }
            Effect::Discard(request) => drop(self.engine().plans.remove(&request)),
            Effect::Restore(ids, checkpoint) => self.begin_restore(ids, checkpoint),
            Effect::Operate(id, operation) => {
                if matches!(
                    operation,
                    Operation::Freeze
                        | Operation::Save
                        | Operation::Reclaim
                        | Operation::Load
                        | Operation::Thaw
                ) {
                    self.checks.begin_change(id);
                }
                self.soon(Local::Operated(id, operation));
            }
            Effect::Interrupt(_) => self.count("reclaims interrupted"),
            Effect::Adopted(_) => self.count("adoptions"),
            Effect::End(id, ending, reason) => {
                let members = self.checks.group_of(id);
                let is_busy = members.iter().filter_map(|id| self.guests.get(id)).any(|guest| {
                    !guest.is_frozen
                        && guest.held.values().any(|held| held.result.is_none() && held.exec.key.is_some())
                });
                self.checks.ended(id, ending, is_busy);
                self.fail_steps(id, &reason);
            }
            Effect::Release(id) => {
                let Some((ticket, ..)) = self.engine().permits.remove(&id) else { return };
                if self.bug != Some(Bug::KeepsAPermit)
                    || self.guests.contains_key(&id)
                    || self.rng.u8(..8) > 0
                {
                    self.engine().admission.withdraw(ticket);
                }
                self.admit();
            }
            Effect::Run(id, run) => {
                self.engine().running.insert((id, run.exec.step.unwrap_or_default()), run.adopted.is_some());
                self.tell_agent(id, Message::Exec(run.exec.into()));
            }
            Effect::Cancel(id, step, fault) => {
                let Some(&was_adopted) = self.engine().running.get(&(id, step)) else { return };
                self.tell_agent(id, Message::Cancel(step));
                (!was_adopted).then(|| self.conclude(id, step, Err(fault)));
            }
            Effect::Forget(id, step) => self.tell_agent(id, Message::Forget(step)),
        }
    }

    pub(super) fn fail_steps(&mut self, id: SandboxId, reason: &Fault) {
        let steps: Vec<_> =
            self.engine().running.range((id, 0)..=(id, u64::MAX)).map(|((_, step), _)| *step).collect();
        steps.into_iter().for_each(|step| self.conclude(id, step, Err(reason.clone())));
    }

    /// Reports a step's result, with or without a wait for its output to be saved.
    pub(super) fn conclude(&mut self, id: SandboxId, step: u64, outcome: Result<Exit>) {
        if self.engine.as_mut().and_then(|engine| engine.running.remove(&(id, step))).is_none() {
            return;
        }
        let finished = conclusion(id, step, outcome);
        if finished.exit.is_some() && self.rng.bool() {
            self.step(Event::Report(id, Report::Exited(finished.clone().into())));
        }
        self.soon(Local::Event(Event::Report(id, Report::Finished(finished.into()))));
    }

    fn weight(&self, id: SandboxId) -> u32 {
        match &self.checks.group_of(id)[..] {
            [_] => 1,
            [infra, services @ ..] if *infra == id => services.len().try_into().unwrap_or(u32::MAX),
            _ => 0,
        }
    }

    fn queue(&mut self, request: RequestId, id: SandboxId) {
        let weight = self.weight(id);
        if weight == 0 {
            let (ticket, permit) = self.engine().admission.admit_extra(1);
            self.engine().permits.insert(id, (ticket, None, Some(permit.number)));
            return self.soon(Local::Event(Event::Admitted(request, Ok(()))));
        }
        match self.engine().admission.request_many(project::DEFAULT, 1, weight) {
            Ok(ticket) => {
                self.engine().permits.insert(id, (ticket, Some(request), None));
                self.admit();
            }
            Err(_) => {
                self.step(Event::Admitted(request, Err(Fault::new(Code::Overloaded, "the queue is full"))))
            }
        }
    }

    fn admit(&mut self) {
        while let Some((ticket, permit)) = self.engine().admission.admit_next() {
            let waiting = self.engine().permits.values_mut().find(|(other, ..)| *other == ticket);
            // A ticket that nobody waits for is a leak, which the checkers find.
            let Some((_, Some(request), number)) = waiting else { continue };
            let request = *request;
            *number = Some(permit.number);
            self.soon(Local::Event(Event::Admitted(request, Ok(()))));
        }
    }

    pub(super) fn outcome(&mut self, what: &'static str) -> Result<()> {
        if self.strikes(self.rates.failure, what) { Err(Fault::new(Code::Unavailable, what)) } else { Ok(()) }
    }

    fn finish_launch(&mut self, request: RequestId, id: SandboxId) {
        let outcome = self.outcome("launches failed");
        let plan = self.engine().plans.get(&request).map(|plan| (plan.lifetimes, plan.inherited.clone()));
        let launched = outcome.and(plan.ok_or_else(|| Fault::new(Code::Cancelled, "it has ended"))).map(
            |(lifetimes, held)| {
                let members = self.checks.group_of(id);
                let services = members[1..]
                    .iter()
                    .map(|id| Service { sandbox: Some(id.to_string()), ..Service::default() });
                let layout = Group { services: services.collect(), networks: Vec::new() };
                let info = SandboxInfo {
                    group: (members.len() > 1).then(|| members[0].to_string()),
                    layout: (members.len() > 1 && members[0] == id).then(|| layout.into()),
                    id: id.to_string(),
                    project: project::DEFAULT.into(),
                    created_unix_s: self.now.as_secs_f64(),
                    ttl_running_stop_s: lifetimes.idle.as_secs_f64(),
                    ttl_paused_stop_s: lifetimes.paused.as_secs_f64(),
                    ..SandboxInfo::default()
                };
                let permit = Permit { number: self.guests[&id].permit, cores: Vec::new(), gpus: None };
                let inherited = held.iter().map(|held| held.exec.clone()).collect();
                for held in held {
                    self.count("commands forked");
                    self.checks.inherited(id, &held.exec, held.token);
                    self.hold(id, held);
                }
                Launched {
                    record: Created { info: info.into(), permit: permit.into(), ..Created::default() },
                    inherited,
                    history: Vec::new(),
                }
                .into()
            },
        );
        self.step(Event::Report(id, Report::Launched(launched)));
    }

    fn finish_operation(&mut self, id: SandboxId, operation: Operation) {
        let outcome = match operation {
            Operation::Freeze | Operation::Save | Operation::Reclaim | Operation::Load | Operation::Thaw => {
                self.checks.end_change(id);
                self.outcome("pauses or wakes failed")
            }
            _ => Ok(()),
        };
        let is_in_group = self.checks.group_of(id).len() > 1;
        if is_in_group && outcome.is_err() && matches!(operation, Operation::Load | Operation::Thaw) {
            self.checks.excuse(id);
        }
        let Some(guest) = self.guests.get_mut(&id) else { return };
        let report = match operation {
            Operation::Rejoin { .. } => Report::Rejoined(Ok(Rejoined::Holding(
                guest.held.values().map(|held| held.exec.clone()).collect(),
            ))),
            Operation::Settle { is_paused } => {
                guest.is_frozen = is_paused;
                Report::Settled(Ok(self.rng.bool()))
            }
            // One that fails may have frozen it all the same.
            Operation::Freeze => {
                guest.is_frozen = true;
                Report::Frozen(outcome)
            }
            Operation::Thaw => Report::Thawed(outcome.inspect(|()| guest.is_frozen = false)),
            Operation::Save if outcome.is_err() && self.rng.bool() => {
                Report::NotSaved(Fault::internal("no room"))
            }
            Operation::Save | Operation::Reclaim => Report::Emptied(outcome.map(|()| Freed::default())),
            Operation::Load => Report::Loaded(outcome),
            Operation::Collect => Report::Collected,
            Operation::Unlink => Report::Unlinked,
            Operation::Remove => {
                self.guests.remove(&id);
                Report::Removed
            }
        };
        self.step(Event::Report(id, report));
    }

    fn begin_write(&mut self) {
        let engine = self.engine();
        if engine.writing.is_none() && !engine.machine.journal().unwritten().is_empty() {
            engine.writing = Some(engine.machine.journal().unwritten().to_vec());
            self.soon(Local::FinishWrite);
        }
    }

    fn finish_write(&mut self) {
        let records = self.engine().writing.take().expect("it was begun");
        if self.disk.is_full {
            self.count("writes failed");
            self.disk.tear(&records, &mut self.rng);
            self.plan(WRITE_RETRY_PERIOD, Happening::InEngine(self.engines, Local::Write));
            return self.step(Event::Written(Err(Fault::new(Code::DiskFull, "the disk is full"))));
        }
        if self.bug != Some(Bug::LosesAWrite) || self.rng.u8(..8) > 0 {
            self.disk.write(&records);
        }
        self.step(Event::Written(Ok(records.len())));
        if self.engine().machine.journal().unwritten().is_empty() && self.strikes(0.05, "compactions") {
            self.disk.compact(&self.engine.as_ref().expect("it runs").machine.journal().index);
        }
    }
}
