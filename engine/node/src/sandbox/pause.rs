//! A sandbox that is idle or paused.
//!
//! | Change  | Steps                                                                    |
//! |---------|--------------------------------------------------------------------------|
//! | pause   | journal, stop the agent's clock, freeze; and then reclaim                |
//! | reclaim | allow swap, empty its memory, forbid swap; it gives way to any call      |
//! | wake    | read back from swap; and if it is paused: journal, thaw, start the clock |
//!
//! A microVM is suspended in place of the freeze, and [saved](super::machine) in place of a pause's reclaim.
//!
//! Changes take turns, and each runs to its end whatever becomes of its caller. After a crash in the middle
//! of one, the journal decides.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::core_scheduling::{self, Support};
use dsec_proto::message::{Done, Pair, Paused, SetClock};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::{Ending, State};
use futures_lite::future;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Mutex, MutexGuard, Notify, oneshot};
use tracing::{debug, info, warn};

use super::Sandbox;
use super::crew::{self, briefly};
use super::machine::Guest;
use crate::ledger::now_unix_s;
use crate::runtime;
use crate::shard::Shard;

/// The sandboxes that one `PauseMatching` works on at a time, on each shard.
const MAX_PAUSING: usize = 64;

#[derive(Debug, Default)]
pub struct Rest {
    turn: Mutex<()>,
    /// From the start of a pause or a reclaim to the end of the next wake.
    is_asleep: Cell<bool>,
    /// The wakes that are under way or wait their turn.
    wakes: Cell<u32>,
    /// Of `wakes`, or between running and paused.
    changed: Notify,
}

impl Rest {
    /// It is neither paused nor woken while this is held.
    pub async fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().await
    }
}

/// Answers `Pause`, `Resume` and, for this shard's sandboxes, `PauseMatching`.
pub async fn answer(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    let answer = async {
        Ok(match request {
            Body::Pause(request) => {
                let sandbox = shard.sandbox(&request.sandbox)?;
                to_its_end(shard, &sandbox, pause).await?;
                to_its_end(shard, &sandbox, empty_paused).await?.into()
            }
            Body::PauseMatching(request) => pause_matching(shard, call, &request.labels).await?.into(),
            Body::Resume(request) => {
                let sandbox = shard.sandbox(&request.sandbox)?;
                sandbox.wake(shard).await?;
                sandbox.unless_ended(async { Ok(Done {}.into()) }).await?
            }
            request => return Err(request.unexpected()),
        })
    };
    call.unless_failed(answer).await
}

/// Comes before every call that needs the workload, with no wait between its end and the call's being counted.
pub async fn wake(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) -> Result<()> {
    // A pause that was waiting its turn may have begun by the time that we run again.
    while sandbox.rest.is_asleep.get() {
        to_its_end(shard, sandbox, rouse).await?;
    }
    Ok(())
}

/// Wakes it, and keeps it from a pause while the result lives.
pub async fn stay_awake<'a>(shard: &Rc<Shard>, sandbox: &'a Rc<Sandbox>) -> Result<MutexGuard<'a, ()>> {
    loop {
        wake(shard, sandbox).await?;
        let turn = sandbox.rest.take_turn().await;
        if !sandbox.rest.is_asleep.get() {
            return Ok(turn);
        }
    }
}

/// Takes the memory of a sandbox that is still at rest. Its services run on. Gives the bytes freed.
pub async fn reclaim(shard: &Shard, sandbox: &Sandbox) -> Result<u64> {
    let is_at_rest = || sandbox.life.borrow().reclaimable_for(shard.timer.now()).is_some();
    let (before, after) = empty(shard, sandbox, is_at_rest).await?.unwrap_or_default();
    shard.counters.reclaimed_under_pressure(before.saturating_sub(after));
    Ok(before.saturating_sub(after))
}

/// Comes after a launch, and before any call.
pub fn launched(sandbox: &Sandbox) -> Result<()> {
    match sandbox.agent_pid.get() {
        Some(agent)
            if sandbox.description.latency_sensitive && core_scheduling::support() == Support::Present =>
        {
            core_scheduling::give_own_cookie(*agent)
                .map_err(|error| Fault::new(Code::Unavailable, error.to_string()))
        }
        _ => Ok(()),
    }
}

/// Comes first at adoption, so that no client sees a paused sandbox as running.
pub fn recall(shard: &Shard, sandbox: &Sandbox) {
    if let Some(since) = shard.ledger.book().page(sandbox.id).and_then(|page| page.paused_unix_s()) {
        mark_paused(shard, sandbox, Duration::try_from_secs_f64(now_unix_s() - since).unwrap_or_default());
    }
}

/// Comes last at adoption, and makes the cgroups and the agent's clock agree with the journal.
pub async fn restore(shard: &Shard, sandbox: &Sandbox) -> Result<()> {
    let is_paused = is_paused(sandbox);
    if let Some(guest) = Guest::of(shard, sandbox) {
        briefly(shard, sandbox, |site, id| site.settle(id, false)).await?;
        return guest.settle(is_paused).await;
    }
    if is_paused {
        set_clock(shard, sandbox, true).await?;
    }
    let is_in_swap = briefly(shard, sandbox, move |site, id| site.settle(id, is_paused)).await?;
    sandbox.rest.is_asleep.set(is_paused || is_in_swap);
    if is_paused { Ok(()) } else { set_clock(shard, sandbox, false).await }
}

/// Ends the sandbox when its time to live has run out.
pub async fn expire(shard: &Shard, sandbox: &Sandbox) {
    let next_check = || sandbox.life.borrow().next_check(shard.timer.now());
    loop {
        let changed = sandbox.rest.changed.notified();
        match next_check() {
            Some(time) => future::or(shard.timer.sleep_until(time), changed).await,
            None if sandbox.rest.wakes.get() > 0 => changed.await,
            None => {
                Box::pin(super::refusals::collect_from_agent(shard, sandbox)).await;
                if next_check().is_none() && sandbox.rest.wakes.get() == 0 {
                    break;
                }
            }
        }
    }
    let (state, limit, ttl_s) = if is_paused(sandbox) {
        ("paused", "ttl_paused_stop", sandbox.description.ttl_paused_stop_s)
    } else {
        ("idle", "ttl_running_stop", sandbox.description.ttl_running_stop_s)
    };
    sandbox
        .end(Ending::Expired, format_args!("was stopped after it was {state} for its {limit} of {ttl_s} s"));
    info!(sandbox = %sandbox.id, state, ttl_s, "expired");
}

/// All stand still before the first gives up its memory, which takes far longer.
async fn pause_matching(shard: &Rc<Shard>, call: &Call, labels: &[Pair]) -> Result<Paused> {
    let mut sandboxes = shard.sandboxes.matching(call, labels);
    sandboxes.retain(|sandbox| sandbox.life.borrow().state() != State::Starting);
    let pauses = stream::iter(&sandboxes)
        .map(async |sandbox| unless_gone(sandbox, to_its_end(shard, sandbox, pause).await));
    pauses.buffer_unordered(MAX_PAUSING).try_collect::<()>().await?;
    let parts = stream::iter(&sandboxes)
        .map(async |sandbox| unless_gone(sandbox, to_its_end(shard, sandbox, empty_paused).await));
    let parts: Vec<_> = parts.buffer_unordered(MAX_PAUSING).try_collect().await?;
    Ok(parts.into_iter().chain([nothing_paused()]).sum())
}

/// One that ends meanwhile is not counted.
fn unless_gone<T: Default>(sandbox: &Sandbox, outcome: Result<T>) -> Result<T> {
    if sandbox.epitaph.initialized() { Ok(T::default()) } else { outcome }
}

fn nothing_paused() -> Paused {
    Paused { has_swap: dsec_linux::swap::total_bytes() > 0, ..Paused::default() }
}

async fn pause(shard: &Shard, sandbox: &Sandbox) -> Result<()> {
    sandbox.until_ready(shard).await?;
    let _turn = sandbox.rest.turn.lock().await;
    if !mark_paused(shard, sandbox, Duration::ZERO) {
        let starting = || Fault::new(Code::Unavailable, "the sandbox is still starting");
        return if is_paused(sandbox) { Ok(()) } else { Err(starting()) };
    }
    let steps = async {
        shard.ledger.note_pause(sandbox.id, Some(now_unix_s())).await?;
        if let Some(guest) = Guest::of(shard, sandbox) {
            return guest.suspend().await;
        }
        set_clock(shard, sandbox, true).await?;
        sandbox.standstill.between(briefly(shard, sandbox, |site, id| site.freeze(id))).await
    };
    if let Err(fault) = steps.await {
        return resume(shard, sandbox).await.and(Err(fault));
    }
    shard.counters.paused();
    debug!(sandbox = %sandbox.id, "paused");
    Ok(())
}

/// Returns whether it was running.
fn mark_paused(shard: &Shard, sandbox: &Sandbox, already: Duration) -> bool {
    let time_to_live = Duration::from_secs_f64(sandbox.description.ttl_paused_stop_s).saturating_sub(already);
    let was_running = sandbox.life.borrow_mut().pause(shard.timer.now(), time_to_live);
    if was_running {
        sandbox.rest.is_asleep.set(true);
        sandbox.rest.changed.notify_waiters();
    }
    was_running
}

async fn empty_paused(shard: &Shard, sandbox: &Sandbox) -> Result<Paused> {
    let figures = match Guest::of(shard, sandbox) {
        Some(guest) => save(guest, shard, sandbox).await?,
        None => empty(shard, sandbox, || is_paused(sandbox)).await?,
    };
    let (before, after) = match figures {
        Some(figures) => figures,
        // A call has resumed it already.
        None => briefly(shard, sandbox, |site, id| site.reclaim(id, || false)).await?,
    };
    shard.counters.reclaimed_by_pause(before.saturating_sub(after));
    Ok(Paused {
        count: 1,
        reclaimed_bytes: before.saturating_sub(after),
        resident_bytes: after,
        ..nothing_paused()
    })
}

/// As [`empty`], for a paused microVM. After a failure it runs.
async fn save(guest: Guest<'_>, shard: &Shard, sandbox: &Sandbox) -> Result<Option<(u64, u64)>> {
    let _hand = shard.crew.reclaims.acquire().await.map_err(Fault::internal)?;
    let _turn = sandbox.rest.take_turn().await;
    if !is_paused(sandbox) || sandbox.rest.wakes.get() > 0 {
        return Ok(None);
    }
    let held = || briefly(shard, sandbox, |site, id| site.usage(id).map(|used| used.memory_bytes));
    let before = held().await?;
    if let Err(fault) = guest.save().await {
        return resume(shard, sandbox).await.and(Err(fault));
    }
    sandbox.life.borrow_mut().note_reclaimed(shard.timer.now());
    Ok(Some((before, held().await?)))
}

/// Gives the memory that it held before and after, if it `is_at_rest` when its turn comes.
async fn empty(
    shard: &Shard,
    sandbox: &Sandbox,
    is_at_rest: impl Fn() -> bool,
) -> Result<Option<(u64, u64)>> {
    let rest = &sandbox.rest;
    // In this order, so that no call waits behind other sandboxes' reclaims.
    let _hand = shard.crew.reclaims.acquire().await.map_err(Fault::internal)?;
    let _turn = rest.turn.lock().await;
    if !is_at_rest() || rest.wakes.get() > 0 {
        return Ok(None);
    }
    rest.is_asleep.set(true);
    let called = async {
        while rest.wakes.get() == 0 {
            rest.changed.notified().await;
        }
    };
    let figures =
        crew::until(shard, sandbox, called, |site, id, is_wanted| site.reclaim(id, is_wanted)).await;
    sandbox.life.borrow_mut().note_reclaimed(shard.timer.now());
    figures.map(Some)
}

async fn rouse(shard: &Shard, sandbox: &Sandbox) -> Result<()> {
    let rest = &sandbox.rest;
    let count = |change| {
        rest.wakes.update(|wakes| wakes.strict_add_signed(change));
        rest.changed.notify_waiters();
    };
    count(1);
    let _turn = rest.turn.lock().await;
    let steps = async {
        if rest.is_asleep.get() {
            prefetch(shard, sandbox).await;
            resume(shard, sandbox).await?;
        }
        Ok(())
    };
    let outcome = steps.await;
    count(-1);
    outcome
}

/// It comes before the clock runs again, so that no command's timeout pays for it.
async fn prefetch(shard: &Shard, sandbox: &Sandbox) {
    if dsec_linux::swap::total_bytes() == 0 {
        return;
    }
    let _hand = shard.crew.prefetches.acquire().await;
    let reserve_bytes = shard.settings.memory.queue_below_bytes;
    let read = crew::until(shard, sandbox, future::pending(), move |site, id, is_wanted| {
        site.prefetch(id, reserve_bytes, is_wanted)
    });
    if let Err(fault) = unless_gone(sandbox, read.await) {
        warn!(sandbox = %sandbox.id, %fault, "cannot read back from swap");
    }
}

async fn resume(shard: &Shard, sandbox: &Sandbox) -> Result<()> {
    if is_paused(sandbox) {
        let guest = Guest::of(shard, sandbox);
        if let Some(guest) = guest {
            guest.restore().await?;
        }
        // A full disk must not keep it paused. The record is written once it can be.
        let _ = shard.ledger.note_pause(sandbox.id, None).await;
        if let Some(guest) = guest {
            guest.wake().await?;
        } else {
            sandbox.standstill.between(briefly(shard, sandbox, |site, id| site.thaw(id))).await?;
            set_clock(shard, sandbox, false).await?;
        }
        debug!(sandbox = %sandbox.id, "resumed");
    }
    sandbox.life.borrow_mut().resume(shard.timer.now());
    sandbox.rest.is_asleep.set(false);
    sandbox.rest.changed.notify_waiters();
    Ok(())
}

async fn set_clock(shard: &Shard, sandbox: &Sandbox, stopped: bool) -> Result<()> {
    sandbox.answered(shard, sandbox.agent().ask::<Done>(SetClock { stopped })).await.map(drop)
}

fn is_paused(sandbox: &Sandbox) -> bool {
    sandbox.life.borrow().state() == State::Paused
}

/// Runs `change` in a task of its own. Once the sandbox has ended, that is the answer.
async fn to_its_end<T: 'static>(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    change: impl AsyncFnOnce(&Shard, &Sandbox) -> Result<T> + 'static,
) -> Result<T> {
    let (finish, finished) = oneshot::channel();
    let (shard, changed) = (shard.clone(), sandbox.clone());
    runtime::spawn(async move { drop(finish.send(change(&shard, &changed).await)) });
    sandbox.unless_ended(async { finished.await.map_err(Fault::internal)? }).await
}
