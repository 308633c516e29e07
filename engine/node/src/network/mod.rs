//! Sandboxes' network rules, and the links to the [router](dsec_network) that enforce them.
//!
//! ```text
//!             its first rules            the router dies, or the engine
//! no address ────────────────▶ linked ─────────────────────────────────▶ unlinked
//!                                ▲──────── a router is told of it again ────┘
//! ```
//!
//! The router is told first and the journal second, and after a crash between the two the journal decides.
//! A sandbox's changes run one at a time, and each to its end whatever becomes of its caller.

mod address;
mod link;
mod policy;
mod router;

use std::cell::{Cell, Ref, RefCell};
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use dsec_journal::History;
use dsec_network::addresses::Slot;
use dsec_proto::message::{SandboxInfo, SetNetworkRules};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::Event;
use tokio::sync::Mutex;
use tracing::warn;

use crate::config::network::Config;
use crate::runtime;
use crate::state::State;
use address::Lease;

pub use policy::Policy;
pub use router::{Router, RouterProcess};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// The sandbox's end of its link.
#[async_trait(?Send)]
pub trait Port {
    /// A pidfd of a process in the network namespace that the link is to end in. With none, it ends in a tap.
    async fn namespace(&self) -> Result<Option<OwnedFd>>;

    /// Takes the tap of a link that the router has made.
    async fn plug_in(&self, _slot: Slot) -> Result<()> {
        Ok(())
    }
}

/// A sandbox's part. Without rules it holds nothing, and no function here waits.
#[derive(Debug)]
pub struct Network {
    id: SandboxId,
    project: String,
    router: Rc<Router>,
    state: State,
    port: RefCell<Option<Weak<dyn Port>>>,
    changing: Mutex<()>,
    policy: RefCell<Policy>,
    /// From its first rules until its removal.
    address: RefCell<Option<Lease>>,
    /// The session in which the router last took its link.
    linked_in: Cell<Option<u64>>,
    /// How often the platform has failed a network that allowed something, and what happened last.
    failures: RefCell<(u64, String)>,
    /// The router's own count for this link, as last reported.
    router_faults: Cell<u64>,
}

/// A sandbox's rules and address, as the journal has them.
#[derive(Debug, Default)]
pub struct Recalled {
    policy: Policy,
    address: Option<Lease>,
}

impl Recalled {
    /// This comes before any create, which might take its addresses.
    pub fn from(history: &History, config: &Config) -> Result<Self> {
        let info = history.created().info;
        let (keys, address) = match history.network_rules() {
            Some(latest) => (latest.rules, latest.address),
            None => (info.network_rules.unwrap_or_default(), info.address),
        };
        Ok(Self {
            policy: Policy::new(keys, config)?,
            address: address.as_deref().and_then(|address| Lease::recall(address, &info.project)),
        })
    }

    pub fn slot(&self) -> Option<Slot> {
        self.address.as_ref().map(Lease::slot)
    }
}

impl Network {
    pub fn new(
        id: SandboxId,
        project: String,
        router: Rc<Router>,
        state: State,
        recalled: Recalled,
    ) -> Rc<Self> {
        Rc::new(Self {
            id,
            project,
            router,
            state,
            port: RefCell::default(),
            changing: Mutex::new(()),
            policy: recalled.policy.into(),
            address: recalled.address.into(),
            linked_in: Cell::new(None),
            failures: RefCell::default(),
            router_faults: Cell::new(0),
        })
    }

    pub fn connect_to(&self, port: Weak<dyn Port>) {
        self.port.replace(Some(port));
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

    pub fn has_address(&self) -> bool {
        self.address.borrow().is_some()
    }

    /// Whether a command would start without the network that it should have.
    pub fn is_down(&self) -> bool {
        self.matters() && !self.is_linked()
    }

    /// Its link has failed on the sandbox's side, and is to be made again.
    pub fn note_break(&self, fault: Fault) {
        self.linked_in.set(None);
        self.note_failure(fault.message);
    }

    /// Gives a new sandbox its first rules, once it has been launched.
    pub async fn start(self: &Rc<Self>, policy: Policy) -> Result<()> {
        if policy.keys.is_empty() && !self.has_address() {
            return Ok(());
        }
        self.change(async |network| network.enforce(policy).await).await
    }

    /// For a rollback. It keeps its address, and [`Self::start`] gives that a new link.
    pub async fn unplug(self: &Rc<Self>) -> Result<()> {
        if !self.has_address() {
            return Ok(());
        }
        self.change(async |network| network.detach().await.inspect(|()| network.linked_in.set(None))).await
    }

    /// It does not wake a paused sandbox.
    pub async fn set_rules(self: &Rc<Self>, policy: Policy) -> Result<()> {
        let change = async |network: &Self| {
            network.enforce(policy).await?;
            let SandboxInfo { network_rules, address, .. } = network.record(SandboxInfo::default());
            let (sandbox, rules) = (network.id.to_string(), network_rules.unwrap_or_default());
            network.state.send(Event::Record(SetNetworkRules { sandbox, rules, address }.into()));
            Ok(())
        };
        self.change(change).await.inspect_err(|_| self.mend())?;
        self.state.commit().await
    }

    pub async fn until_linked(self: &Rc<Self>) -> Result<()> {
        if self.is_down() { self.change(Self::restore).await } else { Ok(()) }
    }

    /// Has the link made again, for the services that run between commands. It does not wait.
    pub fn mend(self: &Rc<Self>) {
        if !self.has_address() {
            return;
        }
        let network = self.clone();
        runtime::spawn(async move {
            while network.change(Self::restore).await.is_err() && network.check_alive().is_ok() {
                network.state.timer().sleep(RETRY_PERIOD).await;
            }
        });
    }

    /// Journals what the router has refused the sandbox since it was last asked.
    pub async fn collect(self: &Rc<Self>) {
        if self.is_linked() {
            let _ = self.to_its_end(Self::take_report).await;
        } else if self.has_address() {
            // This takes a report too.
            let _ = self.change(Self::restore).await;
        }
    }

    /// For a sandbox that has ended. Its address is free afterwards.
    pub async fn remove(&self) {
        let _changing = self.changing.lock().await;
        if self.has_address()
            && let Err(fault) = Box::pin(self.detach()).await
        {
            warn!(sandbox = %self.id, %fault, "cannot detach a link");
        }
        self.address.take();
        self.policy.borrow_mut().release();
    }

    /// `adopted` says that the command began under an earlier engine, no sooner than that Unix time.
    pub fn mark(&self, adopted: Option<f64>) -> Mark {
        let ended = || Some(self.router.process.last_ended?.duration_since(UNIX_EPOCH).ok()?.as_secs_f64());
        let outlived_a_router = adopted.is_some_and(|began| ended().is_some_and(|ended| began < ended));
        Mark {
            failures: if adopted.is_some() { 0 } else { self.failures.borrow().0 },
            outlived_a_router: outlived_a_router && self.matters(),
        }
    }

    /// Fails if the platform has failed the network since `mark`. The router's answer is the proof that it lived
    /// until the command's end, and brings the command's refusals with it.
    pub async fn check_since(self: &Rc<Self>, mark: Mark) -> Result<()> {
        let failure = if self.has_address() && self.matters() {
            let hear = async {
                self.until_linked().await?;
                self.to_its_end(Self::take_report).await
            };
            hear.await.err()
        } else {
            self.collect().await;
            None
        };
        let (failures, last) = &*self.failures.borrow();
        let why = match failure {
            Some(fault) => fault.message,
            None if mark.outlived_a_router => router::DIED.into(),
            None if *failures > mark.failures => last.clone(),
            None => return Ok(()),
        };
        Err(Fault::new(
            Code::Unavailable,
            format!("the sandbox's network failed while the command ran: {why}"),
        ))
    }

    /// Whether the outcome of a command can depend on the router.
    fn matters(&self) -> bool {
        !self.policy.borrow().rules.allows_nothing()
    }

    fn is_linked(&self) -> bool {
        self.linked_in.get().is_some_and(|session| self.router.is_in(session))
    }

    fn note_failure(&self, what: String) {
        if self.matters() {
            self.failures.replace_with(|(count, _)| (*count + 1, what));
        }
    }

    fn check_alive(&self) -> Result<()> {
        let machine = self.state.read();
        let is_alive = machine.get(self.id).is_some_and(|sandbox| sandbox.end_reason().is_none());
        if is_alive { Ok(()) } else { Err(machine.end_reason(self.id)) }
    }

    fn port(&self) -> Result<Rc<dyn Port>> {
        self.port
            .borrow()
            .as_ref()
            .and_then(Weak::upgrade)
            .ok_or_else(|| self.state.read().end_reason(self.id))
    }

    async fn change(self: &Rc<Self>, change: impl AsyncFnOnce(&Self) -> Result<()> + 'static) -> Result<()> {
        let change = async |network: &Self| {
            let _changing = network.changing.lock().await;
            network.check_alive()?;
            change(network).await
        };
        self.to_its_end(change).await
    }

    /// A request that was given up half way would leave its reply to the next.
    async fn to_its_end(
        self: &Rc<Self>,
        work: impl AsyncFnOnce(&Self) -> Result<()> + 'static,
    ) -> Result<()> {
        let network = self.clone();
        runtime::to_its_end(async move { work(&network).await }).await
    }
}

/// How a sandbox's network stood when a command began.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    failures: u64,
    outlived_a_router: bool,
}
