//! What the driver knows of an order, and the state machine need not.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::journal::{self, Created};
use dsec_proto::message::{Group, Mark, Service};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::group;
use dsec_sched::spec::{Initial, SandboxSpec};
use futures_lite::future;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;

use super::Sandbox;
use crate::backend::{Backend, Cancellation, Diagnosis, Progress, Template};
use crate::gpus::Lease;
use crate::images::uses::{InUse, images_of};
use crate::layers;
use crate::network::Policy;

#[derive(Debug)]
pub struct Plan {
    pub project: String,
    /// The operator may have any image pulled.
    pub is_operators: bool,
    /// One sandbox, or else a group's infra container and then its services.
    pub parts: Vec<Part>,
    /// A create makes them once, and a fork as often as it is asked to.
    pub copies: Vec<Vec<Member>>,
    /// The number of each member's copy, and of its part.
    pub(super) places: FxHashMap<SandboxId, (usize, usize)>,
    /// If it starts from images.
    pub backend: Option<Rc<dyn Backend>>,
    /// It starts from a checkpoint, with the processes that were running then.
    pub is_restore: bool,
    /// What its members' trajectories begin with.
    pub origin: Option<Mark>,
    pub timeout: Duration,
    /// From a gateway that has other nodes to try.
    pub queue_for: Option<Duration>,
    pub progress: Progress,
    /// A snapshot takes as long as its files need, so it moves this.
    pub deadline: Cell<Option<Duration>>,
    /// Of a member that did not boot.
    pub screenshot: RefCell<Vec<u8>>,
    pub cancellation: Cancellation,
    /// One for each copy, until that has its permit.
    pub(super) gpus: RefCell<Vec<Lease>>,
    /// So that none expires while the order waits.
    pub(super) _images: InUse,
}

#[derive(Debug)]
pub struct Part {
    pub spec: SandboxSpec,
    pub initial: Initial,
    /// It holds the addresses that its rules name, so that they mean the same sandboxes at the launch.
    pub policy: RefCell<Policy>,
    pub template: OnceCell<Template>,
    /// How its layers stood at the launch.
    pub mark: Cell<Option<layers::Mark>>,
    /// Of a fork whose original's main process had ended.
    pub main_exit_code: Cell<Option<i32>>,
    /// The sandbox that it is a copy of.
    pub parent: OnceCell<String>,
    /// All that its last node had of one that moves.
    pub arrival: Option<(Created, Vec<journal::Body>)>,
}

/// One sandbox of the order, and how far it has come. If one fails, all end, so nobody waits for ever.
#[derive(Debug)]
pub struct Member {
    pub id: SandboxId,
    pub launched: SetOnce<()>,
    pub started: SetOnce<()>,
    /// It is healthy, or has completed, if it is one to do either.
    pub ready: SetOnce<()>,
}

impl Part {
    pub fn new((spec, initial): (SandboxSpec, Initial)) -> Self {
        let (policy, template, mark, main_exit_code, parent, arrival) = Default::default();
        Self { spec, initial, policy, template, mark, main_exit_code, parent, arrival }
    }
}

impl Plan {
    /// Each of `ids` has one for each part.
    pub fn new(
        project: String,
        parts: Vec<Part>,
        ids: &[Vec<SandboxId>],
        timeout: Duration,
        now: Duration,
    ) -> Self {
        let member = |id: &SandboxId| Member {
            id: *id,
            launched: SetOnce::new(),
            started: SetOnce::new(),
            ready: SetOnce::new(),
        };
        let places = ids
            .iter()
            .enumerate()
            .flat_map(|(copy, ids)| (0..).zip(ids).map(move |(part, id)| (*id, (copy, part))));
        Self {
            _images: InUse::wanted(&project, parts.iter().flat_map(|part| images_of(&part.spec))),
            project,
            is_operators: false,
            parts,
            copies: ids.iter().map(|ids| ids.iter().map(member).collect()).collect(),
            places: places.collect(),
            backend: None,
            is_restore: false,
            origin: None,
            timeout,
            queue_for: None,
            progress: Cell::new("an earlier sending of it was still under way"),
            deadline: Some(now + timeout).into(),
            screenshot: RefCell::default(),
            gpus: RefCell::default(),
            cancellation: Cancellation::default(),
        }
    }

    /// The copy that it is in, and the number of its part.
    pub fn place(&self, id: SandboxId) -> (&[Member], usize) {
        let (copy, part) = self.places[&id];
        (&self.copies[copy], part)
    }

    pub fn part(&self, id: SandboxId) -> &Part {
        &self.parts[self.place(id).1]
    }

    pub fn layout(&self) -> Option<&Group> {
        self.parts[0].spec.layout.as_deref()
    }

    pub fn service(&self, part: usize) -> Option<&Service> {
        self.layout()?.services.get(part.checked_sub(1)?)
    }

    /// Has a fault name the service that it is about, if it is about one.
    pub fn about(&self, part: usize, fault: Fault) -> Fault {
        self.service(part).into_iter().fold(fault, |fault, service| group::about(service, fault))
    }

    pub async fn unless_discarded<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let discarded = async {
            self.cancellation.wait().await;
            Err(Fault::new(Code::Cancelled, "the call was cancelled"))
        };
        future::or(discarded, work).await
    }

    /// A file that could not be fetched must not pass for an unknown user, or for a disk that does not boot.
    pub fn check_layers(&self) -> Result<()> {
        self.parts.iter().try_for_each(|part| {
            let layers = part.template.get().and_then(|template| template.layers.as_ref());
            layers.zip(part.mark.get()).map_or(Ok(()), |(layers, mark)| layers.check_since(mark))
        })
    }

    /// Why `sandbox` has not booted, if that is what it is doing.
    pub async fn diagnose(&self, sandbox: &Sandbox) -> Option<Fault> {
        let Diagnosis { fault, screenshot } = sandbox.instance.diagnose(self.timeout).await?;
        self.screenshot.replace(screenshot);
        Some(self.check_layers().err().unwrap_or(fault))
    }
}
