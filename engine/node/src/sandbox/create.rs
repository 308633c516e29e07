//! `Create` and `Fork` calls.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::{MAX_FORKS, within};
use dsec_proto::message::{Backend, Create, Done, Fork, Mark, MarkKind, Pair, Stream};
use dsec_proto::{Call, Code, Fault, Result, SandboxId, project};
use dsec_sched::sandbox::{Lifetimes, Order, Reply, Request, Source};
use dsec_sched::spec::{Initial, SandboxSpec, create_digest};
use dsec_sched::{group, keys};

use super::Sandboxes;
use super::plan::{Part, Plan};
use crate::gpus::gpu_state_is_unsaved;
use crate::images::Requester;
use crate::state::{Pending, unexpected};

/// Where a worker finds its socket.
const WORKER_ENDPOINT: &str = "unix:///dev/node/dsec.sock";

/// How often a fork's caller looks at its deadline, while a snapshot holds that up.
const SNAPSHOT_PERIOD: Duration = Duration::from_millis(250);

impl Sandboxes {
    pub(super) async fn create(self: &Rc<Self>, call: &Call, mut request: Create) -> Result<Done> {
        let backend = self.backend(request.backend)?;
        backend.check(&request)?;
        let (key, timeout) = (request.key.clone().zip(create_digest(&request)), request.timeout()?);
        let attempt = request.attempt.take().filter(|_| key.is_none());
        let queue_for = request.queue_for(timeout);
        if request.worker {
            request.env.push(Pair::new("DSEC_ENDPOINT", WORKER_ENDPOINT));
        }
        let project = project::of(call).to_owned();
        let parts = self.parts_of(request)?;
        let ids = [self.new_ids(parts.len(), key.as_ref().map(|(key, _)| key.as_str()))?];
        let order = Order {
            project: project.clone(),
            source: Source::Image(lifetimes_of(&parts[0].spec)),
            members: vec![(ids[0][0], attempt)],
            services: services_of(&ids),
            key,
        };
        let mut plan = Plan::new(project, parts, &ids, timeout, self.state.timer().now());
        (plan.backend, plan.queue_for) = (Some(backend), queue_for);
        plan.is_operators = Requester::of(call).is_operator;
        self.order(call, order, plan, "no sandbox within the timeout").await
    }

    fn parts_of(&self, mut request: Create) -> Result<Vec<Part>> {
        let services = group::take_services(&mut request)?;
        let part = |request, name| {
            SandboxSpec::new(request, name, self.env.defaults, self.env.scratch_bytes).map(Part::new)
        };
        let head = part(request, None)?;
        let described = head.spec.layout.iter().flat_map(|layout| &layout.services);
        let services = described.zip(services).map(|(service, mut options)| {
            options.system.get_or_insert_default();
            part(options, Some(service.name.clone())).map_err(|fault| group::about(service, fault))
        });
        let services = services.collect::<Result<Vec<_>>>()?;
        Ok([head].into_iter().chain(services).collect())
    }

    pub(super) async fn fork(self: &Rc<Self>, call: &Call, request: Fork) -> Result<Done> {
        let timeout = within("count", request.count as usize, 1..=MAX_FORKS).and(request.timeout())?;
        // A repeat may find its copies although the original has ended.
        let recall = |id: &str| {
            id.parse().and_then(|id| self.recall(Some(id)).map_err(|_| self.state.read().end_reason(id)))
        };
        let info = recall(&request.sandbox)?;
        if let (Some(group), Some(_)) = (&info.group, &info.service) {
            return Err(Fault::invalid(format!("a service is forked with its group, which is {group}")));
        }
        if info.system.as_ref().is_some_and(|system| system.has_outside_mounts()) {
            return Err(Fault::invalid("a sandbox that mounts files of others cannot be forked"));
        }
        if info.gpus > 0 {
            request.processes.then(gpu_state_is_unsaved).map_or(Ok(()), Err)?;
            let explain =
                |fault: Fault| Fault { message: format!("with its copies it needs {fault}"), ..fault };
            self.env.permits.gpus.check_count(info.gpus * (request.count + 1)).map_err(explain)?;
        }
        let part = |info| Ok(Part::new((SandboxSpec::described_by(info)?.for_fork(), Initial::default())));
        let services =
            info.services().iter().map(|service| recall(service.sandbox.as_deref().unwrap_or_default()));
        let parts = [Ok(info.clone())]
            .into_iter()
            .chain(services)
            .map(|info| part(info?))
            .collect::<Result<Vec<_>>>()?;
        let ids = (0..request.count).map(|_| self.new_ids(parts.len(), None)).collect::<Result<Vec<_>>>()?;
        let order = Order {
            project: info.project.clone(),
            source: Source::Fork(request.sandbox.parse()?),
            members: (0..).zip(&ids).map(|(index, ids)| (ids[0], request.attempt_of_copy(index))).collect(),
            services: services_of(&ids),
            key: None,
        };
        // A microVM's snapshot has its processes in any case.
        let is_restore = request.processes && parts[0].spec.backend != Backend::MicroVm;
        let origin = Some(Mark { kind: MarkKind::Fork, ..Mark::default() });
        let plan = Plan {
            is_restore,
            origin,
            ..Plan::new(info.project, parts, &ids, timeout, self.state.timer().now())
        };
        self.order(call, order, plan, "no forks within the timeout").await
    }

    /// All of one shard.
    pub(super) fn new_ids(&self, count: usize, key: Option<&str>) -> Result<Vec<SandboxId>> {
        (0..count).map(|_| self.new_id(key)).collect()
    }

    fn new_id(&self, key: Option<&str>) -> Result<SandboxId> {
        let mut random = [0; 10];
        getrandom::fill(&mut random).map_err(Fault::internal)?;
        Ok(SandboxId::new(random, self.env.node_id, key.map_or(self.env.shard, keys::home)))
    }

    /// For an order that no client confirms.
    pub(super) async fn make(&self, order: Order, plan: Plan, late: &str) -> Result<Vec<SandboxId>> {
        let (plan, pending) = (Rc::new(plan), self.state.open(Request::Create(order.into())));
        self.plans.borrow_mut().insert(pending.id, plan.clone());
        let outcome = self.until_made(&pending, &plan, late).await;
        pending.close(&outcome);
        outcome
    }

    pub(super) async fn order(
        self: &Rc<Self>,
        call: &Call,
        order: Order,
        plan: Plan,
        late: &str,
    ) -> Result<Done> {
        let (plan, has_key) = (Rc::new(plan), order.key.is_some());
        let pending = self.state.open(Request::Create(order.into()));
        self.plans.borrow_mut().insert(pending.id, plan.clone());

        let outcome = async {
            let made = call.unless_failed(self.until_made(&pending, &plan, late)).await;
            let screenshot = plan.screenshot.take();
            drop(plan);
            call.send_bytes(Stream::Data, &screenshot).await?;
            let ids = made?;
            for info in ids.iter().map(|id| self.recall(Some(*id))).collect::<Result<Vec<_>>>()? {
                call.send(info).await?;
            }
            match self.get(ids[0]) {
                Some(first) if !has_key => first.context.unless_ended(call.expect::<Done>()).await,
                _ => call.expect::<Done>().await,
            }
        };
        let outcome = outcome.await;
        pending.close(&outcome);
        outcome
    }

    async fn until_made(&self, pending: &Pending, plan: &Plan, late: &str) -> Result<Vec<SandboxId>> {
        let timer = self.state.timer();
        while plan.deadline.get().is_none_or(|deadline| deadline > timer.now()) {
            match timer
                .before(plan.deadline.get().unwrap_or(timer.now() + SNAPSHOT_PERIOD), pending.reply())
                .await
            {
                Some(Ok(Reply::Created(ids))) => return Ok(ids),
                // A loss ends the order before its launch can say why.
                Some(Err(fault)) if fault.code == Code::SandboxLost => {
                    return plan.check_layers().and(Err(fault));
                }
                Some(reply) => return Err(unexpected(&reply?)),
                None => {}
            }
        }
        Box::pin(self.find_laggard(plan)).await.map_or(Ok(()), Err)?;
        for sandbox in plan.copies.iter().flatten().filter_map(|member| self.get(member.id)) {
            plan.diagnose(&sandbox).await.map_or(Ok(()), Err)?;
        }
        Err(Fault::new(Code::Overloaded, format!("{late} of {:?}: {}", plan.timeout, plan.progress.get())))
    }
}

/// Of each copy, after its infra container.
pub(super) fn services_of(ids: &[Vec<SandboxId>]) -> Vec<Vec<SandboxId>> {
    ids.iter().filter(|ids| ids.len() > 1).map(|ids| ids[1..].to_vec()).collect()
}

pub(super) fn lifetimes_of(spec: &SandboxSpec) -> Lifetimes {
    Lifetimes { idle: spec.ttl_running_stop, paused: spec.ttl_paused_stop }
}
