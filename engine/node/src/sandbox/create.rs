//! `Create` and `Fork` calls.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::{MAX_FORKS, within};
use dsec_proto::message::{Create, Done, Fork, Pair, Stream};
use dsec_proto::{Call, Code, Fault, Result, SandboxId, project};
use dsec_sched::keys;
use dsec_sched::sandbox::{Lifetimes, Order, Reply, Request, Source};
use dsec_sched::spec::{Initial, SandboxSpec, create_digest};

use super::Sandboxes;
use super::launch::Plan;
use crate::state::{Pending, unexpected};

/// Where a worker finds its socket.
const WORKER_ENDPOINT: &str = "unix:///dev/node/dsec.sock";

/// How often a fork's caller looks at its deadline, while a snapshot holds that up.
const SNAPSHOT_PERIOD: Duration = Duration::from_millis(250);

impl Sandboxes {
    pub(super) async fn create(self: &Rc<Self>, call: &Call, mut request: Create) -> Result<Done> {
        let backend = self
            .env
            .backends
            .iter()
            .find(|(id, _)| *id == request.backend)
            .map(|(_, backend)| backend.clone());
        let backend = backend
            .ok_or_else(|| Fault::new(Code::Unsupported, format!("unknown backend {}", request.backend.0)))?;
        backend.check(&request)?;
        let (key, timeout) = (request.key.clone().zip(create_digest(&request)), request.timeout()?);
        let attempt = request.attempt.take().filter(|_| key.is_none());
        let queue_for =
            request.queue_for_s.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default());
        if request.worker {
            request.env.push(Pair::new("DSEC_ENDPOINT", WORKER_ENDPOINT));
        }
        let (spec, initial) = SandboxSpec::new(request, self.env.defaults, self.env.scratch_bytes)?;
        let order = Order {
            project: project::of(call).into(),
            source: Source::Image(Lifetimes { idle: spec.ttl_running_stop, paused: spec.ttl_paused_stop }),
            members: vec![(self.new_id(key.as_ref().map(|(key, _)| key.as_str()))?, attempt)],
            key,
        };
        let mut plan = Plan::new(order.project.clone(), spec, initial, timeout, self.state.timer().now());
        (plan.backend, plan.queue_for) = (Some(backend), queue_for.map(|time| time.min(2 * timeout)));
        self.order(call, order, plan, "no sandbox within the timeout").await
    }

    pub(super) async fn fork(self: &Rc<Self>, call: &Call, request: Fork) -> Result<Done> {
        let timeout = within("count", request.count as usize, 1..=MAX_FORKS).and(request.timeout())?;
        let member = |index| self.new_id(None).map(|id| (id, request.attempt_of_copy(index)));
        let (id, members) =
            (request.sandbox.parse()?, (0..request.count).map(member).collect::<Result<_>>()?);
        // A repeat may find its copies although the original has ended.
        let info = self.recall(Some(id)).map_err(|_| self.state.read().end_reason(id))?;
        let order = Order { project: info.project.clone(), source: Source::Fork(id), members, key: None };
        let spec = SandboxSpec::described_by(info)?.for_fork();
        let plan =
            Plan::new(order.project.clone(), spec, Initial::default(), timeout, self.state.timer().now());
        self.order(call, order, plan, "no forks within the timeout").await
    }

    fn new_id(&self, key: Option<&str>) -> Result<SandboxId> {
        let mut random = [0; 10];
        getrandom::fill(&mut random).map_err(Fault::internal)?;
        Ok(SandboxId::new(random, self.env.node_id, key.map_or(self.env.shard, keys::home)))
    }

    async fn order(self: &Rc<Self>, call: &Call, order: Order, plan: Plan, late: &str) -> Result<Done> {
        let (plan, has_key) = (Rc::new(plan), order.key.is_some());
        let members: Vec<_> = order.members.iter().map(|(id, _)| *id).collect();
        let pending = self.state.open(Request::Create(order.into()));
        self.plans.borrow_mut().insert(pending.id, plan.clone());

        let outcome = async {
            let made = call.unless_failed(self.until_made(&pending, &plan, &members, late)).await;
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

    async fn until_made(
        &self,
        pending: &Pending,
        plan: &Plan,
        members: &[SandboxId],
        late: &str,
    ) -> Result<Vec<SandboxId>> {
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
        for sandbox in members.iter().filter_map(|id| self.get(*id)) {
            plan.diagnose(&sandbox).await.map_or(Ok(()), Err)?;
        }
        Err(Fault::new(Code::Overloaded, format!("{late} of {:?}: {}", plan.timeout, plan.progress.get())))
    }
}
