//! An `Exec` call, which watches a step and delivers its result.

use std::rc::Rc;

use dsec_journal::Spill;
use dsec_proto::journal::Finished;
use dsec_proto::message::{Chunk, Exec, Exit, Step};
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use dsec_sched::keys;
use dsec_sched::sandbox::{Access, Reply, Request};
use futures_lite::future;

use super::Sandboxes;
use crate::journal::spill::Replay;
use crate::state::{Pending, unexpected};

impl Sandboxes {
    pub(super) async fn exec(self: &Rc<Self>, call: &Call, mut exec: Exec) -> Result<Exit> {
        let id: SandboxId = exec.sandbox.parse()?;
        (exec.sandbox, exec.step) = (id.to_string(), None);
        exec.timeout().and(exec.output_cap_bytes()).and(keys::check_command(&exec))?;
        if exec.streamed && exec.key.is_some() {
            return Err(Fault::invalid("a streamed command takes no key, since its output is not held"));
        }
        if exec.job.is_some() && !exec.streamed {
            return Err(Fault::invalid("only a streamed command can be a job"));
        }
        let members =
            self.get(id).into_iter().flat_map(|sandbox| sandbox.peers().into_iter().chain([sandbox]));
        for sandbox in members.filter(|sandbox| sandbox.context.network.is_down()) {
            // No command starts without the network that it should have, and no saved result waits for that.
            let is_ready = call.unless_failed(self.state.access(id, Access::Ready)).await.is_ok();
            if is_ready && !self.state.read().is_repeat(id, &exec) {
                Box::pin(call.unless_failed(sandbox.context.network.until_linked())).await?;
            }
        }
        let pending = self.state.open(Request::Exec(id, exec.into()));
        let outcome = self.watch(call, id, &pending).await;
        pending.close(&outcome);
        outcome
    }

    async fn watch(self: &Rc<Self>, call: &Call, id: SandboxId, pending: &Pending) -> Result<Exit> {
        let mut reply = future::or(pending.reply(), call.unless_failed(future::pending())).await?;
        if let Reply::Watching(number) = reply {
            reply = future::or(pending.reply(), call.unless_failed(self.feed(call, id, number))).await?;
        }
        match reply {
            Reply::Finished(finished) => self.deliver(call, id, &finished).await,
            Reply::Stream(number, run) => Box::pin(self.stream(call, id, number, *run)).await,
            other => Err(unexpected(&other)),
        }
    }

    async fn deliver(&self, call: &Call, id: SandboxId, finished: &Finished) -> Result<Exit> {
        let Some(exit) = &finished.exit else {
            return Err(finished
                .fault
                .as_deref()
                .cloned()
                .unwrap_or_else(|| Fault::internal("a step has no result")));
        };
        if !self.send_output(call, id, finished, None).await? {
            let message =
                "the command has run, but the node no longer has its output: see journal.output_size_mb";
            return Err(Fault::new(Code::ResultExpired, message));
        }
        Ok((**exit).clone())
    }

    /// Sends a step's output after `heading`, which says whether that is still there, as does the result.
    pub(super) async fn send_output(
        &self,
        call: &Call,
        id: SandboxId,
        finished: &Finished,
        heading: Option<Step>,
    ) -> Result<bool> {
        let mut file = None;
        if finished.spilled_bytes > 0 {
            file =
                Replay::open(&self.writer.folder, id, Spill::output(finished.number), finished.spilled_bytes)
                    .await?;
        }
        let is_whole = finished.spilled_bytes == 0 || file.is_some();
        if let Some(step) = heading {
            call.send(Step { incomplete: step.incomplete || !is_whole, ..step }).await?;
        }
        for chunk in &finished.output {
            call.send(chunk.clone()).await?;
        }
        while let Some(replay) = &mut file
            && let chunks = replay.next().await?
            && !chunks.is_empty()
        {
            for chunk in chunks {
                call.send(Chunk::try_from(chunk)?).await?;
            }
        }
        Ok(is_whole)
    }
}
