//! Sandboxes as the host has them. Each agent holds its steps until it is told to forget them, as the real one does.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use dsec_proto::message::{Exec, Exit};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Event, Report};

use super::{Bug, Happening, Local, World};

#[derive(Clone, Debug, Default)]
pub struct Guest {
    pub permit: u32,
    pub is_dead: bool,
    pub is_frozen: bool,
    /// A rollback has begun on it, and has not ended.
    pub is_half_made: bool,
    pub held: BTreeMap<u64, Held>,
    /// What the engine has sent, and the agent has yet to read.
    pub inbox: VecDeque<Message>,
}

#[derive(Clone, Debug)]
pub struct Held {
    pub exec: Exec,
    /// Its exit code, which no other run has.
    pub token: i32,
    pub result: Option<Result<Exit>>,
}

#[derive(Clone, Debug)]
pub enum Message {
    Exec(Box<Exec>),
    Cancel(u64),
    Forget(u64),
}

impl World {
    pub(super) fn tell_agent(&mut self, id: SandboxId, message: Message) {
        if let Some(guest) = self.guests.get_mut(&id) {
            guest.inbox.push_back(message);
            self.soon(Local::Deliver(id));
        }
    }

    /// The agent reads its next message.
    pub(super) fn deliver(&mut self, id: SandboxId) {
        let Some(guest) = self.guests.get_mut(&id).filter(|guest| !guest.is_dead) else { return };
        match guest.inbox.pop_front() {
            Some(Message::Exec(exec)) => self.join_or_start(id, *exec),
            Some(Message::Cancel(step)) => {
                let killed = Err(Fault::new(Code::Cancelled, "the command was cancelled"));
                guest
                    .held
                    .get_mut(&step)
                    .into_iter()
                    .for_each(|held| _ = held.result.get_or_insert(killed.clone()));
                self.soon(Local::Result(id, step));
            }
            Some(Message::Forget(step)) => drop(guest.held.remove(&step)),
            None => {}
        }
    }

    fn join_or_start(&mut self, id: SandboxId, exec: Exec) {
        let step = exec.step.expect("the engine numbers what an agent is to hold");
        match self.guests[&id].held.get(&step).filter(|_| self.bug != Some(Bug::RunsAHeldStepAgain)).cloned()
        {
            Some(held) => {
                self.checks.joined(id, &held.exec, &exec);
                held.result.is_some().then(|| self.soon(Local::Result(id, step)));
            }
            None if self.strikes(self.rates.failure, "commands refused") => {
                let refusal =
                    Fault { had_no_effect: true, ..Fault::new(Code::Overloaded, "the agent refused it") };
                self.conclude(id, step, Err(refusal));
            }
            None => {
                self.check_is_whole(id);
                let token = self.checks.started(id, &exec);
                self.hold(id, Held { exec, token, result: None });
            }
        }
    }

    pub(super) fn hold(&mut self, id: SandboxId, held: Held) {
        let (step, time) = (held.exec.step.unwrap_or_default(), self.a_while());
        self.plan(time, Happening::StepEnds(id, step, held.token));
        self.guests.entry(id).and_modify(|guest| drop(guest.held.insert(step, held)));
    }

    pub(super) fn end_step(&mut self, id: SandboxId, step: u64, token: i32) {
        let Some(guest) = self.guests.get_mut(&id).filter(|guest| !guest.is_dead) else { return };
        let Some(held) =
            guest.held.get_mut(&step).filter(|held| held.token == token && held.result.is_none())
        else {
            return;
        };
        if guest.is_frozen {
            return self.plan(Duration::from_secs(5), Happening::StepEnds(id, step, token));
        }
        held.result = Some(Ok(Exit { exit_code: token, ..Exit::default() }));
        self.checks.step_ended(id, token);
        // An engine that has not yet asked for it does so later.
        if guest
            .inbox
            .iter()
            .all(|message| !matches!(message, Message::Exec(exec) if exec.step == Some(step)))
        {
            self.soon(Local::Result(id, step));
        }
    }

    pub(super) fn kill_an_agent(&mut self) {
        let Some(id) = self.rng.choice(self.guests.keys()).copied() else { return };
        self.count("agents killed");
        self.guests.entry(id).and_modify(|guest| guest.is_dead = true);
        self.checks.excuse(id);
        self.soon(Local::Event(Event::Report(id, Report::Lost("its agent died".into()))));
    }
}
