//! Sandboxes' network rules, and the links to the [router](dsec_network) that enforce them.
//!
//! ```text
//!             its first rules            the router dies, or the engine
//! no address ────────────────▶ linked ─────────────────────────────────▶ unlinked
//!                                ▲──────── a router is told of it again ────┘
//! ```
//!
//! The router is told first and the journal second, and after a crash between the two the journal decides.
//! A sandbox's changes take turns, and each runs to its end whatever becomes of its caller.

mod address;
mod link;
mod policy;
mod router;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use dsec_journal::Page;
use dsec_network::addresses::Slot;
use dsec_proto::message::{SandboxInfo, SetNetworkRules};
use dsec_proto::{Code, Fault, Result};
use tokio::sync::{Mutex, oneshot};
use tracing::warn;

use crate::node::Settings;
use crate::runtime;
use crate::sandbox::Sandbox;
use crate::shard::Shard;
use address::Lease;

pub use link::make_tap;
pub use policy::{Config, Policy};
pub use router::{Router, sweep};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// A sandbox's part. Without rules it holds nothing, and no function here waits.
#[derive(Debug, Default)]
pub struct Network {
    turn: Mutex<()>,
    policy: RefCell<Policy>,
    /// From its first rules until its removal.
    address: RefCell<Option<Lease>>,
    /// The session in which the router last took its link.
    linked_in: Cell<Option<u64>>,
    /// How often the platform has failed a network that allowed something, and what happened last.
    mishaps: RefCell<(u64, String)>,
    /// The router's own count for this link, as last reported.
    router_faults: Cell<u64>,
    /// If an earlier engine launched the sandbox.
    adopted_seat: Option<u32>,
}

impl Network {
    /// What the journal says. This comes before any create, which might take its addresses.
    pub fn recall(settings: &Settings, page: &Page) -> Result<Self> {
        let born = page.born();
        let (keys, address) = match page.network_rules() {
            Some(latest) => (latest.rules, latest.address),
            None => (born.info.network_rules.unwrap_or_default(), born.info.address),
        };
        Ok(Self {
            policy: Policy::new(keys, &settings.network)?.into(),
            address: address.as_deref().and_then(|address| Lease::recall(address, &born.info.project)).into(),
            adopted_seat: Some(born.seat.number),
            ..Self::default()
        })
    }

    /// Adds what the journal must know of it.
    pub fn record(&self, info: SandboxInfo) -> SandboxInfo {
        let address = self.address.borrow().as_ref().map(Lease::to_string);
        SandboxInfo { network_rules: Some(self.policy.borrow().keys.clone()), address, ..info }
    }

    /// Adds what a client sees of it.
    pub fn describe(&self, mut info: SandboxInfo) -> SandboxInfo {
        info.warnings.extend_from_slice(&self.policy.borrow().warnings);
        self.record(info)
    }

    pub fn policy(&self) -> Ref<'_, Policy> {
        self.policy.borrow()
    }

    pub fn slot(&self) -> Option<Slot> {
        self.address.borrow().as_ref().map(Lease::slot)
    }

    /// Its link has failed on the sandbox's side, and is to be made again.
    pub fn note_break(&self, fault: Fault) {
        self.linked_in.set(None);
        self.note_mishap(fault.message);
    }

    pub fn has_address(&self) -> bool {
        self.address.borrow().is_some()
    }

    /// Whether the outcome of a command can depend on the router.
    fn matters(&self) -> bool {
        !self.policy.borrow().rules.allows_nothing()
    }

    fn is_linked(&self, shard: &Shard) -> bool {
        self.linked_in.get().is_some_and(|session| shard.router.is_in(session))
    }

    fn note_mishap(&self, what: String) {
        if self.matters() {
            self.mishaps.replace_with(|(count, _)| (*count + 1, what));
        }
    }
}

/// Gives a new sandbox its first rules, once it has been launched.
pub async fn start(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>, policy: Policy) -> Result<()> {
    if policy.keys.is_empty() {
        return Ok(());
    }
    sandbox.ready_or_ended().await?;
    in_turn(shard, sandbox, async |shard, sandbox| link::enforce(shard, sandbox, policy).await).await
}

/// Answers `SetNetworkRules`. It does not wake a paused sandbox.
pub async fn set_rules(shard: &Rc<Shard>, request: SetNetworkRules) -> Result<SandboxInfo> {
    let policy = Policy::new(request.rules, &shard.settings.network)?;
    let sandbox = shard.sandbox(&request.sandbox)?;
    policy.check_neighbours(sandbox.project())?;
    sandbox.until_ready(shard).await?;
    if shard.ledger.book().page(sandbox.id).is_none() {
        return Err(Fault::new(Code::Unavailable, "the sandbox is still starting"));
    }
    let change = async |shard: &Rc<Shard>, sandbox: &Sandbox| {
        link::enforce(shard, sandbox, policy).await?;
        let info = sandbox.info();
        let (rules, address) = (info.network_rules.clone().unwrap_or_default(), info.address.clone());
        shard.ledger.append(SetNetworkRules { sandbox: info.id.clone(), rules, address }).map(|()| info)
    };
    let info = in_turn(shard, &sandbox, change).await.inspect_err(|_| mend(shard, &sandbox))?;
    shard.ledger.commit().await.map(|()| info)
}

/// Comes before each command, so that none starts without the network that it should have.
pub async fn until_linked(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) -> Result<()> {
    if !sandbox.network.matters() || sandbox.network.is_linked(shard) {
        return Ok(());
    }
    sandbox.until_ready(shard).await?;
    in_turn(shard, sandbox, link::restore).await
}

/// Has the link made again, for the services that run between commands. It does not wait.
pub fn mend(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) {
    if !sandbox.network.has_address() {
        return;
    }
    let (shard, sandbox) = (shard.clone(), sandbox.clone());
    runtime::spawn(async move {
        while sandbox.ready_or_ended().await.is_ok()
            && in_turn(&shard, &sandbox, link::restore).await.is_err()
        {
            shard.timer.sleep(RETRY_PERIOD).await;
        }
    });
}

/// Journals what the router has refused the sandbox since it was last asked.
pub async fn collect(shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) {
    if sandbox.network.is_linked(shard) {
        let _ = to_its_end(shard, sandbox, link::take_report).await;
    } else if sandbox.network.has_address() {
        // This takes a report too.
        let _ = in_turn(shard, sandbox, link::restore).await;
    }
}

/// For a sandbox that has ended. Its address is free afterwards.
pub async fn remove(shard: &Rc<Shard>, sandbox: &Sandbox) {
    let _turn = sandbox.network.turn.lock().await;
    if sandbox.network.has_address()
        && let Err(fault) = Box::pin(link::detach(shard, sandbox)).await
    {
        warn!(sandbox = %sandbox.id, %fault, "cannot detach a link");
    }
    sandbox.network.address.take();
    sandbox.network.policy.borrow_mut().release();
}

/// How a sandbox's network stood when a command began.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    mishaps: u64,
    outlived_a_router: bool,
}

impl Mark {
    /// `adopted` says that the command began under an earlier engine, no sooner than that Unix time.
    pub fn note(shard: &Shard, sandbox: &Sandbox, adopted: Option<f64>) -> Self {
        let ended = || Some(shard.settings.router_ended?.duration_since(UNIX_EPOCH).ok()?.as_secs_f64());
        let outlived_a_router = adopted.is_some_and(|began| ended().is_some_and(|ended| began < ended));
        Self {
            mishaps: if adopted.is_some() { 0 } else { sandbox.network.mishaps.borrow().0 },
            outlived_a_router: outlived_a_router && sandbox.network.matters(),
        }
    }

    /// Fails if the platform has failed the network since. The router's answer is the proof that it lived
    /// until the command's end, and brings the command's refusals with it.
    pub async fn check(self, shard: &Rc<Shard>, sandbox: &Rc<Sandbox>) -> Result<()> {
        let network = &sandbox.network;
        let failure = if network.has_address() && network.matters() {
            let hear = async {
                until_linked(shard, sandbox).await?;
                to_its_end(shard, sandbox, link::take_report).await
            };
            hear.await.err()
        } else {
            collect(shard, sandbox).await;
            None
        };
        let (mishaps, last) = &*network.mishaps.borrow();
        let why = match failure {
            Some(fault) => fault.message,
            None if self.outlived_a_router => router::DIED.into(),
            None if *mishaps > self.mishaps => last.clone(),
            None => return Ok(()),
        };
        Err(Fault::new(
            Code::Unavailable,
            format!("the sandbox's network failed while the command ran: {why}"),
        ))
    }
}

async fn in_turn<T: 'static>(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    change: impl AsyncFnOnce(&Rc<Shard>, &Sandbox) -> Result<T> + 'static,
) -> Result<T> {
    let change = async |shard: &Rc<Shard>, sandbox: &Sandbox| {
        let _turn = sandbox.network.turn.lock().await;
        sandbox.unless_ended(async { Ok(()) }).await?;
        change(shard, sandbox).await
    };
    to_its_end(shard, sandbox, change).await
}

/// A request that was given up half way would leave its reply to the next.
async fn to_its_end<T: 'static>(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    work: impl AsyncFnOnce(&Rc<Shard>, &Sandbox) -> Result<T> + 'static,
) -> Result<T> {
    let (finish, finished) = oneshot::channel();
    let (shard, sandbox) = (shard.clone(), sandbox.clone());
    runtime::spawn(async move { drop(finish.send(work(&shard, &sandbox).await)) });
    finished.await.map_err(Fault::internal)?
}
