//! A streamed command, which belongs to its call. The trajectory gets the start of its output.

use dsec_proto::link::Received;
use dsec_proto::message::{Chunk, Exit, Stream};
use dsec_proto::{Call, Fault, Result, SandboxId, guest};
use dsec_sched::sandbox::{Run, conclusion};
use futures_lite::future;

use super::Sandboxes;
use super::verdict::Circumstances;
use crate::journal::spill::{self, Recorder};

impl Sandboxes {
    pub(super) async fn stream(
        &self,
        call: &Call,
        id: SandboxId,
        number: u64,
        Run { exec, whole, .. }: Run,
    ) -> Result<Exit> {
        let (sandbox, folder) = (self.find(&exec.sandbox)?, &self.writer.folder);
        let (timeout, cap_bytes) = (exec.timeout()?, exec.output_cap_bytes()? as u64);
        let circumstances = Circumstances::note(&self.env, &sandbox, None);
        let (mut recorder, mut seen_bytes) = (Ok(Recorder::new(id, number)), [0, 0]);
        let record = async |body: &guest::Body| {
            let guest::Body::Chunk(chunk) = body else { return };
            let seen_bytes = &mut seen_bytes[usize::from(chunk.stream == Stream::Stderr)];
            let room = usize::try_from(cap_bytes.saturating_sub(*seen_bytes)).unwrap_or(usize::MAX);
            *seen_bytes += chunk.data.len() as u64;
            let data = chunk.data[..room.min(chunk.data.len())].to_vec();
            // Taken out meanwhile, so that one which is cancelled in mid-write is not used again.
            if !data.is_empty()
                && let Ok(mut taken) = std::mem::replace(&mut recorder, Err(()))
            {
                let pushed = taken.push(folder, Chunk { stream: chunk.stream, data }).await;
                recorder = pushed.map(|()| taken).map_err(drop);
            }
        };
        let run = async {
            let relay = async {
                let onward = call.unless_failed(sandbox.context.agent().call(exec)).await?;
                future::or(call.relay_showing(&onward, record), circumstances.watch(&onward, timeout)).await
            };
            let last = relay.await;
            // A relay also ends with the caller's last message, which must not pass for the agent's.
            match (last, future::poll_once(call.unless_failed(call.receive())).await) {
                (Err(fault), Some(Err(_))) => Err(Fault { had_no_effect: false, ..fault }),
                (_, Some(Ok(Received::Last(body)))) => Err(body.unexpected()),
                (last, _) => last?.try_into(),
            }
        };
        let outcome = self.with_whole_command(id, number, whole, run).await;
        let outcome = circumstances.judge_command(outcome, timeout).await;

        let [stdout_dropped_bytes, stderr_dropped_bytes] =
            seen_bytes.map(|bytes| bytes.saturating_sub(cap_bytes));
        let recorded =
            outcome.clone().map(|exit| Exit { stdout_dropped_bytes, stderr_dropped_bytes, ..exit });
        let mut finished = conclusion(id, number, recorded);
        let saved = match recorder {
            Ok(mut recorder) => recorder.finish(folder).await.ok(),
            Err(()) => None,
        };
        (finished.output, finished.spilled_bytes) = saved.unwrap_or((Vec::new(), spill::MISSING));
        self.finish(id, finished);
        outcome
    }
}
