//! Keeps a create single, by whichever gateways it is sent.
//!
//! The truth is with the node that has the sandbox, so all nodes are [asked](crate::state::locator). That alone would
//! miss a create that is under way, and one on a node that cannot be reached. So a key also has two homes: the first
//! two nodes that answer, in an order that its hash gives. Both lock the key, and journal where its sandbox is going.
//! Any one node may then be away, and nodes may come and go, with no record to move.
//!
//! Nearly all keys are new, and take a quick way: in one round of batches, the homes lock the key unless it is locked
//! or known, and all nodes are [asked for its hash](crate::state::screen). On any doubt the gateway lets go, and takes
//! the slow way, which waits for each lock in turn and then asks by name.

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::{self, Create, Done, Locate, Located, Placed, Stop, Stopped};
use dsec_proto::{Body, Call, Code, Fault, Result, project};
use dsec_sched::keys::key_hash;
use futures_util::future::{join_all, try_join_all};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::nodes::{Connection, Node, Ticket};
use crate::state::Gateway;
use crate::state::deadline::Deadline;
use crate::state::locator::{Kind, MAX_NAMES};

const HOMES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Lookup {
    /// The node that has made the sandbox already.
    pub holder: Option<Connection>,
    pub claim: Option<Claim>,
    pub duplicate: Option<PossibleDuplicate>,
}

/// A key, locked at its homes until this is dropped.
#[derive(Debug, Default)]
pub struct Claim {
    /// Its locks are in one of these two, by the way that it took.
    tickets: Vec<Ticket>,
    homes: Vec<(Rc<Node>, Call)>,
    /// Where the homes say that it was going.
    pub earlier_choice: Option<Connection>,
}

/// A repeat without a key goes on without the nodes that are away. One of those may have its first sandbox.
#[derive(Debug)]
pub struct PossibleDuplicate {
    attempt: String,
    silent: Vec<Rc<Node>>,
}

pub async fn look_for(gateway: &Gateway, request: &Create, deadline: Deadline<'_>) -> Result<Lookup> {
    let scoped = |name: &String| match name.len() {
        1..=MAX_KEY_BYTES => Ok(project::scoped(deadline.project(), name).into_owned()),
        length => Err(Fault::invalid(format!(
            "the length of a key in bytes must be from 1 to {MAX_KEY_BYTES}, not {length}"
        ))),
    };
    match (&request.key, request.attempt.as_ref().filter(|_| request.is_repeat)) {
        (Some(key), _) => {
            let search = look_for_key(gateway, scoped(key)?);
            deadline.wait(search, "another create with its key was still under way").await
        }
        (None, Some(attempt)) => {
            deadline.wait(look_for_attempt(gateway, scoped(attempt)?), "a node was away").await
        }
        (None, None) => Ok(Lookup::default()),
    }
}

async fn look_for_key(gateway: &Gateway, key: String) -> Result<Lookup> {
    match Claim::take_if_new(gateway, &key).await {
        Some(claim) => Ok(Lookup { claim: Some(claim), ..Lookup::default() }),
        None => Box::pin(look_by_name(gateway, key)).await,
    }
}

async fn look_by_name(gateway: &Gateway, key: String) -> Result<Lookup> {
    let mut claim = Claim::take(gateway, &key).await?;
    loop {
        let locations = gateway.locator.ask(Kind::Key, &key).await;
        if let Some(holder) = locations.holder(&key) {
            return Ok(Lookup {
                holder: Some(holder.connection().await?),
                claim: Some(claim),
                duplicate: None,
            });
        }
        // One that has left the cluster has taken its keys with it.
        let choices: Vec<_> = locations.choices(&key).filter_map(|id| gateway.nodes.get(id)).collect();
        let mut needed = choices.iter().chain(claim.homes.iter().map(|(node, _)| node));
        let Some(silent) = needed.find(|node| !locations.has_heard(node)) else {
            // A listed node that this gateway has never reached might be the one.
            let are_all_known = locations.choices(&key).count() == choices.len();
            if let Some(unidentified) =
                gateway.nodes.all().iter().find(|node| !are_all_known && node.id.get().is_none())
            {
                return Err(key_may_be_taken(&unidentified.unreachable()));
            }
            claim.earlier_choice = choices.first().and_then(Node::current_connection);
            return Ok(Lookup { holder: None, claim: Some(claim), duplicate: None });
        };
        silent.connection().await.map_err(|fault| key_may_be_taken(&fault))?;
        sleep(RETRY_PAUSE).await;
    }
}

fn key_may_be_taken(cause: &Fault) -> Fault {
    Fault::new(Code::Unavailable, format!("the key may have a sandbox already, but {cause}"))
}

async fn look_for_attempt(gateway: &Gateway, attempt: String) -> Result<Lookup> {
    let connections = gateway.nodes.settled_connections().await?;
    let locations = gateway.locator.ask(Kind::Attempt, &attempt).await;
    if let Some(holder) = locations.holder(&attempt) {
        return Ok(Lookup { holder: Some(holder.connection().await?), ..Lookup::default() });
    }
    if !connections.iter().any(|connection| locations.has_heard(&connection.node)) {
        return Err(connections[0].node.unreachable().into_loss());
    }
    let silent = gateway.nodes.all().into_iter().filter(|node| !locations.has_heard(node)).collect();
    Ok(Lookup { duplicate: Some(PossibleDuplicate { attempt, silent }), ..Lookup::default() })
}

impl Claim {
    /// It waits for no lock, so it needs no order.
    async fn take_if_new(gateway: &Gateway, key: &str) -> Option<Self> {
        gateway.screen.works(&gateway.nodes).then_some(())?;
        let (hash, mut tickets) = (key_hash(key), Vec::with_capacity(HOMES));
        for home in gateway.nodes.heaviest::<HOMES>(|id| weight(hash, id)) {
            home.current_connection()?;
            tickets.push(home.key_line.borrow().lock(key, hash));
        }
        let mut is_new = !tickets.is_empty() && gateway.screen.is_new(hash).await;
        for ticket in &tickets {
            is_new = is_new && ticket.is_granted().await;
        }
        if !is_new {
            tickets.into_iter().for_each(Ticket::unlock_now);
            return None;
        }
        Some(Self { tickets, ..Self::default() })
    }

    /// All gateways lock in one order, so none waits for another that waits for it.
    async fn take(gateway: &Gateway, key: &str) -> Result<Self> {
        gateway.nodes.connections().await?;
        let mut order = gateway.nodes.all();
        order.retain(|node| node.id.get().is_some() && node.is_expected());
        let hash = key_hash(key);
        order.sort_by_cached_key(|node| Reverse(weight(hash, node.id.get().unwrap_or(0))));

        let (mut homes, mut failures) = (Vec::new(), Vec::new());
        for node in order {
            let lock = async {
                let connection = node.current_connection().ok_or_else(|| node.unreachable())?;
                let call = connection.link.call(message::Claim { key: key.into() }).await?;
                call.expect::<Done>().await.map(|_| call)
            };
            match lock.await {
                Ok(call) => homes.push((node, call)),
                Err(fault) => failures.push(fault),
            }
            if homes.len() == HOMES || (homes.is_empty() && failures.len() == HOMES) {
                break;
            }
        }
        match failures.pop().filter(|_| homes.is_empty()) {
            Some(fault) => Err(fault),
            None => Ok(Self { homes, ..Self::default() }),
        }
    }

    /// Returns once both homes have it in their journals.
    pub async fn record(&self, node: Option<u32>) -> Result<()> {
        let tell = async |(_, home): &(_, Call)| {
            home.send(Placed { node, ..Placed::default() }).await?;
            home.expect::<Done>().await
        };
        // Whatever failed, the lock has gone with it, so the client starts over.
        let lost = |fault: Fault| {
            Fault::new(Code::Unavailable, format!("the key's home has failed: {fault}")).into_loss()
        };
        if join_all(self.tickets.iter().map(|ticket| ticket.record(node))).await.contains(&false) {
            return Err(lost(Fault::new(Code::Unavailable, "it has not recorded the key")));
        }
        try_join_all(self.homes.iter().map(tell)).await.map(drop).map_err(lost)
    }

    /// Unless a loss has left it open whether there is a sandbox.
    pub async fn give_up(&self, fault: &Fault, deadline: Deadline<'_>) {
        if !fault.is_loss() {
            let _ = deadline.wait(self.record(None), "").await;
        }
    }
}

/// For rendezvous hashing. It is SplitMix64's mixing, and must be the same in every version.
pub(super) fn weight(seed: u64, node: u32) -> u64 {
    let mut value = seed ^ u64::from(node).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

impl PossibleDuplicate {
    /// After a loss the client repeats the create once more, and may yet be given that first sandbox.
    pub fn note_outcome(self, outcome: &Result<Body>) {
        let is_final = !outcome.as_ref().is_err_and(|fault| fault.code == Code::Unavailable);
        for node in
            self.silent.iter().filter(|node| is_final && node.possible_duplicates.borrow().len() < MAX_NAMES)
        {
            node.possible_duplicates.borrow_mut().push(self.attempt.clone());
        }
    }
}

/// Stops the sandboxes that a node has for creates which were made again elsewhere.
pub fn stop_duplicates(node: &Rc<Node>) {
    let Some(Connection { node, link, .. }) =
        node.current_connection().filter(|_| !node.possible_duplicates.borrow().is_empty())
    else {
        return;
    };
    let attempts = node.possible_duplicates.take();
    tokio::task::spawn_local(async move {
        let stop_all = async {
            let search = link.call(Locate { attempts: attempts.clone(), ..Locate::default() }).await?;
            while let Some(Located { sandbox, .. }) = search.next_item().await? {
                let sandbox = sandbox.unwrap_or_default();
                link.ask::<Stopped>(Stop { sandbox: sandbox.clone() }).await?;
                info!(sandbox, "stopped a sandbox whose create was repeated elsewhere");
            }
            Ok::<_, Fault>(())
        };
        if let Err(fault) = stop_all.await {
            warn!(%fault, "cannot look for the sandboxes of repeated creates");
            node.possible_duplicates.borrow_mut().extend(attempts);
        }
    });
}
