//! One sandbox, as the driver has it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_proto::message::SandboxInfo;
use dsec_sched::{Lifecycle, State};
use tokio::sync::oneshot;

use super::clock::Clock;
use super::run::Step;
use crate::backend::{Context, Instance};

#[derive(Debug)]
pub struct Sandbox {
    pub context: Rc<Context>,
    pub(super) instance: Rc<dyn Instance>,
    pub(super) clock: Rc<Clock>,
    /// Those that its agent is running, by number.
    pub(super) steps: RefCell<BTreeMap<u64, Rc<Step>>>,
    /// How many signals its callers have sent to its commands.
    pub(super) signals: Cell<u64>,
    /// Dropping it interrupts the reclaim that is under way.
    pub(super) reclaiming: RefCell<Option<oneshot::Sender<()>>>,
}

impl Sandbox {
    pub(super) fn new(context: Rc<Context>, instance: Rc<dyn Instance>) -> Rc<Self> {
        context.network.connect_to(Rc::downgrade(&instance) as _);
        let clock = Clock::new(context.clone(), instance.clone());
        Rc::new(Self {
            context,
            instance,
            clock,
            steps: RefCell::default(),
            signals: Cell::new(0),
            reclaiming: RefCell::default(),
        })
    }

    pub fn id(&self) -> SandboxId {
        self.context.about.id
    }

    pub fn info(&self) -> SandboxInfo {
        SandboxInfo {
            state: self.state_name().into(),
            running_calls: self.life(Lifecycle::calls).unwrap_or(0),
            ..self.context.network.describe(self.context.about.info())
        }
    }

    pub(super) fn time_paused(&self) -> Duration {
        self.life(|life| life.time_paused(self.context.timer().now())).unwrap_or_default()
    }

    /// Its create has succeeded, and it has not ended.
    pub fn is_alive(&self) -> bool {
        matches!(self.life(Lifecycle::state), Some(State::Running | State::Paused))
    }

    pub(super) fn is_adopting(&self) -> bool {
        self.context.state.read().get(self.id()).is_some_and(|sandbox| sandbox.is_adopting())
    }

    pub(super) fn state_name(&self) -> &'static str {
        match self.life(Lifecycle::state) {
            Some(State::Starting) => "starting",
            Some(State::Running) if self.instance.has_halted() => "halted",
            Some(State::Running) => "running",
            Some(State::Paused) => "paused",
            Some(State::Ended(_)) | None => "stopping",
        }
    }

    pub(super) fn life<T>(&self, look: impl FnOnce(&Lifecycle) -> T) -> Option<T> {
        self.context.state.read().get(self.id()).map(|sandbox| look(sandbox.life()))
    }

    /// A saved one was asked just before that.
    pub(super) async fn collect_refusals(&self) {
        if !self.instance.is_saved() {
            self.context.collect_refusals().await;
        }
    }
}
