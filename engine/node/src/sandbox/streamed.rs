//! A streamed command, which belongs to its call. The trajectory gets the start of its output.

use std::rc::Rc;

use dsec_journal::Record;
use dsec_proto::link::Received;
use dsec_proto::message::{Chunk, Exec, Exit, Stream};
use dsec_proto::{Body, Call, Fault, Result};
use futures_lite::future;

use super::{conclusion, with_whole_command};
use crate::ledger::spill::{self, Recorder};
use crate::sandbox::Sandbox;
use crate::sandbox::verdict::Circumstances;
use crate::shard::Shard;

pub async fn relay(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    call: &Call,
    number: u64,
    exec: Exec,
    whole: Option<Record>,
) -> Result<Exit> {
    let (timeout, cap_bytes) = (exec.timeout()?, exec.output_cap_bytes()? as u64);
    let circumstances = Circumstances::note(shard, sandbox, None);
    let (mut recorder, mut seen_bytes) = (Ok(Recorder::new(sandbox.id, number)), [0, 0]);
    let record = async |body: &Body| {
        let Body::Chunk(chunk) = body else { return };
        let seen_bytes = &mut seen_bytes[usize::from(chunk.stream == Stream::Stderr)];
        let room = usize::try_from(cap_bytes.saturating_sub(*seen_bytes)).unwrap_or(usize::MAX);
        *seen_bytes += chunk.data.len() as u64;
        let data = chunk.data[..room.min(chunk.data.len())].to_vec();
        // Taken out meanwhile, so that one which is cancelled in mid-write is not used again.
        if !data.is_empty()
            && let Ok(mut taken) = std::mem::replace(&mut recorder, Err(()))
        {
            let pushed = taken.push(&shard.ledger, Chunk { stream: chunk.stream, data }).await;
            recorder = pushed.map(|()| taken).map_err(drop);
        }
    };
    let run = async {
        let relay = async {
            let onward = call.unless_failed(sandbox.agent().call(exec)).await?;
            future::or(
                call.relay_showing(&onward, record),
                circumstances.watch(shard, sandbox, &onward, timeout),
            )
            .await
        };
        let last = relay.await;
        // A relay also ends with the caller's last message, which must not pass for the agent's.
        match (last, future::poll_once(call.unless_failed(call.receive())).await) {
            (Err(fault), Some(Err(_))) => Err(Fault { had_no_effect: false, ..fault }),
            (_, Some(Ok(Received::Last(body)))) => Err(body.unexpected()),
            (last, _) => last?.try_into(),
        }
    };
    let outcome = with_whole_command(shard, sandbox.id, number, whole, run).await;
    let outcome = circumstances.judge_command(shard, sandbox, outcome, timeout).await;

    let [stdout_dropped_bytes, stderr_dropped_bytes] =
        seen_bytes.map(|bytes| bytes.saturating_sub(cap_bytes));
    let recorded = outcome.clone().map(|exit| Exit { stdout_dropped_bytes, stderr_dropped_bytes, ..exit });
    let mut finished = conclusion(sandbox.id, number, recorded);
    let saved = match recorder {
        Ok(mut recorder) => recorder.finish(&shard.ledger).await.ok(),
        Err(()) => None,
    };
    (finished.output, finished.spilled_bytes) = saved.unwrap_or((Vec::new(), spill::MISSING));
    shard.counters.finished(&finished);
    shard.ledger.append(finished).and(outcome)
}
