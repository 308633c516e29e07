//! Sandboxes that start from a checkpoint: new ones, and those that are rolled back.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::journal::Relaunched;
use dsec_proto::message::{Create, Done, Mark, MarkKind, Rollback, SandboxInfo};
use dsec_proto::{Call, CheckpointId, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Event, Order, Request, Source, rolled_back};
use dsec_sched::spec::{Initial, SandboxSpec};
use futures_util::future::{join_all, try_join_all};

use super::create::{lifetimes_of, services_of};
use super::plan::{Part, Plan};
use super::{Sandbox, Sandboxes};
use crate::backend::Description;
use crate::checkpoints::Found;
use crate::images::Requester;

impl Sandboxes {
    pub(super) async fn restore(self: &Rc<Self>, call: &Call, request: Create) -> Result<Done> {
        let (id, timeout) = (request.checkpoint.as_deref().unwrap_or_default().parse()?, request.timeout()?);
        if request.key.is_some() {
            return Err(Fault::invalid("a restore takes no key"));
        }
        let project = self.project_of(call, id);
        let found = call.unless_failed(self.checkpoints()?.find(&project, id)).await?;
        self.checkpoints()?.check_use(Requester::of(call), &found)?;
        let parts = call.unless_failed(self.parts_from(&found, SandboxSpec::for_fork)).await?;
        let ids = [self.new_ids(parts.len(), None)?];
        let order = Order {
            project: project.clone(),
            source: Source::Image(lifetimes_of(&parts[0].spec)),
            members: vec![(ids[0][0], request.attempt.clone())],
            services: services_of(&ids),
            key: None,
        };
        let mut plan = Plan::new(project, parts, &ids, timeout, self.state.timer().now());
        (plan.is_restore, plan.queue_for) = (true, request.queue_for(timeout));
        plan.origin =
            Some(Mark { kind: MarkKind::Restore, checkpoint: Some(id.to_string()), ..Mark::default() });
        self.order(call, order, plan, "no sandbox within the timeout").await
    }

    /// Each with its template, so all that can be found wrong with the checkpoint has been.
    pub(super) async fn parts_from(
        &self,
        found: &Found,
        adapt: fn(&SandboxSpec) -> SandboxSpec,
    ) -> Result<Vec<Part>> {
        let part = |info: &SandboxInfo| {
            let initial = Initial {
                network_rules: info.network_rules.clone().unwrap_or_default(),
                ..Initial::default()
            };
            Ok(Part::new((adapt(&SandboxSpec::described_by(info.clone())?), initial)))
        };
        let parts = found.manifest.checkpoint.sandboxes.iter().map(part).collect::<Result<Vec<_>>>()?;
        self.recall_parts(found, &parts).await.map(|()| parts)
    }

    pub(super) async fn recall_parts(&self, found: &Found, parts: &[Part]) -> Result<()> {
        let (saved, infos) = (self.checkpoints()?.open(found).await?, &found.manifest.checkpoint.sandboxes);
        let recall = async |((part, saved), info): ((&Part, _), &SandboxInfo)| {
            let _ = part.template.set(self.backend(part.spec.backend)?.recall(saved).await?);
            part.main_exit_code.set(info.main_exit_code);
            let _ = part.parent.set(info.id.clone());
            Ok(())
        };
        try_join_all(parts.iter().zip(saved).zip(infos).map(recall)).await.map(drop)
    }

    pub(super) async fn rollback(self: &Rc<Self>, call: &Call, request: Rollback) -> Result<SandboxInfo> {
        let (head, id): (SandboxId, CheckpointId) = (request.sandbox.parse()?, request.checkpoint.parse()?);
        let hold = async {
            let exclusive = self.hold_exclusively(head).await?;
            exclusive.members.iter().try_for_each(|member| self.check_stands_alone(member))?;
            Ok((self.plan_rollback(&exclusive.members, id, false).await?, exclusive))
        };
        let (plan, exclusive) = call.unless_failed(hold).await?;
        self.rollbacks.borrow_mut().insert(head, plan);
        let (all, checkpoint) = (self.clone(), id.to_string());
        let done = crate::runtime::to_its_end(async move {
            let outcome = all
                .state
                .ask(Request::Rollback { sandbox: head, checkpoint, attempt: request.attempt })
                .await;
            drop((all.rollbacks.borrow_mut().remove(&head), exclusive));
            outcome
        });
        call.unless_failed(done).await.and_then(|_| self.recall(Some(head)))
    }

    /// It harms nothing, so a checkpoint that is refused leaves the sandbox as it is.
    async fn plan_rollback(&self, members: &[Rc<Sandbox>], id: CheckpointId, is_begun: bool) -> Result<Plan> {
        let (head, project) = (members[0].id(), &members[0].context.about.project);
        let origin =
            self.state.index().history(head).and_then(|history| history.marks().get(0)?.mark.checkpoint);
        if !is_begun && id.sandbox != head && origin != Some(id.to_string()) {
            return Err(Fault::invalid(format!(
                "the checkpoint {id} is another sandbox's: restore it as a new one, or name one of sandbox {head}"
            )));
        }
        let part = |member: &Rc<Sandbox>| Part::new((member.context.about.spec.clone(), Initial::default()));
        let parts: Vec<_> = members.iter().map(part).collect();
        let mut found = self.checkpoints()?.find(project, id).await?;
        // Their results are in the trajectory already, or will be that they were rolled back.
        found.manifest.parts.iter_mut().for_each(|part| part.running.clear());
        self.recall_parts(&found, &parts).await?;
        let ids = [members.iter().map(|member| member.id()).collect()];
        Ok(Plan {
            is_restore: true,
            ..Plan::new(project.clone(), parts, &ids, Duration::ZERO, Duration::ZERO)
        })
    }

    /// The effect. After a restart there is no plan yet.
    pub(super) fn relaunch(self: &Rc<Self>, ids: Vec<SandboxId>, checkpoint: String) {
        self.spawn(async move |all| {
            let relaunch = async {
                let old = ids.iter().map(|id| all.find(&id.to_string())).collect::<Result<Vec<_>>>()?;
                let (planned, id) = (all.rollbacks.borrow_mut().remove(&ids[0]), checkpoint.parse()?);
                let replan = old[0].context.persist(|| all.plan_rollback(&old, id, true));
                let plan =
                    if let Some(plan) = planned { plan } else { old[0].context.unless_ended(replan).await? };
                all.replace(&plan, &old).await
            };
            all.state.send(Event::Restored(ids[0], relaunch.await));
        });
    }

    async fn replace(&self, plan: &Plan, old: &[Rc<Sandbox>]) -> Result<Vec<Relaunched>> {
        for Sandbox { context, instance, .. } in old.iter().map(Rc::as_ref) {
            instance.close(&rolled_back(context.about.id));
            context.close(rolled_back(context.about.id));
        }
        let remove = async |sandbox: &Rc<Sandbox>| {
            sandbox.context.network.unplug().await.and(sandbox.instance.remove().await)
        };
        join_all(old[1..].iter().map(remove))
            .await
            .into_iter()
            .collect::<Result<()>>()
            .and(remove(&old[0]).await)?;
        if let Some(ended) = old.iter().find(|sandbox| !sandbox.is_alive()) {
            return Err(self.state.read().end_reason(ended.id()));
        }

        // Only now, since its rules could be changed until it was unplugged.
        for (old, part) in old.iter().zip(&plan.parts) {
            part.policy.replace(old.context.network.policy().copy(&self.env.network)?);
        }

        // All in one go, so that no call finds a sandbox missing, or a group of both kinds.
        old.iter().for_each(|sandbox| drop(self.live.borrow_mut().remove(&sandbox.id())));
        let add = |(old, part): (&Rc<Sandbox>, &Part)| {
            let template = part.template.get().expect("the plan has it");
            let about = Description { image: template.image.clone(), ..old.context.about.clone() };
            let new = self.add_on(about, old.context.network.clone(), &template.instantiate);
            let new = new.inspect_err(|_| drop(self.live.borrow_mut().insert(old.id(), old.clone())))?;
            new.inherit(part);
            self.carry(new.id());
            Ok(new)
        };
        let new = old
            .iter()
            .zip(&plan.parts)
            .map(add)
            .collect::<Vec<_>>()
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let launch = async |sandbox: &Rc<Sandbox>| {
            // The others may be waiting for it.
            let lose = |fault: &Fault| {
                _ = sandbox.context.lose(format!("it could not be rolled back ({fault:.1024})"))
            };
            let record = self.launch_and_record(plan, sandbox).await.inspect_err(lose)?.record;
            let (image, main_exit_code) = (record.image, record.info.main_exit_code);
            Ok(Relaunched { sandbox: record.info.id, image, lazy_cache: record.lazy_cache, main_exit_code })
        };
        join_all(new.iter().map(launch)).await.into_iter().collect()
    }
}
