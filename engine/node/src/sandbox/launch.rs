//! The effects of an order, from its image to the launch of its members.

use std::collections::HashSet;
use std::rc::Rc;

use dsec_image::Image;
use dsec_linux::core_scheduling::{self, Support};
use dsec_proto::journal::Created;
use dsec_proto::message::{Exec, MainProcess, Mark};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::main_process;
use dsec_sched::sandbox::{Event, Launched, Report, RequestId};
use dsec_sched::spec::{Initial, SandboxSpec};
use futures_lite::future;
use futures_util::future::try_join_all;
use tokio::sync::oneshot;
use tracing::debug;

use super::plan::{Part, Plan};
use super::{Sandbox, Sandboxes};
use crate::admission::{Granted, NO_GPUS, NO_PERMIT};
use crate::backend::Description;
use crate::draining::is_draining;
use crate::images::Requester;
use crate::images::config_to_wire;
use crate::layers::Held;
use crate::network::{Policy, Recalled};
use crate::state::now_unix_s;

#[derive(Debug)]
pub enum Slot {
    /// Dropping it leaves the queue.
    Queued {
        _leave: oneshot::Sender<()>,
    },
    Granted(Granted),
}

impl Sandboxes {
    pub(super) fn plan(&self, request: RequestId) -> Rc<Plan> {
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
                for Part { initial, policy, .. } in &plan.parts {
                    policy.replace(Policy::requested(
                        initial.network_rules.clone(),
                        &plan.project,
                        &all.env.network,
                    )?);
                }
                if plan.queue_for.is_some() && is_draining() {
                    return Err(Fault::new(Code::Unavailable, "the node is draining"));
                }
                let Some(backend) = &plan.backend else { return Ok(()) };
                let requester = Requester { project: &plan.project, is_operator: plan.is_operators };
                let fetch = async |(number, part): (usize, &Part)| {
                    let template = backend.prepare(requester, &part.spec, &plan.progress).await;
                    template
                        .map(|template| _ = part.template.set(template))
                        .map_err(|fault| plan.about(number, fault))
                };
                try_join_all(plan.parts.iter().enumerate().map(fetch)).await.map(drop)
            };
            let prepare = async {
                prepare.await?;
                if let gpus @ 1.. = plan.parts[0].spec.gpus {
                    plan.progress.set(NO_GPUS);
                    let wish = (gpus, plan.copies.len().try_into().map_err(Fault::internal)?);
                    plan.gpus.replace(
                        Box::pin(all.env.permits.gpus_for(&plan.project, wish, plan.queue_for)).await?,
                    );
                }
                Ok(())
            };
            all.state.send(Event::Prepared(request, plan.unless_discarded(prepare).await));
        });
    }

    pub(super) fn admit(self: &Rc<Self>, request: RequestId, id: SandboxId) {
        let (plan, (leave, left)) = (self.plan(request), oneshot::channel());
        plan.progress.set(NO_PERMIT);
        self.slots.borrow_mut().insert(id, Slot::Queued { _leave: leave });
        self.spawn(async move |all| {
            let (spec, gpus) = (&plan.part(id).spec, plan.gpus.borrow_mut().pop());
            let granted =
                async { Some(all.env.permits.for_sandbox(&plan.project, spec, plan.queue_for, gpus).await) };
            let Some(granted) = future::or(async { left.await.ok().and(None) }, granted).await else {
                return;
            };
            let held = granted.map(|granted| drop(all.slots.borrow_mut().insert(id, Slot::Granted(granted))));
            all.state.send(Event::Admitted(request, held.and_then(|()| all.env.disk.check_now())));
        });
    }

    pub(super) fn launch(self: &Rc<Self>, request: RequestId, id: SandboxId) {
        let plan = self.plan(request);
        plan.progress.set("the node is busy starting sandboxes");
        let sandbox = match self.instantiate(&plan, id) {
            Ok(sandbox) => sandbox,
            Err(fault) => {
                return self.state.report(id, Report::Launched(Err(plan.about(plan.place(id).1, fault))));
            }
        };
        debug!(sandbox = %id, image = plan.part(id).spec.image, "launching");
        self.spawn(async move |all| {
            all.state.report(id, Report::Launched(all.launch_and_record(&plan, &sandbox).await))
        });
        self.carry(id);
    }

    fn instantiate(&self, plan: &Plan, id: SandboxId) -> Result<Rc<Sandbox>> {
        let (slots, (copy, number)) = (self.slots.borrow(), plan.place(id));
        let part = &plan.parts[number];
        let (Some(template), Some(Slot::Granted(granted))) = (part.template.get(), slots.get(&id)) else {
            unreachable!("a launch comes after the template and the permit");
        };
        let group = plan.layout().map(|_| copy[0].id);
        let mut spec = SandboxSpec { image: template.image.name.clone(), group, ..part.spec.clone() };
        let services = spec.layout.iter_mut().flat_map(|layout| &mut layout.services);
        services.zip(&copy[1..]).for_each(|(service, member)| service.sandbox = Some(member.id.to_string()));
        // A fork's is its original's, whatever its image says.
        if plan.backend.is_some() && spec.boot.is_none() {
            spec.main = main_of(spec.main, &template.image)?;
        }
        let about = Description {
            id,
            name: id.to_string(),
            project: plan.project.clone(),
            created_unix_s: part
                .arrival
                .as_ref()
                .map_or_else(now_unix_s, |(created, _)| created.info.created_unix_s),
            parent: match &part.arrival {
                Some((created, _)) => created.info.parent.clone(),
                None => part.parent.get().cloned(),
            },
            warnings: warnings(&spec),
            spec,
            permit: granted.permit.clone(),
            image: with_defaults(template.image.clone(), &part.initial),
            is_emulated: template.is_emulated,
        };
        let sandbox = self.add(about, Recalled::default(), &template.instantiate)?;
        sandbox.inherit(part);
        Ok(sandbox)
    }

    pub(super) async fn launch_and_record(
        &self,
        plan: &Plan,
        sandbox: &Rc<Sandbox>,
    ) -> Result<Box<Launched>> {
        let (context, part) = (&sandbox.context, plan.part(sandbox.id()));
        part.mark.update(|mark| mark.or(context.layers().map(Held::mark)));
        let policy = part.policy.borrow().copy(&self.env.network)?;
        let launched = match &sandbox.group {
            Some(_) => Box::pin(self.start_member(plan, sandbox, policy)).await,
            None => self.start_alone(plan, sandbox, policy).await,
        };
        let inherited = plan.check_layers().and(launched)?;
        plan.progress.set("the node's journal was slow");
        let origin = plan.origin.clone().map(|origin| Mark { parent: part.parent.get().cloned(), ..origin });
        let origin = origin.map(|origin| self.state.read().marked(sandbox.id(), origin).into());
        let (earlier, history) =
            part.arrival.clone().unwrap_or_else(|| (Created::default(), origin.into_iter().collect()));
        let record = Created {
            info: sandbox.saved_info().into(),
            permit: context.about.permit.clone().into(),
            image: serde_json::to_string(&context.about.image).map_err(Fault::internal)?,
            lazy_cache: if context.layers().is_some_and(Held::is_lazy) { self.env.cache_id } else { 0 },
            ..earlier
        };
        Ok(Launched { record, inherited, history }.into())
    }

    /// Gives the commands that run on from the original of a fork.
    async fn start_alone(&self, plan: &Plan, sandbox: &Rc<Sandbox>, policy: Policy) -> Result<Vec<Exec>> {
        let inherited = match sandbox.instance.launch(policy, &plan.progress).await {
            Err(fault) if fault.code == Code::SandboxLost => {
                Err(plan.diagnose(sandbox).await.unwrap_or(fault))
            }
            // What keeps a fork from starting, such as a file in place of a mount's target, was done in the original.
            Err(fault)
                if plan.backend.is_none()
                    && matches!(fault.code, Code::UnknownUser | Code::InvalidArgument) =>
            {
                Err(fault.by_workload())
            }
            launched => launched,
        }?;
        if plan.is_restore {
            return sandbox.instance.thaw().await.map(|()| inherited);
        }
        self.listen_for_worker(sandbox)?;
        if sandbox.context.about.spec.main.is_some() {
            plan.progress.set("its main process was still starting");
            Box::pin(sandbox.start_main()).await?;
        }
        Ok(inherited)
    }
}

impl Sandbox {
    pub(super) fn inherit(&self, part: &Part) {
        self.main_exit_code.set(part.main_exit_code.get());
        let layers = part.template.get().and_then(|template| template.layers.clone());
        layers.into_iter().for_each(|layers| _ = self.context.layers.set(layers));
    }
}

fn main_of(asked: Option<Box<MainProcess>>, image: &Image) -> Result<Option<Box<MainProcess>>> {
    if asked.is_none() && image.config.entrypoint.is_none() {
        return Ok(None);
    }
    Ok(main_process::resolve(*asked.unwrap_or_default(), config_to_wire(image.config.clone()))?.map(Box::new))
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
