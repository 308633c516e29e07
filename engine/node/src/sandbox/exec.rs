//! Commands, as the steps of a sandbox's trajectory.
//!
//! ```text
//!               a new key, or none            the agent's result             the journal has it
//! Exec ─▶ Began ──────────────────▶ in flight ──────────────────▶ Finished ────────────────────▶ Forget
//!   └─ a known key joins here ──────────┘          or is replayed from here ─┘
//! ```
//!
//! Until `Forget` the agent holds the request and the result. So at every moment one of the two has
//! them, and an engine that dies in between costs neither a result nor a second run.

mod flight;
mod streamed;
pub mod trajectory;

use std::rc::Rc;

use dsec_journal::{Entry, Log, Record, Spill};
use dsec_proto::message::{Began, Done, Exec, Exit, Finished, Forget, Step};
use dsec_proto::{Call, Code, Fault, Result, SandboxId};
use futures_lite::future;

use super::{Busy, keys};
use crate::ledger::now_unix_s;
use crate::ledger::spill::{self, Replay};
use crate::network;
use crate::shard::Shard;
use flight::Flight;

pub use flight::Flights;

/// A user's key is never forgotten while its sandbox lives, so their number has a limit.
const MAX_KEYED_STEPS: usize = 65_536;

/// Answers a client's `Exec`.
pub async fn exec(shard: &Rc<Shard>, call: &Call, mut exec: Exec) -> Result<Exit> {
    let id: SandboxId = exec.sandbox.parse()?;
    (exec.sandbox, exec.step) = (id.to_string(), None);
    exec.timeout().and(exec.output_cap_bytes()).and(keys::check_command(&exec))?;
    if exec.streamed && exec.key.is_some() {
        return Err(Fault::invalid("a streamed command takes no key, since its output is not held"));
    }
    let sandbox = shard.sandbox(&exec.sandbox);
    if let Ok(sandbox) = &sandbox {
        // Until then, the agent may hold keys that the journal lacks. One that has ended still has its results.
        call.unless_failed(sandbox.until_ready(shard))
            .await
            .or_else(|fault| sandbox.epitaph.get().map(drop).ok_or(fault))?;
    }

    // Whoever asks for a paused command needs it to go on. An SDK's own repeat asks for nothing new.
    if let Ok(sandbox) = &sandbox
        && keys::is_users(&exec)
        && find(shard, id, &exec)?.is_some_and(|(number, _)| shard.flights.get(id, number).is_some())
    {
        let _ = call.unless_failed(sandbox.wake(shard)).await;
    }

    let mut busy = None;
    loop {
        if let Some((number, entry)) = find(shard, id, &exec)? {
            drop(busy);
            return repeat(shard, call, id, number, &entry).await;
        }
        let sandbox = sandbox.clone()?;
        // Waking a sandbox takes time, in which the same key may have come by another call.
        let Some(busy) = busy else {
            call.unless_failed(network::until_linked(shard, &sandbox)).await?;
            busy = Some(call.unless_failed(sandbox.begin_call(shard)).await?);
            continue;
        };
        shard.ledger.check_room()?;
        let (number, lasting_steps) = shard
            .ledger
            .book()
            .page(id)
            .map(|page| (page.next_number(), page.lasting_steps()))
            .ok_or_else(|| Fault::new(Code::Unavailable, "the sandbox is still starting"))?;
        if lasting_steps >= MAX_KEYED_STEPS && keys::is_users(&exec) {
            return Err(Fault::invalid(format!(
                "a sandbox takes at most {MAX_KEYED_STEPS} commands with keys"
            )));
        }
        let whole = begin(shard, number, &exec, now_unix_s())?;
        if exec.streamed {
            return streamed::relay(shard, &sandbox, call, number, exec, whole).await;
        }
        exec.step = Some(number);
        let flight = Flight::launch(shard, busy.into(), exec, whole, None);
        return deliver(shard, call, id, &*flight.watch(shard, call).await?).await;
    }
}

/// Takes over the steps that an agent holds from an earlier engine. A fault says why that agent is no more.
pub async fn adopt(shard: &Rc<Shard>, busy: Busy, held: Result<Vec<Exec>>) -> Result<()> {
    let (sandbox, busy) = (&busy.sandbox.clone(), Rc::new(busy));
    let id = sandbox.id;
    let entry = |number| shard.ledger.book().page(id)?.step(number).cloned();
    let mut unfinished: std::collections::BTreeSet<_> = shard
        .ledger
        .book()
        .page(id)
        .iter()
        .flat_map(|page| page.steps(0).filter(|(_, entry)| !entry.is_finished()).map(|(number, _)| number))
        .collect();

    let loss = held.as_ref().err().cloned();
    for mut exec in held.unwrap_or_default() {
        let number = exec.step.take().filter(|number| *number < u64::MAX / 2);
        let number = number.ok_or_else(|| Fault::protocol("the agent holds a step with no number"))?;
        // An agent is not trusted to name another sandbox.
        exec.sandbox = id.to_string();
        keys::check_command(&exec)?;
        unfinished.remove(&number);
        let known = entry(number);
        if known.as_ref().is_some_and(Entry::is_finished) {
            sandbox.agent().ask::<Done>(Forget { step: number }).await?;
            continue;
        }
        // The journal may lack it, or have a withdrawn step of the same number.
        let began = known.map(|entry| entry.began().unix_s);
        let whole = begin(shard, number, &exec, began.unwrap_or_else(now_unix_s))?;
        exec.step = Some(number);
        // With those that have finished, there may be more than can run at once. The rest count as one.
        let busy = sandbox.count_call(shard).map_or_else(|_| busy.clone(), Rc::new);
        Flight::launch(shard, busy, exec, whole, Some(began.unwrap_or(sandbox.description.created_unix_s)));
    }

    for number in unfinished {
        let fault = match entry(number).is_some_and(|entry| entry.began().command.streamed) {
            true => {
                Fault::new(Code::Unavailable, "the engine was restarted, and the command ran on unwatched")
            }
            false => {
                Fault { had_no_effect: true, ..Fault::new(Code::Unavailable, "it never reached the sandbox") }
            }
        };
        shard.ledger.append(conclusion(id, number, Err(loss.clone().unwrap_or(fault))))?;
    }
    Ok(())
}

/// The step that has the command's key.
fn find(shard: &Shard, id: SandboxId, exec: &Exec) -> Result<Option<(u64, Entry)>> {
    let book = shard.ledger.book();
    let found = exec.key.as_deref().zip(book.page(id)).and_then(|(key, page)| {
        let number = page.step_of_key(key)?;
        Some((key, number, page.step(number)?.clone()))
    });
    let Some((key, number, entry)) = found else { return Ok(None) };
    if entry.began().digest != keys::command_digest(exec) {
        return Err(keys::conflict(key, "command"));
    }
    Ok(Some((number, entry)))
}

async fn repeat(shard: &Rc<Shard>, call: &Call, id: SandboxId, number: u64, entry: &Entry) -> Result<Exit> {
    let finished = match shard.flights.get(id, number) {
        Some(flight) => flight.watch(shard, call).await?,
        None => Rc::new(entry.finished().ok_or_else(|| shard.epitaph(id))?),
    };
    match finished.fault.as_deref() {
        Some(fault) if !fault.had_no_effect && keys::is_users(&entry.began().command) => Err(Fault {
            message: format!("{fault}; the command may have had effects, so its key will never run it again"),
            retryable: false,
            ..fault.clone()
        }),
        _ => deliver(shard, call, id, &finished).await,
    }
}

/// Journals the start of a step. Gives the whole command, if the record holds only its start.
fn begin(shard: &Shard, number: u64, exec: &Exec, unix_s: f64) -> Result<Option<Record>> {
    let (command, whole) = spill::shorten(exec)?;
    let spilled_bytes = whole.as_ref().map_or(0, Log::length_with);
    let digest = keys::command_digest(exec);
    shard.ledger.append(Began { number, unix_s, command: command.into(), digest, spilled_bytes })?;
    Ok(whole)
}

/// Saves a long command while it runs. If that fails, the trajectory has the command's start and says so.
async fn with_whole_command(
    shard: &Shard,
    id: SandboxId,
    number: u64,
    whole: Option<Record>,
    run: impl Future<Output = Result<Exit>>,
) -> Result<Exit> {
    let file = Spill::command(number);
    let save = async { spill::write(&shard.ledger, id, file, None, vec![whole?]).await.ok().map(drop) };
    let (outcome, saved) = future::zip(run, save).await;
    // The step will be withdrawn. The file must go first, since the next command may get its number.
    if saved.is_some() && outcome.as_ref().is_err_and(|fault| fault.had_no_effect) {
        spill::discard(&shard.ledger, id, file).await;
    }
    outcome
}

/// The end of a step, as yet without its output.
fn conclusion(id: SandboxId, number: u64, outcome: Result<Exit>) -> Finished {
    let (exit, fault) = match outcome {
        Ok(exit) => (Some(exit.into()), None),
        // An agent may have written it.
        Err(fault) => (None, Some(Fault { message: format!("{:.1024}", fault.message), ..fault }.into())),
    };
    Finished { sandbox: id.to_string(), number, exit, fault, ..Finished::default() }
}

async fn deliver(shard: &Shard, call: &Call, id: SandboxId, finished: &Finished) -> Result<Exit> {
    let Some(exit) = &finished.exit else {
        return Err(finished
            .fault
            .as_deref()
            .cloned()
            .unwrap_or_else(|| Fault::internal("a step has no result")));
    };
    if !send_output(shard, call, id, finished, None).await? {
        let message =
            "the command has run, but the node no longer has its output: see journal.output_size_mb";
        return Err(Fault::new(Code::ResultExpired, message));
    }
    Ok((**exit).clone())
}

/// Sends a step's output after `heading`, which says whether that is still there, as does the result.
async fn send_output(
    shard: &Shard,
    call: &Call,
    id: SandboxId,
    finished: &Finished,
    heading: Option<Step>,
) -> Result<bool> {
    let mut file = None;
    if finished.spilled_bytes > 0 {
        file =
            Replay::open(&shard.ledger, id, Spill::output(finished.number), finished.spilled_bytes).await?;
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
            call.send(chunk).await?;
        }
    }
    Ok(is_whole)
}
