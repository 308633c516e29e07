//! A step on its way through the agent: the request and the input go in, and the output comes out into the journal.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use dsec_journal::{Record, Spill};
use dsec_proto::guest::{Body, Feed};
use dsec_proto::journal::Finished;
use dsec_proto::message::{Chunk, Done, EndOfInput, Exec, Exit, Status};
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Report, Run, conclusion};
use futures_lite::future;
use tokio::sync::SetOnce;

use super::interaction::Exchange;
use super::verdict::Circumstances;
use super::{Sandbox, Sandboxes};
use crate::journal::spill::{self, Recorder};

const SPILL_RETRY_PERIOD: Duration = Duration::from_millis(500);

/// After a session's command is cancelled, the agent gives its shell some time to recover.
const RECOVERY_BEGINS_WITHIN: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct Step {
    /// Set once the agent has been sent the request, which must come before any input.
    sent: SetOnce<()>,
    cancelled: SetOnce<Fault>,
    has_input: bool,
    /// Not all of it has reached the agent.
    wants_input: Cell<bool>,
    feeders: Cell<u32>,
    /// It may have waited for input that had no way to come.
    was_starved: Cell<bool>,
}

impl Step {
    pub fn cancel(&self, fault: Fault) {
        let _ = self.cancelled.set(fault);
    }
}

/// A call that passes its input on to a step.
struct Feeder<'a>(&'a Step);

impl Drop for Feeder<'_> {
    fn drop(&mut self) {
        let Self(step) = self;
        step.feeders.update(|count| count - 1);
        step.was_starved
            .update(|was_starved| was_starved || (step.feeders.get() == 0 && step.wants_input.get()));
    }
}

impl Sandboxes {
    pub(super) fn run(self: &Rc<Self>, sandbox: Rc<Sandbox>, run: Box<Run>) {
        let (number, stdin) = (run.exec.step.unwrap_or_default(), run.exec.stdin);
        let was_starved = (stdin && run.adopted.is_some()).into();
        let step =
            Rc::new(Step { has_input: stdin, wants_input: stdin.into(), was_starved, ..Step::default() });
        sandbox.steps.borrow_mut().insert(number, step.clone());
        self.spawn(async move |all| {
            let (Run { exec, whole, adopted }, id) = (*run, sandbox.id());
            let (mut recorder, is_in_session) = (Recorder::new(id, number), exec.session.is_some());
            let follow = all.follow(&sandbox, &step, exec, &mut recorder, adopted);
            let outcome = all.with_whole_command(id, number, whole, follow).await;
            let finished = all.save_output(&sandbox, conclusion(id, number, outcome), recorder).await;
            sandbox.steps.borrow_mut().remove(&number);
            all.finish(id, finished);
            if is_in_session && step.cancelled.initialized() {
                all.state.timer().sleep(RECOVERY_BEGINS_WITHIN).await;
                sandbox.clock.catch_up().await;
            }
        });
    }

    pub(super) fn finish(&self, id: SandboxId, finished: Finished) {
        self.counters.finished(&finished);
        self.state.report(id, Report::Finished(finished.into()));
    }

    /// It resolves only if the call's input is broken. A failure of the agent's shows in the result.
    pub(super) async fn feed<T>(&self, call: &Call, id: SandboxId, number: u64) -> Result<T> {
        let found = self
            .get(id)
            .and_then(|sandbox| Some((sandbox.steps.borrow().get(&number)?.clone(), sandbox.clone())));
        let Some((step, sandbox)) = found.filter(|(step, _)| step.has_input) else {
            return future::pending().await;
        };
        step.feeders.update(|count| count + 1);
        let _feeder = Feeder(&step);
        step.sent.wait().await;
        if let Ok(onward) = sandbox.context.agent().call(Feed { step: number }).await {
            while let Some(chunk) = call.next_item::<Chunk>().await? {
                let _ = onward.send(chunk).await;
            }
            let _ = onward.send(EndOfInput {}).await;
            step.wants_input.set(onward.expect::<Done>().await.is_err());
        }
        future::pending().await
    }

    /// Saves a long command while it runs. If that fails, the trajectory has the command's start and says so.
    pub(super) async fn with_whole_command(
        &self,
        id: SandboxId,
        number: u64,
        whole: Option<Record>,
        run: impl Future<Output = Result<Exit>>,
    ) -> Result<Exit> {
        let (folder, file) = (&self.writer.folder, Spill::command(number));
        let save = async { spill::write(folder, id, file, None, vec![whole?]).await.ok().map(drop) };
        let (outcome, saved) = future::zip(run, save).await;
        // The step will be withdrawn. The file must go first, since the next command may get its number.
        if saved.is_some() && outcome.as_ref().is_err_and(|fault| fault.had_no_effect) {
            spill::discard(folder, id, file).await;
        }
        outcome
    }

    async fn follow(
        &self,
        sandbox: &Sandbox,
        step: &Step,
        exec: Exec,
        recorder: &mut Recorder,
        adopted: Option<f64>,
    ) -> Result<Exit> {
        let mut circumstances = Circumstances::note(&self.env, sandbox, adopted);
        let (timeout, most_bytes) = (exec.timeout()?, 2 * exec.output_cap_bytes()?);
        let exchange = Exchange::of(&self.env.disk, sandbox, &exec);
        exchange.iter().for_each(|exchange| exchange.begin(&mut circumstances.marks));
        let repeat = adopted.map(|_| exec.clone());
        let follow = async {
            let onward = sandbox.context.agent().call(exec).await?;
            let _ = step.sent.set(());
            let collect = async {
                let mut bytes = 0;
                loop {
                    match onward.receive().await?.into_body() {
                        Body::Chunk(chunk) if chunk.data.is_empty() => {}
                        Body::Chunk(chunk) if bytes + chunk.data.len() <= most_bytes => {
                            bytes += chunk.data.len();
                            recorder.push(&self.writer.folder, *chunk).await?;
                        }
                        other => return Exit::try_from(other),
                    }
                }
            };
            future::or(collect, circumstances.watch(&onward, timeout)).await
        };
        let cancel = async {
            let fault = step.cancelled.wait().await.clone();
            let Some(repeat) = repeat else { return Err(fault) };
            // A second call that joins the step and is dropped kills it, unless it has ended. The first hears which.
            drop(sandbox.context.agent().call(repeat).await);
            future::pending().await
        };
        let outcome =
            future::or(follow, cancel).await.map_err(|fault| step.cancelled.get().cloned().unwrap_or(fault));
        let status = outcome.as_ref().ok().map(|exit| exit.status);
        let judged = circumstances.judge_command(outcome, timeout).await;
        if let Some(exchange) = exchange {
            exchange.end(circumstances.marks, status, &judged);
        }
        match judged? {
            Exit { status: Status::TimedOut, .. } if step.was_starved.get() => Err(Fault::new(
                Code::Unavailable,
                "the command reached its timeout, but a lost connection may have held up its input",
            )),
            exit => Ok(exit),
        }
    }

    /// Completes a step's record. Output that callers have had already is worth waiting for room for, as long as its
    /// sandbox lives.
    async fn save_output(&self, sandbox: &Sandbox, finished: Finished, mut recorder: Recorder) -> Finished {
        let (context, folder) = (&sandbox.context, &self.writer.folder);
        if finished.exit.is_none() {
            recorder.discard(folder).await;
            return finished;
        }
        // Callers need not wait for a file.
        let early =
            recorder.awaiting_file().map(|output| Finished { output: output.to_vec(), ..finished.clone() });
        let is_delivered =
            early.map(|early| self.state.report(sandbox.id(), Report::Exited(early.into()))).is_some();
        loop {
            match recorder.finish(folder).await {
                Ok((output, spilled_bytes)) => return Finished { output, spilled_bytes, ..finished },
                Err(fault) if !is_delivered => return conclusion(sandbox.id(), finished.number, Err(fault)),
                // They have had it whole, so the step stands.
                Err(_) if context.end_reason().is_some() => {
                    return Finished { spilled_bytes: spill::MISSING, ..finished };
                }
                Err(_) => {
                    self.state.journal_mut().unwritten_bytes += recorder.buffered_bytes();
                    context.timer().before(context.timer().now() + SPILL_RETRY_PERIOD, context.ended()).await;
                    self.state.journal_mut().unwritten_bytes -= recorder.buffered_bytes();
                }
            }
        }
    }
}
