//! New work: creates and function calls.
//!
//! ```text
//!                 found ─────────────────────────────────────────────────────┐
//! a key or a repeat? ─▶ quota ─▶ a few nodes, for room at once ───▶ a queue ─┴▶ the node's answer
//!                                 └────────── after a while ◀──────────┘
//! ```
//!
//! The queues are the nodes' own, where projects take turns whichever gateway they came by. A create leaves one now
//! and then, in case another node has room by then.

use std::time::Duration;

use dsec_proto::link::Received;
use dsec_proto::message::{Create, FnCall, fingerprint};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::placement::{Search, Wish, Work};

use super::charge;
use super::find::find;
use super::keys::{self, Claim, Lookup};
use super::needs::Needs;
use crate::nodes::Connection;
use crate::state::Gateway;
use crate::state::clients::Client;
use crate::state::deadline::Deadline;
use crate::state::quotas::Charge;

/// A node's first answer that is no fault, and the call on which the rest will come.
pub(super) struct Answer {
    connection: Connection,
    onward: Call,
    first: Body,
}

pub async fn create(gateway: &Gateway, client: &Client, call: &Call, request: Create) -> Result<Body> {
    let needs = Needs::of(gateway, &request)?;
    create_with(gateway, client, call, request, needs).await
}

pub(super) async fn create_with(
    gateway: &Gateway,
    client: &Client,
    call: &Call,
    request: Create,
    needs: Needs,
) -> Result<Body> {
    let deadline = Deadline::new(call, request.timeout()?);
    let Lookup { holder, mut claim, duplicate } = keys::look_for(gateway, &request, deadline).await?;
    let outcome = async {
        let answer = match holder {
            Some(connection) => {
                ask(connection, Create { timeout_s: Some(deadline.for_node_s()), ..request }, call).await?
            }
            None => {
                let charge = charge::for_sandboxes(gateway, 1, needs.amount, deadline).await?;
                let placed = place(gateway, &request, &needs, claim.as_mut(), deadline).await;
                if let (Some(claim), Err(fault)) = (&mut claim, &placed) {
                    claim.give_up(fault, deadline).await;
                }
                placed.inspect(|answer| settle(charge, answer))?
            }
        };
        hand_over(client, call, answer, claim.take().is_none()).await
    };
    let outcome = outcome.await;
    duplicate.into_iter().for_each(|duplicate| duplicate.note_outcome(&outcome));
    outcome
}

/// Its input is not kept, so it has one try. A client repeats it after the loss of a node.
/// Its node knows its limits, and has those [charged](charge::serve).
pub async fn fncall(gateway: &Gateway, call: &Call, request: FnCall) -> Result<Body> {
    let wish = Wish {
        work: Work::call(request.gpus),
        images: &[fingerprint(&request.image)],
        may_burst: false,
        avoid: &[],
    };
    let connection = match gateway.nodes.choose(&wish) {
        Some(connection) => connection,
        None => call.unless_failed(gateway.nodes.fallback(&wish)).await?,
    };
    gateway.nodes.fleet.borrow_mut().start(connection.node.key, &wish);
    let outcome = connection.relay(call, request).await;
    gateway.nodes.fleet.borrow_mut().finish(connection.node.key, wish.work, false);
    outcome
}

async fn place(
    gateway: &Gateway,
    request: &Create,
    needs: &Needs,
    mut claim: Option<&mut Claim>,
    deadline: Deadline<'_>,
) -> Result<Answer> {
    let (nodes, wish) = (&gateway.nodes, needs.wish());
    let earlier_choice = claim.as_mut().and_then(|claim| claim.earlier_choice.take());
    let mut try_on = async |connection: Connection, queue_for: Option<Duration>| {
        if let Some(claim) = &mut claim {
            deadline.wait(claim.record(connection.node.id.get()), "its key's home was slow").await?;
        }
        let queue_for_s = queue_for.map(|time| time.as_secs_f64());
        let request = Create { timeout_s: Some(deadline.for_node_s()), queue_for_s, ..request.clone() };
        let key = connection.node.key;
        nodes.fleet.borrow_mut().start(key, &wish);
        let answer = ask(connection, request, deadline.call).await;
        nodes.fleet.borrow_mut().finish(key, wish.work, answer.is_ok());
        gateway.counters.note_try(&answer);
        answer
    };
    // Another gateway's try may still be under way there, and that node alone can tell.
    if let Some(connection) = earlier_choice {
        match try_on(connection, Some(Duration::ZERO)).await {
            Err(fault) if is_refusal(&fault) => {}
            outcome => return outcome,
        }
    }
    if let Some(neighbour) = needs.neighbour {
        let found =
            deadline.wait(find(gateway, deadline.call, neighbour), "its neighbour's node was away").await?;
        return try_on(found.connection.clone(), None).await;
    }

    let (mut search, mut refusal) = (Search::default(), None);
    loop {
        let (connection, queue_for) = match (nodes.next_try(&mut search, wish, deadline.left()), &refusal) {
            (Some(next), _) => next,
            (None, Some(fault)) => return Err(Fault::clone(fault)),
            (None, None) => {
                let connection = deadline.wait(nodes.fallback(&wish), "no node was ready").await?;
                (connection, search.next_wait(&nodes.fleet.borrow(), wish.work, deadline.left()))
            }
        };
        let key = connection.node.key;
        // The node's own timeout ends a last wait. A draining node refuses only a create that names a time.
        match try_on(connection, queue_for.or(Some(2 * deadline.timeout))).await {
            Err(fault) if fault.code == Code::Overloaded && fault.had_no_effect => {
                if deadline.left().is_zero() {
                    return Err(deadline.late(&fault.message));
                }
                search.had_no_permit(key);
            }
            Err(fault)
                if is_refusal(&fault)
                    && deadline.left() > deadline.timeout / 50
                    && search.was_refused(key) =>
            {
                refusal = Some(fault);
            }
            outcome => return outcome,
        }
    }
}

/// Whether the node has made nothing, and another might.
fn is_refusal(fault: &Fault) -> bool {
    !fault.is_loss()
        && matches!(fault.code, Code::Overloaded | Code::Unavailable | Code::DiskFull | Code::Unsupported)
}

pub(super) async fn ask(connection: Connection, request: impl Into<Body>, call: &Call) -> Result<Answer> {
    let onward = connection.open(call, request).await?;
    match futures_lite::future::or(async { Ok(onward.receive().await) }, async { Err(call.failed().await) })
        .await
    {
        Ok(Ok(Received::More(first))) => Ok(Answer { connection, onward, first }),
        Ok(Ok(Received::Last(body))) => Err(body.unexpected()),
        Ok(Err(fault)) => Err(fault),
        // The node must be able to tell a lost client from one that cancelled.
        Err(fault) => {
            onward.finish(Err::<Body, _>(fault.clone()));
            Err(Fault { had_no_effect: false, ..fault }.into_loss())
        }
    }
}

pub(super) fn settle(charge: Charge, answer: &Answer) {
    if matches!(answer.first, Body::SandboxInfo(_)) {
        charge.settle(&answer.connection.node);
    }
}

pub(super) async fn hand_over(
    client: &Client,
    call: &Call,
    Answer { connection, onward, first }: Answer,
    will_inspect: bool,
) -> Result<Body> {
    if let (Body::SandboxInfo(info), true) = (&first, will_inspect) {
        client.handovers.note(info, &connection);
    }
    // If this fails, so does the relay, which tells the node why.
    let _ = call.send(first).await;
    call.relay(&onward).await
}
