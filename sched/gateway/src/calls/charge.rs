//! Takes room in a project's quota, for a client's create or for work that a node asks about.
//!
//! ```text
//! room in this gateway's accounts ─▶ booked at the project's home ─▶ its turn in the rate ─▶ granted
//!        ▲                                      │
//!        └─── other gateways hold the room ─────┘
//! ```
//!
//! The home is a node, which keeps the [ledger](dsec_sched::ledger). A project with no quota books nothing.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{self, AwaitCharge, Book, Booked, Done, Project, fingerprint};
use dsec_proto::{Call, Code, Fault, Link, Result};
use dsec_sched::quota::{Accounts, Amount, Each, lineage};
use futures_lite::future;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::keys::weight;
use crate::nodes::{Node, POLL_PERIOD};
use crate::state::Gateway;
use crate::state::deadline::Deadline;
use crate::state::quotas::Charge;

/// A create that does not fit is tried again this often, until each node has reported twice. By then what was stopped
/// is gone from the accounts, and nothing is in them twice.
const RECHECK_PERIOD: Duration = Duration::from_millis(100);
/// Function calls end far more often.
const CALL_RECHECK_PERIOD: Duration = Duration::from_millis(20);

/// Calls would take all room as it comes free. So at the head of their line they leave it to creates, for this long.
const YIELD_TO_CREATES: Duration = Duration::from_secs(10);

/// By then a home that has hung is known to be slow, and is not chosen again.
const BOOKING_TIMEOUT: Duration = Duration::from_secs(3);

/// How many charges a node can send to one gateway in a round trip.
const CHARGES_AHEAD: usize = 4;

/// For `count` sandboxes. It waits only until the accounts are up to date.
pub async fn for_sandboxes<'a>(
    gateway: &'a Gateway,
    count: u32,
    each: Amount,
    deadline: Deadline<'_>,
) -> Result<Charge<'a>> {
    let (amount, start) = (Each(each.0.map(|part| part.saturating_mul(count.into()))), Instant::now());
    let mut waiting = None;
    loop {
        let (refusal, patience) = match try_once(gateway, Asker::Create { count }, amount, deadline).await? {
            Try::Granted(charge) => return Ok(charge),
            Try::NoRoom(refusal) => (refusal, 2 * POLL_PERIOD),
            // A booking outlasts the reports of its sandbox.
            Try::BookedByOthers(refusal) => (refusal, 4 * POLL_PERIOD),
        };
        if start.elapsed() > patience || deadline.left() <= 2 * RECHECK_PERIOD {
            return Err(refusal);
        }
        waiting.get_or_insert_with(|| gateway.quotas.wait_ahead_of_calls(deadline.project()));
        deadline.wait(sleep(RECHECK_PERIOD).map(Ok), "its project's quota was used up").await?;
    }
}

/// A function call waits in line for room, as it does for a node's permit.
async fn for_fncall<'a>(gateway: &'a Gateway, amount: Amount, deadline: Deadline<'_>) -> Result<Charge<'a>> {
    let project = deadline.project();
    let mut refusal = Fault::new(
        Code::QuotaExceeded,
        format!("the project '{project}' has used up its quota, and earlier function calls wait for it"),
    );
    let wait = async {
        let _turn = gateway.quotas.line_of(project).acquire_owned().await;
        let yields_until = Instant::now() + YIELD_TO_CREATES;
        loop {
            while gateway.quotas.is_create_waiting(project) && Instant::now() < yields_until {
                sleep(CALL_RECHECK_PERIOD).await;
            }
            match try_once(gateway, Asker::Call { yields: Instant::now() < yields_until }, amount, deadline)
                .await?
            {
                Try::Granted(charge) => return Ok(charge),
                Try::NoRoom(fault) | Try::BookedByOthers(fault) => refusal = fault,
            }
            let _ = timeout(CALL_RECHECK_PERIOD, gateway.quotas.released.notified()).await;
        }
    };
    match deadline.wait(wait, "").await {
        Err(_) if deadline.left().is_zero() => Err(refusal),
        outcome => outcome,
    }
}

#[derive(Clone, Copy)]
enum Asker {
    Create { count: u32 },
    Call { yields: bool },
}

enum Try<'a> {
    Granted(Charge<'a>),
    NoRoom(Fault),
    BookedByOthers(Fault),
}

async fn try_once<'a>(
    gateway: &'a Gateway,
    asker: Asker,
    amount: Amount,
    deadline: Deadline<'_>,
) -> Result<Try<'a>> {
    let (Gateway { quotas, iam, .. }, project) = (gateway, deadline.project());
    let lineage = {
        let tree = &iam.state.borrow().tree;
        let never = |excess| Fault { retryable: false, ..Fault::from(excess) };
        Accounts::default().check(tree, project, amount).map_err(never)?;
        if let Err(excess) = quotas.accounts.borrow().check(tree, project, amount) {
            return Ok(Try::NoRoom(excess.into()));
        }
        let describe = |name: &str| {
            let (quota, used) = (Box::new((*tree.0.get(name)?).into()), Some(quotas.used(name).into()));
            Some(Project { name: name.into(), quota, used, is_offline: false })
        };
        tree.binds(project).then(|| lineage(project).filter_map(describe).collect())
    };
    let mut charge = quotas.charge(project, amount);
    let Some(lineage) = lineage else { return Ok(Try::Granted(charge)) };
    let request = Book {
        gateway: quotas.gateway,
        lineage,
        amount: amount.used_by(project).into(),
        count: if let Asker::Create { count } = asker { count } else { 1 },
        is_create: matches!(asker, Asker::Create { .. }),
        yields: matches!(asker, Asker::Call { yields: true }),
        longest_wait_s: (deadline.left() / 2).as_secs_f64(),
    };
    let booked = book(gateway, deadline.call, request, &mut charge);
    let wait = match deadline.wait(booked, "the node that keeps its project's quota was slow").await {
        Ok(Booked { wait_s }) => Duration::try_from_secs_f64(wait_s).unwrap_or_default(),
        Err(fault) if fault.code == Code::QuotaExceeded && fault.had_no_effect => {
            charge.withdraw();
            return Ok(Try::BookedByOthers(Fault { had_no_effect: false, ..fault }));
        }
        Err(fault) => return Err(fault),
    };
    if !wait.is_zero() {
        deadline.wait(sleep(wait).map(Ok), "its project's quota was used up").await?;
    }
    Ok(Try::Granted(charge))
}

/// The home goes by the topmost project, so that all beneath it are in one ledger.
async fn book(gateway: &Gateway, call: &Call, request: Book, charge: &mut Charge<'_>) -> Result<Booked> {
    let seed = fingerprint(lineage(&request.amount.project).last().unwrap_or_default()).into();
    loop {
        let rank = |node: &Node| (!node.is_slow.get(), weight(seed, node.id.get().unwrap_or_default()));
        let home = gateway.nodes.connections().await?.into_iter().max_by_key(|it| rank(&it.node));
        let home = home.expect("there is at least one");
        let ask = async {
            let booking = home.open(call, request.clone()).await?;
            Ok::<_, Fault>((booking.expect().await?, booking))
        };
        match timeout(BOOKING_TIMEOUT, ask).await {
            Ok(Ok((booked, booking))) => {
                charge.booking = Some(booking);
                return Ok(booked);
            }
            // A node that keeps no ledger must not stop creates during an upgrade.
            Ok(Err(fault)) if fault.code == Code::Unsupported => return gateway.quotas.book_alone(&request),
            Ok(Err(fault)) if fault.code != Code::Unavailable => return Err(fault),
            Ok(Err(_)) | Err(_) => sleep(CALL_RECHECK_PERIOD).await,
        }
    }
}

/// Answers a node's charges for function calls and for workers' creates, for as long as `link` lasts.
pub async fn serve<T>(gateway: &Rc<Gateway>, node: &Rc<Node>, link: &Link) -> T {
    let take = async || loop {
        let next = async {
            let call = link.call(AwaitCharge {}).await?;
            Ok::<_, Fault>((call.expect().await?, call))
        };
        match next.await {
            Ok((request, call)) => drop(spawn_local(answer(gateway.clone(), node.clone(), call, request))),
            Err(fault) if fault.code == Code::Unsupported => return,
            Err(_) => sleep(RECHECK_PERIOD).await,
        }
    };
    join_all((0..CHARGES_AHEAD).map(|_| take())).await;
    future::pending().await
}

async fn answer(gateway: Rc<Gateway>, node: Rc<Node>, mut call: Call, request: message::Charge) {
    let (amount, is_fncall) = (Amount::from(&*request.amount), request.is_fncall);
    call.project = Some(request.amount.project);
    let hold = async {
        let deadline = Deadline::new(&call, message::duration("timeout", request.timeout_s)?);
        call.send(Done {}).await?;
        let charge = match is_fncall {
            true => for_fncall(&gateway, amount, deadline).await?,
            false => for_sandboxes(&gateway, 1, amount, deadline).await?,
        };
        call.send(Done {}).await?;
        call.failed().await;
        if !is_fncall && !node.removed.initialized() {
            charge.settle(&node);
        }
        Ok(Done {})
    };
    let outcome = hold.await;
    call.finish(outcome);
}
