//! A step from its start until the journal has its result. It belongs to no call: calls come to watch it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use dsec_journal::Record;
use dsec_proto::message::{Chunk, Done, EndOfInput, Exec, Exit, Feed, Finished, Forget, Status};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId};
use futures_lite::future;
use tokio::sync::{Notify, SetOnce};

use super::{conclusion, with_whole_command};
use crate::ledger::spill::{self, Recorder};
use crate::runtime;
use crate::sandbox::verdict::Circumstances;
use crate::sandbox::{Busy, Sandbox, keys};
use crate::shard::Shard;

/// How long a command with a transient key waits for its client, which connects again at once if it lives.
const GRACE_AFTER_LOSS: Duration = Duration::from_secs(1);
/// After a restart, thousands of clients come back together from their back-off.
const GRACE_AFTER_RESTART: Duration = Duration::from_secs(60);
/// How long an agent may take to hand over the results that it holds.
const HANDOVER: Duration = Duration::from_secs(1);
const SPILL_RETRY_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Flights {
    by_step: RefCell<BTreeMap<(SandboxId, u64), Rc<Flight>>>,
    landed: Notify,
}

#[derive(Debug)]
pub struct Flight {
    sandbox: Rc<Sandbox>,
    number: u64,
    has_input: bool,
    /// How long it runs on once its last watcher is lost. With a user's key, that is for ever.
    grace: Option<Duration>,
    watchers: Cell<u32>,
    visits: Cell<u64>,
    /// Set once the agent has been sent the request, which must come before any input.
    sent: SetOnce<()>,
    has_all_input: Cell<bool>,
    /// It may have waited for input that had no way to come.
    was_starved: Cell<bool>,
    cancelled: SetOnce<Fault>,
    outcome: SetOnce<Rc<Finished>>,
    /// Until this time, it may have ended before its adoption.
    handed_over_by: Duration,
}

impl Flights {
    pub fn get(&self, id: SandboxId, number: u64) -> Option<Rc<Flight>> {
        self.by_step.borrow().get(&(id, number)).cloned()
    }

    pub fn numbers(&self, id: SandboxId) -> BTreeSet<u64> {
        self.by_step.borrow().range((id, 0)..=(id, u64::MAX)).map(|((_, number), _)| *number).collect()
    }

    /// Waits for the results that the sandbox's agent held when it was adopted.
    pub async fn all_handed_over(&self, shard: &Shard, id: SandboxId) {
        let flights: Vec<_> =
            self.by_step.borrow().range((id, 0)..=(id, u64::MAX)).map(|(_, flight)| flight.clone()).collect();
        for flight in flights.iter().filter(|flight| flight.handed_over_by > shard.timer.now()) {
            flight.peek(shard).await;
        }
    }

    /// Waits until every step of a sandbox that has ended is in the book.
    pub async fn all_landed(&self, id: SandboxId) {
        while self.by_step.borrow().range((id, 0)..=(id, u64::MAX)).next().is_some() {
            self.landed.notified().await;
        }
    }
}

impl Flight {
    /// `exec` has its step's number, and `whole` is what [`super::begin`] gave.
    pub fn launch(
        shard: &Rc<Shard>,
        busy: Rc<Busy>,
        exec: Exec,
        whole: Option<Record>,
        adopted: Option<f64>,
    ) -> Rc<Self> {
        let grace = if exec.key.is_some() { GRACE_AFTER_LOSS } else { Duration::ZERO };
        let flight = Rc::new(Self {
            sandbox: busy.sandbox.clone(),
            number: exec.step.unwrap_or_default(),
            has_input: exec.stdin,
            grace: (!keys::is_users(&exec)).then_some(grace),
            watchers: Cell::new(0),
            visits: Cell::new(0),
            sent: SetOnce::new(),
            has_all_input: Cell::new(!exec.stdin),
            was_starved: Cell::new(adopted.is_some() && exec.stdin),
            cancelled: SetOnce::new(),
            outcome: SetOnce::new(),
            handed_over_by: if adopted.is_some() { shard.timer.now() + HANDOVER } else { Duration::ZERO },
        });
        shard.flights.by_step.borrow_mut().insert((flight.sandbox.id, flight.number), flight.clone());
        if adopted.is_some() && flight.grace.is_some() {
            runtime::spawn(flight.clone().await_return(shard.clone(), GRACE_AFTER_RESTART));
        }
        let circumstances = Circumstances::note(shard, &flight.sandbox, adopted);
        runtime::spawn(flight.clone().fly(shard.clone(), busy, exec, whole, circumstances));
        flight
    }

    /// Its result, unless it is still running.
    pub async fn peek(&self, shard: &Shard) -> Option<Rc<Finished>> {
        shard.timer.before(self.handed_over_by, self.outcome.wait()).await.cloned()
    }

    /// Passes on the call's input, and waits for the result.
    pub async fn watch(self: &Rc<Self>, shard: &Rc<Shard>, call: &Call) -> Result<Rc<Finished>> {
        self.watchers.update(|count| count + 1);
        self.visits.update(|count| count + 1);
        let result = async { Ok(self.outcome.wait().await.clone()) };
        let outcome = future::or(result, call.unless_failed(self.feed(call))).await;
        self.watchers.update(|count| count - 1);

        if let (Err(fault), 0) = (&outcome, self.watchers.get()) {
            self.was_starved.update(|was_starved| was_starved || !self.has_all_input.get());
            match self.grace {
                // Not the caller's own fault, which could claim that the command had no effect.
                _ if fault.code == Code::Cancelled => {
                    let _ = self.cancelled.set(Fault::new(Code::Cancelled, "the call was cancelled"));
                }
                Some(grace) => runtime::spawn(self.clone().await_return(shard.clone(), grace)),
                None => {}
            }
        }
        outcome
    }

    /// It resolves only if the call's input is broken. A failure of the agent's shows in the result.
    async fn feed<T>(&self, call: &Call) -> Result<T> {
        if self.has_input {
            self.sent.wait().await;
            if let Ok(onward) = self.sandbox.agent().call(Feed { step: self.number }).await {
                while let Some(chunk) = call.next_item::<Chunk>().await? {
                    let _ = onward.send(chunk).await;
                }
                let _ = onward.send(EndOfInput {}).await;
                self.has_all_input.set(onward.expect::<Done>().await.is_ok());
            }
        }
        future::pending().await
    }

    /// Cancels the command, unless a call comes to watch it in time.
    async fn await_return(self: Rc<Self>, shard: Rc<Shard>, grace: Duration) {
        let visits = self.visits.get();
        let has_ended = shard.timer.before(shard.timer.now() + grace, self.outcome.wait()).await.is_some();
        if !has_ended && self.visits.get() == visits {
            let message =
                "the command was killed, since its client lost the connection and did not return in time";
            let _ = self.cancelled.set(Fault::new(Code::Unavailable, message));
        }
    }

    async fn fly(
        self: Rc<Self>,
        shard: Rc<Shard>,
        busy: Rc<Busy>,
        exec: Exec,
        whole: Option<Record>,
        circumstances: Circumstances,
    ) {
        let (id, ledger) = (self.sandbox.id, &shard.ledger);
        let mut recorder = Recorder::new(id, self.number);
        let run = self.run(&shard, exec, &mut recorder, circumstances);
        let outcome = with_whole_command(&shard, id, self.number, whole, run).await;
        drop(busy);

        let mut finished = conclusion(id, self.number, outcome);
        let is_held = !finished.fault.as_ref().is_some_and(|fault| fault.had_no_effect);
        if finished.exit.is_some() {
            // Callers need not wait for the file.
            if let Some(output) = recorder.in_memory() {
                let _ = self.outcome.set(Finished { output: output.to_vec(), ..finished.clone() }.into());
            }
            match self.save(&shard, &mut recorder).await {
                Ok(saved) => (finished.output, finished.spilled_bytes) = saved,
                // They have had it whole, so the step stands.
                Err(_) if self.outcome.initialized() => finished.spilled_bytes = spill::MISSING,
                Err(fault) => finished = conclusion(id, self.number, Err(fault)),
            }
        } else {
            recorder.discard(ledger).await;
        }
        if !self.outcome.initialized() {
            let _ = self.outcome.set(finished.clone().into());
        }
        shard.counters.finished(&finished);
        ledger.append(finished).expect("a record of a result is short");
        shard.flights.by_step.borrow_mut().remove(&(id, self.number));
        shard.flights.landed.notify_waiters();

        // The result is let go here, so that thousands do not wait in memory for a full disk.
        let (agent, step) = (self.sandbox.agent(), self.number);
        drop((self, recorder));
        if is_held {
            ledger.written().await;
            let _ = agent.ask::<Done>(Forget { step }).await;
        }
    }

    async fn run(
        &self,
        shard: &Rc<Shard>,
        exec: Exec,
        recorder: &mut Recorder,
        circumstances: Circumstances,
    ) -> Result<Exit> {
        let (timeout, most_bytes) = (exec.timeout()?, 2 * exec.output_cap_bytes()?);
        let follow = async {
            let onward = self.sandbox.agent().call(exec).await?;
            let _ = self.sent.set(());
            let collect = async {
                let mut bytes = 0;
                loop {
                    match onward.receive().await?.into_body() {
                        Body::Chunk(chunk) if chunk.data.is_empty() => {}
                        Body::Chunk(chunk) if bytes + chunk.data.len() <= most_bytes => {
                            bytes += chunk.data.len();
                            recorder.push(&shard.ledger, *chunk).await?;
                        }
                        other => return Exit::try_from(other),
                    }
                }
            };
            future::or(collect, circumstances.watch(shard, &self.sandbox, &onward, timeout)).await
        };
        let outcome = future::or(follow, async { Err(self.cancelled.wait().await.clone()) }).await;
        match circumstances.judge_command(shard, &self.sandbox, outcome, timeout).await? {
            Exit { status: Status::TimedOut, .. } if self.was_starved.get() => Err(Fault::new(
                Code::Unavailable,
                "the command reached its timeout, but a lost connection may have held up its input",
            )),
            exit => Ok(exit),
        }
    }

    /// Output that callers have had already is worth waiting for room for, as long as its sandbox lives.
    async fn save(&self, shard: &Shard, recorder: &mut Recorder) -> Result<(Vec<Chunk>, u64)> {
        loop {
            match recorder.finish(&shard.ledger).await {
                Err(_) if self.outcome.initialized() && !self.sandbox.epitaph.initialized() => {
                    let retry_at = shard.timer.now() + SPILL_RETRY_PERIOD;
                    let pause = shard.timer.before(retry_at, self.sandbox.epitaph.wait());
                    shard.ledger.holding(recorder.buffered_bytes(), pause).await;
                }
                saved => return saved,
            }
        }
    }
}
