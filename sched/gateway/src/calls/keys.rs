//! Keeps a create single, by whichever gateways it is sent.
//!
//! The truth is with the node that has the sandbox, so all nodes are [asked](crate::survey). That alone would miss a
//! create that is under way, and one on a node that cannot be reached. So a key also has two homes: the first two
//! nodes that answer, in an order that its hash gives. Both lock the key, and journal where its sandbox is going. Any
//! one node may then be away, and nodes may come and go, with no record to move.

use std::cmp::Reverse;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::{self, Create, Done, Locate, Located, Placed, Stop, Stopped};
use dsec_proto::{Body, Call, Code, Fault, Result, project};
use futures_util::future::try_join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::Gateway;
use crate::create::Patience;
use crate::nodes::{Line, Node};
use crate::survey::{Kind, MAX_NAMES};

const HOMES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub struct Whereabouts {
    /// The node that has made the sandbox already.
    pub holder: Option<Line>,
    pub claim: Option<Claim>,
    pub doubt: Option<Doubt>,
}

/// A key, locked at its homes until this is dropped.
#[derive(Debug)]
pub struct Claim {
    homes: Vec<(Rc<Node>, Call)>,
    /// Where the homes say that it was going.
    pub earlier_choice: Option<Line>,
}

/// A repeat without a key goes on without the nodes that are away. One of those may have its first sandbox.
#[derive(Debug)]
pub struct Doubt {
    attempt: String,
    silent: Vec<Rc<Node>>,
}

pub async fn look_for(gateway: &Gateway, request: &Create, patience: Patience<'_>) -> Result<Whereabouts> {
    let scoped = |name: &String| match name.len() {
        1..=MAX_KEY_BYTES => Ok(project::scoped(patience.project(), name).into_owned()),
        length => Err(Fault::invalid(format!(
            "the length of a key in bytes must be from 1 to {MAX_KEY_BYTES}, not {length}"
        ))),
    };
    match (&request.key, request.attempt.as_ref().filter(|_| request.is_repeat)) {
        (Some(key), _) => {
            let search = look_for_key(gateway, scoped(key)?);
            patience.wait(search, "another create with its key was still under way").await
        }
        (None, Some(attempt)) => {
            patience.wait(look_for_attempt(gateway, scoped(attempt)?), "a node was away").await
        }
        (None, None) => Ok(Whereabouts::default()),
    }
}

async fn look_for_key(gateway: &Gateway, key: String) -> Result<Whereabouts> {
    let mut claim = Claim::take(gateway, &key).await?;
    loop {
        let findings = gateway.survey.ask(Kind::Key, &key).await;
        if let Some(holder) = findings.holder(&key) {
            return Ok(Whereabouts { holder: Some(holder.line().await?), claim: Some(claim), doubt: None });
        }
        // One that has left the cluster has taken its keys with it.
        let choices: Vec<_> = findings.choices(&key).filter_map(|id| gateway.nodes.get(id)).collect();
        let mut needed = choices.iter().chain(claim.homes.iter().map(|(node, _)| node));
        let Some(silent) = needed.find(|node| !findings.has_heard(node)) else {
            // A listed node that this gateway has never reached might be the one.
            let is_named = findings.choices(&key).count() == choices.len();
            if let Some(nameless) =
                gateway.nodes.all().iter().find(|node| !is_named && node.id.get().is_none())
            {
                return Err(held_up(&nameless.absence()));
            }
            claim.earlier_choice = choices.first().and_then(Node::current_line);
            return Ok(Whereabouts { holder: None, claim: Some(claim), doubt: None });
        };
        silent.line().await.map_err(|fault| held_up(&fault))?;
        sleep(RETRY_PAUSE).await;
    }
}

fn held_up(cause: &Fault) -> Fault {
    Fault::new(Code::Unavailable, format!("the key may have a sandbox already, but {cause}"))
}

async fn look_for_attempt(gateway: &Gateway, attempt: String) -> Result<Whereabouts> {
    let lines = gateway.nodes.settled_lines().await?;
    let findings = gateway.survey.ask(Kind::Attempt, &attempt).await;
    if let Some(holder) = findings.holder(&attempt) {
        return Ok(Whereabouts { holder: Some(holder.line().await?), ..Whereabouts::default() });
    }
    if !lines.iter().any(|line| findings.has_heard(&line.node)) {
        return Err(lines[0].node.absence().into_loss());
    }
    let silent = gateway.nodes.all().into_iter().filter(|node| !findings.has_heard(node)).collect();
    Ok(Whereabouts { doubt: Some(Doubt { attempt, silent }), ..Whereabouts::default() })
}

impl Claim {
    /// All gateways lock in one order, so none waits for another that waits for it.
    async fn take(gateway: &Gateway, key: &str) -> Result<Self> {
        gateway.nodes.lines().await?;
        let mut order = gateway.nodes.all();
        order.retain(|node| node.id.get().is_some() && node.is_expected());
        let seed = blake3::hash(key.as_bytes()).as_bytes().first_chunk().copied().unwrap_or_default();
        order
            .sort_by_cached_key(|node| Reverse(weight(u64::from_le_bytes(seed), node.id.get().unwrap_or(0))));

        let (mut homes, mut failures) = (Vec::new(), Vec::new());
        for node in order {
            let lock = async {
                let line = node.current_line().ok_or_else(|| node.absence())?;
                let call = line.link.call(message::Claim { key: key.into() }).await?;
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
            None => Ok(Self { homes, earlier_choice: None }),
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
        try_join_all(self.homes.iter().map(tell)).await.map(drop).map_err(lost)
    }

    /// Unless a loss has left it open whether there is a sandbox.
    pub async fn give_up(&self, fault: &Fault, patience: Patience<'_>) {
        if !fault.is_loss() {
            let _ = patience.wait(self.record(None), "").await;
        }
    }
}

/// For rendezvous hashing. It is SplitMix64's mixing, and must be the same in every version.
fn weight(seed: u64, node: u32) -> u64 {
    let mut value = seed ^ u64::from(node).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

impl Doubt {
    /// After a loss the client repeats the create once more, and may yet be given that first sandbox.
    pub fn conclude(self, outcome: &Result<Body>) {
        let is_final = !outcome.as_ref().is_err_and(|fault| fault.code == Code::Unavailable);
        for node in self.silent.iter().filter(|node| is_final && node.doubts.borrow().len() < MAX_NAMES) {
            node.doubts.borrow_mut().push(self.attempt.clone());
        }
    }
}

/// Stops the sandboxes that a node has for creates which were made again elsewhere.
pub fn resolve_doubts(node: &Rc<Node>) {
    let Some(Line { node, link, .. }) = node.current_line().filter(|_| !node.doubts.borrow().is_empty())
    else {
        return;
    };
    let attempts = node.doubts.take();
    tokio::task::spawn_local(async move {
        let stop_all = async {
            let search = link.call(Locate { keys: Vec::new(), attempts: attempts.clone() }).await?;
            while let Some(Located { sandbox, .. }) = search.next_item().await? {
                let sandbox = sandbox.unwrap_or_default();
                link.ask::<Stopped>(Stop { sandbox: sandbox.clone() }).await?;
                info!(sandbox, "stopped a sandbox whose create was repeated elsewhere");
            }
            Ok::<_, Fault>(())
        };
        if let Err(fault) = stop_all.await {
            warn!(%fault, "cannot look for the sandboxes of repeated creates");
            node.doubts.borrow_mut().extend(attempts);
        }
    });
}
