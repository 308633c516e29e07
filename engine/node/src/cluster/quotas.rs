//! A node's part in quotas. It keeps the ledgers of the projects whose home it is. It also asks a gateway before it
//! runs a function call or a worker's create: only the node knows the limits of the one, and the other passes no gateway.

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dsec_proto::message::{Book, Charge, Done};
use dsec_proto::{Body, Call, Code, Fault, Result, project};
use dsec_sched::ledger::Ledger;
use dsec_sched::quota::Amount;
use futures_lite::future;
use tokio::sync::Notify;

use crate::timer::Timer;

/// Each gateway keeps a few open.
const MAX_OFFERS: usize = 4096;

/// A gateway that takes longer to say that it has heard is passed over.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The most that is kept back of a timeout, so that the gateway's reason for a refusal arrives in time.
const ANSWER_TIME: Duration = Duration::from_millis(100);

/// For the whole node, since a gateway's connection is on any shard.
#[derive(Debug, Default)]
struct Quotas {
    ledger: Ledger,
    /// Gateways' `AwaitCharge` calls.
    offers: VecDeque<Call>,
    /// The projects that have no quota, as the last poll had it. `None` if it knew of no projects, or there was none.
    unlimited: Option<HashSet<String>>,
}

/// There is an offer, or there has been a poll.
static CHANGED: Notify = Notify::const_new();

fn quotas() -> MutexGuard<'static, Quotas> {
    static QUOTAS: LazyLock<Mutex<Quotas>> = LazyLock::new(Mutex::default);
    QUOTAS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Room in a project's quota, which lasts until this is dropped.
#[derive(Debug)]
pub struct Room {
    _call: Option<Call>,
}

pub fn note_unlimited(projects: Option<Vec<String>>) {
    quotas().unlimited = projects.map(HashSet::from_iter);
    CHANGED.notify_waiters();
}

pub fn is_limited(project: &str) -> bool {
    match &quotas().unlimited {
        // Only a gateway can have put anything in another project, which may be newer than its poll.
        None => project != project::DEFAULT,
        Some(projects) => !projects.contains(project),
    }
}

/// Keeps a gateway's call until there is something to charge.
pub fn take_offer(call: Call) {
    let offers = &mut quotas().offers;
    offers.retain(|offer| !offer.was_answered());
    if offers.len() >= MAX_OFFERS {
        return call.finish(Err::<Body, _>(Fault::new(Code::Overloaded, "the node has too many gateways")));
    }
    offers.push_back(call);
    CHANGED.notify_one();
}

/// Waits for a gateway too, since a quota must not lapse while there is none.
pub async fn charge(
    timer: &Timer,
    project: &str,
    amount: Amount,
    is_fncall: bool,
    timeout: Duration,
) -> Result<Room> {
    let (end, is_heard) = (timer.now() + timeout, Cell::new(false));
    let ask = async {
        loop {
            let changed = CHANGED.notified();
            if !is_limited(project) {
                return Ok(Room { _call: None });
            }
            let Some(call) = quotas().offers.pop_front() else {
                changed.await;
                continue;
            };
            drop(changed);
            // Offers may have come faster than their notices were taken.
            CHANGED.notify_one();
            let left = end.saturating_sub(timer.now());
            let timeout_s = (left - ANSWER_TIME.min(left / 10)).as_secs_f64().max(0.001);
            let request = Charge { amount: amount.used_by(project).into(), is_fncall, timeout_s };
            let heard = async { call.send(request).await.and(call.expect::<Done>().await) };
            if let Some(Ok(_)) = timer.before(timer.now() + ACKNOWLEDGEMENT_TIMEOUT, heard).await {
                is_heard.set(true);
                let answer = call.expect::<Done>().await;
                is_heard.set(false);
                match answer {
                    Ok(_) => return Ok(Room { _call: Some(call) }),
                    Err(fault) if matches!(fault.code, Code::QuotaExceeded | Code::Overloaded) => {
                        return Err(fault);
                    }
                    // That gateway is lost, or has lost its nodes.
                    Err(_) => timer.sleep(ANSWER_TIME).await,
                }
            }
        }
    };
    let late = async {
        timer.sleep_until(end).await;
        // A refusal is on its way, which names the cause.
        if is_heard.get() {
            timer.sleep(ACKNOWLEDGEMENT_TIMEOUT).await;
        }
        let message = format!("no gateway granted room in the quota of the project '{project}' in time");
        Err(Fault::new(Code::Unavailable, message))
    };
    match is_limited(project) {
        true => Box::pin(future::or(ask, late)).await,
        false => Ok(Room { _call: None }),
    }
}

/// Holds the booking for as long as the call is open.
pub async fn book(call: &Call, request: Book) -> Result<Done> {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    let booked = quotas().ledger.book(&request, EPOCH.elapsed())?;
    let _ = call.send(booked).await;
    let _ = call.receive().await;
    quotas().ledger.release(&request);
    Ok(Done {})
}
