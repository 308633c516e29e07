//! The effects of an order, from its image to the launch of its members.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use dsec_image::Image;
use dsec_linux::core_scheduling::{self, Support};
use dsec_proto::journal::Created;
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, Event, Launched, Report, RequestId};
use dsec_sched::spec::{Initial, SandboxSpec};
use futures_lite::future;
use tokio::sync::oneshot;
use tracing::debug;

use super::{Sandbox, Sandboxes};
use crate::admission::Granted;
use crate::backend::{Backend, Cancellation, Description, Diagnosis, Progress, Template};
use crate::draining::is_draining;
use crate::layers::{Held, Mark};
use crate::network::{Policy, Recalled};
use crate::state::now_unix_s;

/// What the driver knows of an order, and the state machine need not.
#[derive(Debug)]
pub struct Plan {
    pub project: String,
    pub spec: SandboxSpec,
    pub initial: Initial,
    /// Unless it is a fork.
    pub backend: Option<Rc<dyn Backend>>,
    pub timeout: Duration,
    /// From a gateway that has other nodes to try.
    pub queue_for: Option<Duration>,
    pub progress: Progress,
    /// A snapshot takes as long as its files need, so it moves this.
    pub deadline: Cell<Option<Duration>>,
    /// How its layers stood at the launch.
    mark: Cell<Option<Mark>>,
    /// Of a member that did not boot.
    pub screenshot: RefCell<Vec<u8>>,
    cancellation: Cancellation,
    /// It holds the addresses that its rules name, so that they mean the same sandboxes at the launch.
    policy: RefCell<Policy>,
    template: OnceCell<Template>,
}

impl Plan {
    pub fn new(
        project: String,
        spec: SandboxSpec,
        initial: Initial,
        timeout: Duration,
        now: Duration,
    ) -> Self {
        Self {
            project,
            spec,
            initial,
            backend: None,
            timeout,
            queue_for: None,
            progress: Cell::new("an earlier sending of it was still under way"),
            deadline: Some(now + timeout).into(),
            mark: Cell::new(None),
            screenshot: RefCell::default(),
            cancellation: Cancellation::default(),
            policy: RefCell::default(),
            template: OnceCell::new(),
        }
    }

    async fn unless_discarded<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let discarded = async {
            self.cancellation.wait().await;
            Err(Fault::new(Code::Cancelled, "the call was cancelled"))
        };
        future::or(discarded, work).await
    }

    /// A file that could not be fetched must not pass for an unknown user, or for a disk that does not boot.
    pub fn check_layers(&self) -> Result<()> {
        let layers = self.template.get().and_then(|template| template.layers.as_ref());
        layers.zip(self.mark.get()).map_or(Ok(()), |(layers, mark)| layers.check_since(mark))
    }

    /// Why `sandbox` has not booted, if that is what it is doing.
    pub async fn diagnose(&self, sandbox: &Sandbox) -> Option<Fault> {
        let Diagnosis { fault, screenshot } = sandbox.instance.diagnose(self.timeout).await?;
        self.screenshot.replace(screenshot);
        Some(self.check_layers().err().unwrap_or(fault))
    }
}

#[derive(Debug)]
pub enum Slot {
    /// Dropping it leaves the queue.
    Queued {
        _leave: oneshot::Sender<()>,
    },
    Granted(Granted),
}

impl Sandboxes {
    fn plan(&self, request: RequestId) -> Rc<Plan> {
        self.plans.borrow().get(&request).cloned().expect("it is kept until it is discarded")
    }

    pub(super) fn discard(&self, request: RequestId) {
        let plan = self.plans.borrow_mut().remove(&request);
        plan.into_iter().for_each(|plan| _ = plan.cancellation.set(()));
    }

    /// The image comes first, so that creates which wait for a slow store or registry hold no permit.
    pub(super) fn prepare(self: &Rc<Self>, request: RequestId) {
        let plan = self.plan(request);
        self.spawn(async move |all| {
            let prepare = async {
                let policy =
                    Policy::requested(plan.initial.network_rules.clone(), &plan.project, &all.env.network)?;
                plan.policy.replace(policy);
                if plan.queue_for.is_some() && is_draining() {
                    return Err(Fault::new(Code::Unavailable, "the node is draining"));
                }
                if let Some(backend) = &plan.backend {
                    let _ =
                        plan.template.set(backend.prepare(&plan.project, &plan.spec, &plan.progress).await?);
                }
                Ok(())
            };
            all.state.send(Event::Prepared(request, plan.unless_discarded(prepare).await));
        });
    }

    pub(super) fn admit(self: &Rc<Self>, request: RequestId, id: SandboxId) {
        let (plan, (leave, left)) = (self.plan(request), oneshot::channel());
        plan.progress.set("the node is at its limit of sandboxes, or short of memory");
        self.slots.borrow_mut().insert(id, Slot::Queued { _leave: leave });
        self.spawn(async move |all| {
            let granted = async {
                Some(all.env.permits.for_sandbox(&plan.project, plan.spec.cores(), plan.queue_for).await)
            };
            let Some(granted) = future::or(async { left.await.ok().and(None) }, granted).await else {
                return;
            };
            let held = granted.map(|granted| drop(all.slots.borrow_mut().insert(id, Slot::Granted(granted))));
            all.state.send(Event::Admitted(request, held.and_then(|()| all.env.disk.check_now())));
        });
    }

    pub(super) fn snapshot(self: &Rc<Self>, request: RequestId, id: SandboxId) {
        let plan = self.plan(request);
        self.spawn(async move |all| {
            let timer = all.state.timer();
            let left = plan.deadline.take().unwrap_or_default().saturating_sub(timer.now());
            let taken = all.take_snapshot(&plan, id).await;
            plan.deadline.set(Some(timer.now() + left));
            all.state.send(Event::Snapshotted(request, taken));
        });
    }

    async fn take_snapshot(&self, plan: &Plan, id: SandboxId) -> Result<()> {
        let original = self.find(&id.to_string())?;
        let exclusive = async {
            let thread = self.fork_snapshots.acquire().await.map_err(Fault::internal)?;
            Ok((thread, self.state.access(id, Access::Snapshot).await?))
        };
        let (_thread, exclusive) = plan.unless_discarded(exclusive).await?;
        // Its rules may have changed while the forks waited for their permits.
        plan.policy.replace(original.context.network.policy().copy(&self.env.network)?);
        let template = original.instance.snapshot(exclusive, plan.cancellation.clone()).await?;
        plan.template.set(template).map_err(|_| Fault::internal("a fork has one snapshot"))
    }

    pub(super) fn launch(self: &Rc<Self>, request: RequestId, id: SandboxId) {
        let plan = self.plan(request);
        plan.progress.set("the node is busy starting sandboxes");
        let sandbox = match self.instantiate(&plan, id) {
            Ok(sandbox) => sandbox,
            Err(fault) => return self.state.report(id, Report::Launched(Err(fault))),
        };
        debug!(sandbox = %id, image = plan.spec.image, "launching");
        self.spawn(async move |all| {
            all.state.report(id, Report::Launched(all.start_up(&plan, &sandbox).await))
        });
        self.carry(id);
    }

    fn instantiate(&self, plan: &Plan, id: SandboxId) -> Result<Rc<Sandbox>> {
        let slots = self.slots.borrow();
        let (Some(template), Some(Slot::Granted(granted))) = (plan.template.get(), slots.get(&id)) else {
            unreachable!("a launch comes after the template and the permit");
        };
        let about = Description {
            id,
            name: id.to_string(),
            project: plan.project.clone(),
            created_unix_s: now_unix_s(),
            spec: SandboxSpec { image: template.image.name.clone(), ..plan.spec.clone() },
            permit: granted.permit.clone(),
            image: with_defaults(template.image.clone(), &plan.initial),
            is_emulated: template.is_emulated,
            warnings: warnings(&plan.spec),
        };
        let sandbox = self.add(about, Recalled::default(), &template.instantiate)?;
        template.layers.iter().for_each(|layers| _ = sandbox.context.layers.set(layers.clone()));
        Ok(sandbox)
    }

    async fn start_up(&self, plan: &Plan, sandbox: &Rc<Sandbox>) -> Result<Box<Launched>> {
        let (context, instance) = (&sandbox.context, &sandbox.instance);
        plan.mark.update(|mark| mark.or(context.layers().map(Held::mark)));
        let policy = plan.policy.borrow().copy(&self.env.network)?;
        let launched = match instance.launch(policy, &plan.progress).await {
            Err(fault) if fault.code == Code::SandboxLost => {
                Err(plan.diagnose(sandbox).await.unwrap_or(fault))
            }
            launched => launched,
        };
        let inherited = plan.check_layers().and(launched)?;
        self.listen_for_worker(sandbox)?;
        plan.progress.set("the node's journal was slow");
        let record = Created {
            info: context.network.record(context.about.info()).into(),
            permit: context.about.permit.clone().into(),
            image: serde_json::to_string(&context.about.image).map_err(Fault::internal)?,
            lazy_cache: if context.layers().is_some_and(Held::is_lazy) { self.env.cache_id } else { 0 },
            ..Created::default()
        };
        Ok(Launched { record, inherited }.into())
    }
}

/// The image with the defaults of the sandbox's commands: the request's over its own.
fn with_defaults(mut image: Image, Initial { env, workdir, user, .. }: &Initial) -> Image {
    let config = &mut image.config;
    let given: HashSet<_> = env.iter().map(|pair| pair.name.as_str()).collect();
    config.env.retain(|variable| variable.split_once('=').is_some_and(|(name, _)| !given.contains(name)));
    config.env.extend(env.iter().map(|pair| format!("{}={}", pair.name, pair.value)));
    config.workdir = workdir.clone().or(config.workdir.take());
    config.user = user.clone().or(config.user.take());
    image
}

fn warnings(spec: &SandboxSpec) -> Vec<String> {
    let cores = "latency_sensitive: this kernel has no core scheduling, so other work may run on the second hardware thread of the sandbox's cores";
    let shares_cores = spec.latency_sensitive && core_scheduling::support() == Support::Absent;
    shares_cores.then(|| cores.into()).into_iter().collect()
}
