//! One sandbox, as the driver has it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::SandboxId;
use dsec_proto::message::{ChangedFiles, SandboxInfo};
use dsec_sched::{Lifecycle, State};
use tokio::sync::oneshot;

use super::clock::Clock;
use super::interaction::Interaction;
use super::members::Members;
use super::run::Step;
use crate::backend::{Context, Instance};
use crate::images::uses::{InUse, images_of};

#[derive(Debug)]
pub struct Sandbox {
    pub context: Rc<Context>,
    pub(super) instance: Rc<dyn Instance>,
    pub(super) clock: Rc<Clock>,
    pub(super) group: Option<Rc<Members>>,
    /// Once that is known.
    pub(super) main_exit_code: Cell<Option<i32>>,
    /// A main process of it or of its group has had its stop signal, so what a command finds is no result.
    pub(super) is_winding_down: Cell<bool>,
    /// Those that its agent is running, by number.
    pub(super) steps: RefCell<BTreeMap<u64, Rc<Step>>>,
    /// With the numbers of their sessions. The last to be called is last.
    pub(super) interactions: RefCell<VecDeque<(u64, Interaction)>>,
    /// How many signals its callers have sent to its commands.
    pub(super) signals: Cell<u64>,
    /// What its guest had changed when it was last about to be frozen or stopped.
    pub(super) last_changes: RefCell<Option<Box<ChangedFiles>>>,
    /// Dropping it interrupts the reclaim that is under way.
    pub(super) reclaiming: RefCell<Option<oneshot::Sender<()>>>,
    _images: InUse,
}

impl Sandbox {
    pub(super) fn new(
        context: Rc<Context>,
        instance: Rc<dyn Instance>,
        group: Option<Rc<Members>>,
    ) -> Rc<Self> {
        context.network.connect_to(Rc::downgrade(&instance) as _);
        let clock = Clock::new(context.clone(), instance.clone(), group.clone());
        let (main_exit_code, is_winding_down, steps, interactions, signals, last_changes, reclaiming) =
            Default::default();
        let sandbox = Rc::new(Self {
            _images: InUse::found(&context.about.project, images_of(&context.about.spec)),
            context,
            instance,
            clock,
            group,
            main_exit_code,
            is_winding_down,
            steps,
            interactions,
            signals,
            last_changes,
            reclaiming,
        });
        sandbox.group.iter().for_each(|group| group.add(&sandbox));
        sandbox
    }

    /// It stands for a group, and is no sandbox to its users.
    pub fn is_infra(&self) -> bool {
        self.context.about.spec.layout.is_some()
    }

    /// The others of its group.
    pub(super) fn peers(&self) -> Vec<Rc<Self>> {
        self.group.iter().flat_map(|group| group.all()).filter(|member| member.id() != self.id()).collect()
    }

    /// Itself and those.
    pub(super) fn with_peers(self: &Rc<Self>) -> Vec<Rc<Self>> {
        self.group.as_ref().map_or_else(|| vec![self.clone()], |group| group.all())
    }

    pub fn id(&self) -> SandboxId {
        self.context.about.id
    }

    pub fn info(&self) -> SandboxInfo {
        let (annotations, deadline) = match self.context.state.index().history(self.id()) {
            Some(history) => (history.annotations(), history.deadline()),
            None => (None, None),
        };
        SandboxInfo {
            annotations,
            deadline_unix_s: deadline.and_then(|deadline| deadline.unix_s),
            state: self.state_name().into(),
            main_exit_code: self.main_exit_code.get(),
            running_calls: self.life(Lifecycle::calls).unwrap_or(0),
            ..self.context.network.describe(self.context.about.info())
        }
    }

    /// What a checkpoint keeps of it.
    pub(super) fn saved_info(&self) -> SandboxInfo {
        self.context
            .network
            .record(SandboxInfo { main_exit_code: self.main_exit_code.get(), ..self.context.about.info() })
    }

    pub fn disk_used_bytes(&self) -> Option<u64> {
        self.instance.disk_used_bytes()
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
            Some(State::Running)
                if self.context.state.read().get(self.id()).is_some_and(|it| it.is_leaving()) =>
            {
                "moving"
            }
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
