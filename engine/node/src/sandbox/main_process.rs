//! Calls about a sandbox's main process. Its agent has the process and its output, and the journal its exit code.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::guest::{self, StartMain};
use dsec_proto::journal::MainExited;
use dsec_proto::limits::{MAX_CHECK_OUTPUT_BYTES, MAX_LOG_BYTES, stretched, within};
use dsec_proto::message::{AwaitMain, Chunk, Condition, Done, MainState, ReadLogs, StopMain};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::sandbox::{Access, Event};
use dsec_sched::{Lifecycle, State};
use futures_lite::future;

use super::verdict::Circumstances;
use super::{Sandbox, Sandboxes};

/// How much of its output the error for a service that did not start has.
const LAST_OUTPUT_BYTES: usize = 4096;

impl Sandboxes {
    pub(super) async fn call_main(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        let sandbox = self.find(request.sandbox().unwrap_or_default())?;
        let spec = &sandbox.context.about.spec;
        match (&request, &spec.main) {
            (Body::ReadLogs(_), Some(_)) => return self.forward(call, request).await,
            (Body::ReadLogs(_), None) => return Ok(Done {}.into()),
            (Body::AwaitMain(_), None) => return Err(Fault::invalid("the sandbox has no main process")),
            _ if spec.boot.is_some() => {
                return Err(Fault::new(Code::Unsupported, "a full VM has no main process"));
            }
            _ => {}
        }
        let _busy = call.unless_failed(self.state.access(sandbox.id(), Access::Call)).await?;
        let circumstances = Circumstances::note(&self.env, &sandbox, None);
        let state = call.unless_failed(sandbox.ask_main(request.try_into()?)).await;
        circumstances
            .judge(state, |state| !state.is_healthy && state.exit_code != Some(0))
            .await
            .map(Body::from)
    }
}

impl Sandbox {
    /// As far as is known.
    pub(super) fn has_running_main(&self) -> bool {
        self.context.about.spec.main.is_some() && self.main_exit_code.get().is_none() && self.is_alive()
    }

    /// In a fork, one that had ended in the original is not run again.
    pub(super) async fn start_main(&self) -> Result<()> {
        match self.context.about.spec.main.clone().filter(|_| self.main_exit_code.get().is_none()) {
            Some(process) => self.ask_main(StartMain { process }.into()).await.map(drop),
            None => Ok(()),
        }
    }

    pub(super) async fn await_main(&self, condition: Condition) -> Result<MainState> {
        self.ask_main(AwaitMain { condition, ..AwaitMain::default() }.into()).await
    }

    /// Finds out whether it has ended. In a pause, that cannot have changed.
    pub(super) async fn refresh_main(&self) -> Result<()> {
        if self.has_running_main() && !self.context.stillness.is_still() {
            self.context.answered(self.await_main(Condition::Started)).await?;
        }
        Ok(())
    }

    /// The sandbox is about to be stopped, whatever comes of this.
    pub(super) async fn ask_main_to_stop(&self) {
        let seconds = self.context.about.spec.main.as_ref().and_then(|main| main.stop_timeout_s);
        let (timer, patience) = (self.context.timer(), Duration::try_from_secs_f64(seconds.unwrap_or(0.0)));
        if self.life(Lifecycle::state) == Some(State::Running) {
            let deadline = timer.now() + stretched(patience.unwrap_or_default());
            timer.before(deadline, self.ask_main(StopMain::default().into())).await;
        }
    }

    /// The fault for a main process that `what`, with the last that it and its health check wrote.
    pub(super) async fn start_failure(&self, what: impl std::fmt::Display) -> Fault {
        let gather = async {
            let state = self.await_main(Condition::Started).await?;
            let (call, mut logs) = (self.context.agent().call(ReadLogs::default()).await?, Vec::new());
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                logs.extend(data);
                within("the size of a log", logs.len(), 0..=MAX_LOG_BYTES)?;
            }
            Ok([("Its health check", state.check_output.unwrap_or_default()), ("It", logs)])
        };
        let mut message = format!("it {what}");
        match self.context.answered(gather).await {
            Ok(outputs) => {
                for (who, output) in outputs.iter().filter(|(_, output)| !output.is_empty()) {
                    let last = &output[output.len().saturating_sub(LAST_OUTPUT_BYTES)..];
                    message += &format!("\n{who} last wrote:\n{}", String::from_utf8_lossy(last).trim_end());
                }
                Fault::new(Code::StartFailed, message)
            }
            Err(fault) => fault,
        }
    }

    /// The clock runs meanwhile, since the agent's waits go by it.
    async fn ask_main(&self, request: guest::Body) -> Result<MainState> {
        let (context, agent) = (&self.context, self.context.agent());
        let answer =
            future::or(context.unless_ended(agent.ask::<MainState>(request)), self.clock.run_for(None));
        let mut state = context.heed(answer.await)?;
        if let (None, Some(exit_code)) = (self.main_exit_code.get(), state.exit_code) {
            self.main_exit_code.set(Some(exit_code));
            context
                .state
                .send(Event::Record(MainExited { sandbox: context.about.name.clone(), exit_code }.into()));
        }
        state.check_output.iter_mut().for_each(|output| output.truncate(2 * MAX_CHECK_OUTPUT_BYTES));
        Ok(MainState { exit_code: self.main_exit_code.get(), ..state })
    }
}
