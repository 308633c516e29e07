//! The calls that read a trajectory.

use std::time::Duration;

use dsec_journal::{Entry, History, Spill};
use dsec_proto::journal::Marked;
use dsec_proto::message::{Done, Exec, MarkKind, ReadTrajectory, Refusal, Step};
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, conclusion};

use super::Sandboxes;
use crate::journal::spill::Replay;

/// The router answers at once, unless its host is far behind.
const ROUTER_TIMEOUT: Duration = Duration::from_secs(5);

impl Sandboxes {
    /// Sends the steps that had begun when it was called.
    pub(super) async fn trajectory(&self, call: &Call, request: ReadTrajectory) -> Result<Done> {
        let id = request.sandbox.parse()?;
        if let Some(sandbox) = self.get(id)
            && call.unless_failed(self.state.access(id, Access::Ready)).await.is_ok()
        {
            sandbox.collect_refusals().await;
            self.state
                .timer()
                .before(self.state.timer().now() + ROUTER_TIMEOUT, sandbox.context.network.collect())
                .await;
            let _ = self.state.access(id, Access::Handover).await;
        }
        if self.state.index().history(id).is_some_and(History::is_stub) {
            let message = "the node has given up this trajectory for lack of room: see journal.size_mb";
            return Err(Fault::new(Code::ResultExpired, message));
        }
        if self.state.read().moved_to(id).is_some() {
            return Err(self.state.read().end_reason(id));
        }
        let forgotten = || self.state.read().end_reason(id);
        let end = self.state.index().history(id).ok_or_else(forgotten)?.next_number();
        // Step 0 stands for the time before the first.
        let mut next = if request.first_step > 1 { request.first_step } else { 0 };
        let is_wanted = |number| number < end && request.last_step.is_none_or(|last| number <= last);
        // The index changes while a step is being sent, so each is looked up anew.
        let following = |first| -> Result<Option<(u64, Entry, Vec<Refusal>)>> {
            let index = self.state.index();
            let history = index.history(id).ok_or_else(forgotten)?;
            // A step also gets the refusals of those before it that have been forgotten or withdrawn, and the last
            // one those of all after it.
            let refusals =
                |number| history.refusals().during(first..=if number + 1 == end { end } else { number });
            Ok(history.steps(first).next().map(|(number, entry)| (number, entry.clone(), refusals(number))))
        };
        while let Some((number, entry, refusals)) = following(next)?.filter(|(number, ..)| is_wanted(*number))
        {
            self.send_step(call, id, &entry, refusals, request.without_output).await?;
            next = number + 1;
            futures_lite::future::yield_now().await;
        }
        Ok(Done {})
    }

    pub(super) async fn marks(&self, call: &Call, id: SandboxId) -> Result<Done> {
        let shown = |history: &History| history.marks().iter().filter(is_shown).collect::<Vec<_>>();
        let marks = self.state.index().history(id).filter(|history| history.moved_to().is_none()).map(shown);
        for marked in marks.ok_or_else(|| self.state.read().end_reason(id))? {
            call.send(*marked.mark).await?;
        }
        Ok(Done {})
    }

    async fn send_step(
        &self,
        call: &Call,
        id: SandboxId,
        entry: &Entry,
        refusals: Vec<Refusal>,
        without_output: bool,
    ) -> Result<()> {
        let began = entry.began();
        let finished = entry.finished().or_else(|| {
            let machine = self.state.read();
            match machine.get(id) {
                Some(sandbox) => sandbox.early_result(began.number).cloned(),
                None => Some(conclusion(id, began.number, Err(machine.end_reason(id)))),
            }
        });

        let mut whole = None;
        if began.spilled_bytes > 0
            && let Some(mut file) =
                Replay::open(&self.writer.folder, id, Spill::command(began.number), began.spilled_bytes)
                    .await?
        {
            whole = file.next().await?.pop().map(Exec::try_from).transpose()?;
        }
        let finished = finished.unwrap_or_default();
        let step = Step {
            number: began.number,
            started_unix_s: began.unix_s,
            incomplete: began.spilled_bytes > 0 && whole.is_none(),
            command: whole.map_or(began.command, Box::new),
            exit: finished.exit.clone(),
            fault: finished.fault.clone(),
            refusals: Some(refusals),
        };
        if without_output {
            return call.send(step).await;
        }
        self.send_output(call, id, &finished, Some(step)).await.map(drop)
    }
}

/// Not what is still under way, nor a move that has failed.
fn is_shown(marked: &Marked) -> bool {
    !marked.is_pending && (marked.mark.kind != MarkKind::Move || marked.mark.node.is_some())
}
