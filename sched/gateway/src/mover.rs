//! Moves the sandboxes of a draining node to others, and ends the moves that a lost gateway had begun.
//!
//! Every gateway does so. The nodes take one move of a sandbox at a time, and know a repeat.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::link::Received;
use dsec_proto::message::{
    Done, HistoryPart, List, MoveIn, MoveOut, MoveOutcome, Pause, Paused, SandboxInfo,
};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::placement::Wish;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::calls::needs::{Needs, PINNING_LABELS, label};
use crate::nodes::{Connection, Moves, Node, POLL_PERIOD};
use crate::state::Gateway;

/// From one node.
const MAX_MOVES: usize = 4;
/// How often a node that is not draining is looked at for moves that were left open.
const OPEN_MOVES_PERIOD: Duration = Duration::from_secs(10);
/// A try holds a sandbox up, so one that failed is left alone for this long.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

pub async fn run(gateway: &Gateway, node: &Rc<Node>) -> Infallible {
    let (mut next_tries, mut next_look) = (HashMap::new(), Instant::now());
    loop {
        let was_draining = node.status.borrow().is_draining;
        // By then every gateway has heard of the drain, and holds a sandbox before it calls it.
        sleep(2 * POLL_PERIOD).await;
        let is_draining = was_draining && node.status.borrow().is_draining;
        if !is_draining {
            next_tries.clear();
            node.moves.send_replace(Moves::default());
            if !node.status.borrow().has_moved_sandboxes || Instant::now() < next_look {
                continue;
            }
            next_look = Instant::now() + OPEN_MOVES_PERIOD;
        }
        if let Some(from) = node.current_connection()
            && let Err(fault) = move_all(gateway, &from, is_draining, &mut next_tries).await
        {
            warn!(%fault, "cannot list the sandboxes of {node}");
        }
    }
}

async fn move_all(
    gateway: &Gateway,
    from: &Connection,
    is_draining: bool,
    next_tries: &mut HashMap<String, Instant>,
) -> Result<()> {
    let (listing, mut units) = (from.link.call(List::default()).await?, BTreeMap::<_, Vec<_>>::new());
    while let Some(info) = listing.next_item::<SandboxInfo>().await? {
        units.entry(info.group.clone().unwrap_or_else(|| info.id.clone())).or_default().push(info);
    }
    let (ties, now) = (Ties::among(units.values().flatten()), Instant::now());
    let is_moving = |members: &[SandboxInfo]| members.iter().any(|member| member.state == "moving");
    units.retain(|id, members| {
        is_moving(members) || (is_draining && next_tries.get(id).is_none_or(|time| *time <= now))
    });

    let try_one = async |(id, members): (String, Vec<SandboxInfo>)| {
        let moved = match ties.check(&members) {
            Err(fault) if !is_moving(&members) => Err(fault),
            _ => move_one(gateway, from, &id, &members).await,
        };
        (id, moved)
    };
    let (mut tries, mut are_settled) = (stream::iter(units).map(try_one).buffer_unordered(MAX_MOVES), true);
    while let Some((sandbox, moved)) = tries.next().await {
        match &moved {
            Ok(node) => info!(sandbox, "moved a sandbox to the node {node:08x}"),
            Err(fault) if is_passing(fault) => are_settled = false,
            Err(_) => drop(next_tries.insert(sandbox.clone(), Instant::now() + RETRY_PAUSE)),
        }
        let outcome = MoveOutcome {
            sandbox: sandbox.clone(),
            node: moved.as_ref().ok().copied(),
            reason: moved.err().map(|it| it.message),
        };
        from.node.moves.send_modify(|moves| drop(moves.outcomes.insert(sandbox, outcome)));
    }
    from.node.moves.send_modify(|moves| moves.are_settled = are_settled);
    Ok(())
}

/// Whether the sandbox was only busy, or another gateway was first.
fn is_passing(fault: &Fault) -> bool {
    fault.is_loss() || (fault.code == Code::Overloaded && !fault.had_no_effect)
}

/// Gives the node that has it now.
async fn move_one(gateway: &Gateway, from: &Connection, id: &str, members: &[SandboxInfo]) -> Result<u32> {
    let (needs, nodes) = (Needs::like(members)?, &gateway.nodes);
    let wish = Wish { avoid: &[from.node.key], ..needs.wish() };
    let is_open = members.iter().any(|member| member.state == "moving");
    let chosen = nodes.choose(&wish).map(|to| to.node).or_else(|| is_open.then(|| from.node.clone()));
    let chosen = chosen.ok_or_else(|| Fault::new(Code::Overloaded, "no other node has room for it"))?;

    nodes.fleet.borrow_mut().start(chosen.key, &wish);
    let moved =
        hand_over(gateway, from, MoveOut { sandbox: id.into(), node: chosen.id.get().unwrap_or_default() })
            .await;
    nodes.fleet.borrow_mut().finish(chosen.key, wish.work, moved.is_ok());
    // A try wakes it, whatever comes of that.
    if members.iter().all(|member| member.state == "paused") && !moved.as_ref().is_err_and(is_passing) {
        let _ = moved.as_ref().unwrap_or(from).link.ask::<Paused>(Pause { sandbox: id.into() }).await;
    }
    let to = moved?;
    let node = to.node.id.get().unwrap_or_default();
    let ids = members.iter().map(|member| &*member.id).chain([id]);
    ids.filter_map(|id| id.parse().ok()).for_each(|id| gateway.moved.note(id, node));
    Ok(node)
}

async fn hand_over(gateway: &Gateway, from: &Connection, request: MoveOut) -> Result<Connection> {
    let leaving = from.link.call(request).await?;
    let arrival: MoveIn = leaving.expect().await?;
    let (sandbox, node) = (arrival.sandbox.clone(), arrival.node);
    let arrived = match gateway.nodes.get(node).filter(|to| to.is_expected() && to.key != from.node.key) {
        Some(to) => arrive(&leaving, to.connection().await?, arrival).await,
        // One that has yet to give its id may be the one.
        None if let Some(unknown) =
            gateway.nodes.all().iter().find(|it| it.id.get().is_none() && it.is_expected()) =>
        {
            return Err(unknown.unreachable().into_loss());
        }
        None => {
            while leaving.next_item::<HistoryPart>().await?.is_some() {}
            Err(Fault {
                had_no_effect: true,
                ..Fault::new(Code::Unavailable, format!("the node {node:08x} has left"))
            })
        }
    };
    // Without the next node's word it may be there, so it stands still until that is asked again.
    if let Err(fault) = &arrived
        && (!fault.had_no_effect || fault.is_loss())
    {
        return Err(fault.clone().into_loss());
    }
    leaving.send(MoveOutcome { sandbox, node: arrived.is_ok().then_some(node), reason: None }).await?;
    leaving.expect::<Done>().await?;
    arrived
}

async fn arrive(leaving: &Call, to: Connection, arrival: MoveIn) -> Result<Connection> {
    let arriving = to.link.call(arrival).await?;
    loop {
        let Received::More(part) = leaving.receive().await? else {
            return Err(Fault::protocol("a history was cut short"));
        };
        let is_last = matches!(part, Body::EndOfInput(_));
        // The answer says why it takes no more.
        let _ = arriving.send(part).await;
        if is_last {
            return arriving.expect::<Done>().await.map(|_| to.clone());
        }
    }
}

/// What holds sandboxes to each other, and so to their node.
struct Ties {
    ids: HashSet<String>,
    addresses: HashSet<String>,
    /// Ids that labels name, and addresses that rules name.
    named: HashSet<String>,
}

impl Ties {
    fn among<'a>(sandboxes: impl Iterator<Item = &'a SandboxInfo> + Clone) -> Self {
        Self {
            ids: sandboxes.clone().map(|it| it.id.clone()).collect(),
            addresses: sandboxes.clone().filter_map(|it| it.address.clone()).collect(),
            named: sandboxes.flat_map(named_by).map(str::to_owned).collect(),
        }
    }

    fn check(&self, members: &[SandboxInfo]) -> Result<()> {
        let is_named = |it: &SandboxInfo| {
            [Some(&it.id), it.address.as_ref()].into_iter().flatten().any(|name| self.named.contains(name))
        };
        let names_one =
            |it| named_by(it).any(|name| self.ids.contains(name) || self.addresses.contains(name));
        match members.iter().any(|member| is_named(member) || names_one(member)) {
            true => Err(Fault::invalid("a label or a network rule ties it to another sandbox of its node")),
            false => Ok(()),
        }
    }
}

fn named_by(sandbox: &SandboxInfo) -> impl Iterator<Item = &str> {
    let hosts =
        sandbox.network_rules.iter().flatten().filter_map(|rule| rule.target.split([':', '/']).next());
    PINNING_LABELS.into_iter().filter_map(|name| label(&sandbox.labels, name)).chain(hosts)
}
