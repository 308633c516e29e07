//! A `ReadTrajectory` call.

use std::rc::Rc;

use dsec_journal::{Entry, Spill};
use dsec_proto::message::{Done, Exec, Refusal, Step};
use dsec_proto::{Call, Result, SandboxId};

use super::{conclusion, send_output};
use crate::ledger::spill::Replay;
use crate::sandbox::refusals;
use crate::shard::Shard;

/// Sends the steps that had begun when it was called.
pub async fn read(shard: &Rc<Shard>, call: &Call, sandbox: &str) -> Result<Done> {
    let id: SandboxId = sandbox.parse()?;
    if let Ok(sandbox) = shard.sandbox(sandbox)
        && call.unless_failed(sandbox.until_ready(shard)).await.is_ok()
    {
        refusals::collect(shard, &sandbox).await;
    }
    let end = shard.ledger.book().page(id).ok_or_else(|| shard.epitaph(id))?.next_number();
    let mut next = 0;
    // The book changes while a step is being sent, so each is looked up anew.
    let following = |first| -> Result<Option<(u64, Entry, Vec<Refusal>)>> {
        let book = shard.ledger.book();
        let page = book.page(id).ok_or_else(|| shard.epitaph(id))?;
        // A step also gets the refusals of those before it that have been forgotten or withdrawn, and the last
        // one those of all after it.
        let refusals = |number| page.refusals().during(first..=if number + 1 == end { end } else { number });
        Ok(page.steps(first).next().map(|(number, entry)| (number, entry.clone(), refusals(number))))
    };
    while let Some((number, entry, refusals)) = following(next)?.filter(|(number, ..)| *number < end) {
        send(shard, call, id, &entry, refusals).await?;
        next = number + 1;
        futures_lite::future::yield_now().await;
    }
    Ok(Done {})
}

async fn send(
    shard: &Shard,
    call: &Call,
    id: SandboxId,
    entry: &Entry,
    refusals: Vec<Refusal>,
) -> Result<()> {
    let began = entry.began();
    let is_alive = shard.ledger.book().page(id).is_some_and(|page| page.is_alive());
    let finished = match (entry.finished(), shard.flights.get(id, began.number)) {
        (Some(finished), _) => Some(Rc::new(finished)),
        (None, Some(flight)) => flight.peek(shard).await,
        (None, None) => (!is_alive).then(|| conclusion(id, began.number, Err(shard.epitaph(id))).into()),
    };

    let mut whole = None;
    if began.spilled_bytes > 0
        && let Some(mut file) =
            Replay::open(&shard.ledger, id, Spill::command(began.number), began.spilled_bytes).await?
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
    send_output(shard, call, id, &finished, Some(step)).await.map(drop)
}
