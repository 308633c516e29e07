//! Begins each effect of the state machine. One that takes time gets a task, which is never cancelled.

use std::rc::Rc;
use std::time::Duration;

use dsec_journal::History;
use dsec_proto::guest::Forget;
use dsec_proto::message::Done;
use dsec_proto::{Fault, Result, SandboxId};
use dsec_sched::Ending;
use dsec_sched::sandbox::{Effect, Event, Operation, Report};
use futures_lite::future;
use tokio::sync::oneshot;
use tracing::{debug, error, info, warn};

use super::launch::Slot;
use super::members::Members;
use super::{Sandbox, Sandboxes};
use crate::backend::{Context, Description, Found, Instance, Interruption};
use crate::host::Host;
use crate::layers::Claim;
use crate::network::{Network, Recalled};
use crate::runtime;

const SOCKET_RETRY_PERIOD: Duration = Duration::from_secs(1);

/// A sandbox that an earlier engine left.
#[derive(Debug)]
pub struct Survivor {
    pub about: Description,
    pub network: Recalled,
    pub found: Box<dyn Found>,
    pub claim: Claim,
}

impl Sandboxes {
    pub fn adopt(
        self: &Rc<Self>,
        host: &Rc<Host>,
        Survivor { about, network, found, claim }: Survivor,
    ) -> Result<()> {
        let sandbox = self.add(about, network, |context| found.adopt(host.clone(), context))?;
        let (id, host) = (sandbox.id(), host.clone());
        sandbox.main_exit_code.set(self.state.index().history(id).and_then(History::main_exit_code));
        (!sandbox.is_infra()).then(|| self.counters.adopted());
        let held: Vec<_> =
            self.state.index().history(id).into_iter().flat_map(|it| it.marks().held()).collect();
        let held =
            held.into_iter().filter_map(|marked| Some(self.checkpoints().ok()?.adopt(*marked.manifest?)));
        let held = held.collect::<Result<Vec<_>>>()?;
        self.state.send(Event::Found(id, Ok(())));
        self.carry(id);
        self.spawn(async move |all| {
            let context = &sandbox.context;
            if let Ok(granted) = all.env.permits.keep(context.about.permit.clone()).await
                && all.get(id).is_some()
            {
                all.slots.borrow_mut().insert(id, Slot::Granted(granted));
            }
            for (checkpoints, local) in all.checkpoints().into_iter().cycle().zip(held) {
                // Otherwise they are held again for a restore, if the store still has them.
                let _ = checkpoints.hold_layers(&local).await;
            }
            // A rollback closes the context, and holds the layers itself.
            if let Err(fault) = context.unless_ended(context.hold_layers(&host.layers)).await
                && context.end_reason().is_none()
            {
                context.lose(format!("its layers cannot be held ({fault:.256})"));
            }
            drop(claim);
        });
        Ok(())
    }

    pub(super) fn add(
        &self,
        about: Description,
        network: Recalled,
        instantiate: impl FnOnce(Rc<Context>) -> Result<Rc<dyn Instance>>,
    ) -> Result<Rc<Sandbox>> {
        let network = Network::new(
            about.id,
            about.project.clone(),
            self.env.router.clone(),
            self.state.clone(),
            network,
        );
        self.add_on(about, network, instantiate)
    }

    pub(super) fn add_on(
        &self,
        about: Description,
        network: Rc<Network>,
        instantiate: impl FnOnce(Rc<Context>) -> Result<Rc<dyn Instance>>,
    ) -> Result<Rc<Sandbox>> {
        let group = about.spec.group.map(|id| {
            let live = self.live.borrow();
            let peer = live.values().find(|other| other.context.about.spec.group == Some(id));
            peer.and_then(|peer| peer.group.clone())
                .unwrap_or_else(|| Members::new(self.env.disk.clone()).into())
        });
        let context = Context::new(about, network, self.state.clone())?;
        let sandbox = Sandbox::new(context.clone(), instantiate(context)?, group);
        self.live.borrow_mut().insert(sandbox.id(), sandbox.clone());
        Ok(sandbox)
    }

    /// This is the only task that an idle sandbox has.
    pub(super) fn carry(&self, id: SandboxId) {
        let Some(sandbox) = self.get(id) else { return };
        runtime::spawn(async move {
            let lost = async { _ = sandbox.context.lose(sandbox.instance.carry().await) };
            future::or(async { _ = sandbox.context.ended().await }, lost).await;
        });
    }

    pub(super) fn execute(self: &Rc<Self>, effect: Effect) {
        match effect {
            Effect::Reply(..) => unreachable!("the state's handle delivers it"),
            Effect::Write { is_urgent } => self.writer.wake(is_urgent),

            Effect::Prepare(request) => self.prepare(request),
            Effect::Admit(request, id) => self.admit(request, id),
            Effect::Snapshot(request, original) => self.snapshot(request, original),
            Effect::Launch(request, id) => self.launch(request, id),
            Effect::Discard(request) => self.discard(request),

            Effect::Restore(members, checkpoint) => self.relaunch(members, checkpoint),

            Effect::Operate(id, operation) => self.operate(id, operation),
            Effect::Interrupt(id) => drop(self.get(id).map(|sandbox| sandbox.reclaiming.take())),
            Effect::Adopted(id) => self.get(id).into_iter().for_each(|sandbox| self.resume_services(sandbox)),
            Effect::End(id, ending, reason) => self.end(id, ending, reason),
            Effect::Release(id) => {
                let removed = (self.live.borrow_mut().remove(&id), self.slots.borrow_mut().remove(&id));
                drop(removed);
            }

            Effect::Run(id, run) => {
                self.run(self.get(id).expect("it has a step, so it has not been released"), run)
            }
            Effect::Cancel(id, step, fault) => {
                let step = self.get(id).and_then(|sandbox| sandbox.steps.borrow().get(&step).cloned());
                step.into_iter().for_each(|step| step.cancel(fault.clone()));
            }
            Effect::Forget(id, step) => {
                let Some(agent) = self.get(id).map(|sandbox| sandbox.context.agent()) else { return };
                runtime::spawn(async move { drop(agent.ask::<Done>(Forget { step, runs_on: false }).await) });
            }
        }
    }

    fn operate(self: &Rc<Self>, id: SandboxId, operation: Operation) {
        let Some(sandbox) = self.get(id) else {
            // Its launch failed before there was anything to remove.
            let report = if operation == Operation::Unlink { Report::Unlinked } else { Report::Removed };
            return self.state.report(id, report);
        };
        let (interrupt, interruption) = oneshot::channel();
        if matches!(operation, Operation::Save | Operation::Reclaim) {
            sandbox.reclaiming.replace(Some(interrupt));
        }
        self.spawn(async move |all| {
            all.state.report(id, all.perform(&sandbox, operation, interruption).await)
        });
    }

    async fn perform(&self, sandbox: &Sandbox, operation: Operation, interruption: Interruption) -> Report {
        let (context, instance) = (&sandbox.context, &sandbox.instance);
        match operation {
            Operation::Rejoin { may_stay_saved } => {
                let rejoin = async {
                    context.layers.wait().await;
                    instance.rejoin(may_stay_saved).await
                };
                Report::Rejoined(context.unless_ended(rejoin).await)
            }
            Operation::Settle { is_paused } => {
                context.stillness.set_paused(is_paused);
                Report::Settled(context.unless_ended(instance.settle(is_paused)).await)
            }
            Operation::Freeze => {
                // Its agent may be out of reach from here on.
                let _ = future::zip(sandbox.refresh_main(), Box::pin(sandbox.note_changes())).await;
                context.stillness.set_paused(true);
                Report::Frozen(instance.freeze().await.inspect(|()| self.counters.paused()))
            }
            Operation::Save => match instance.save().await {
                Some(saved) => saved.map_or_else(Report::NotSaved, |freed| Report::Emptied(Ok(freed))),
                None => Report::Emptied(instance.reclaim(interruption).await),
            },
            Operation::Reclaim => Report::Emptied(instance.reclaim(interruption).await),
            Operation::Load => Report::Loaded(instance.load().await),
            Operation::Thaw => {
                sandbox.last_changes.take();
                Report::Thawed(instance.thaw().await.inspect(|()| context.stillness.set_paused(false)))
            }
            Operation::Collect => {
                future::zip(sandbox.collect_refusals(), Box::pin(sandbox.note_changes())).await;
                Report::Collected
            }
            Operation::Unlink => {
                context.network.remove().await;
                Report::Unlinked
            }
            Operation::Remove => {
                Box::pin(self.record_changes(sandbox)).await;
                let removed = instance.remove().await;
                removed.unwrap_or_else(
                    |fault| error!(sandbox = context.about.name, %fault, "cannot remove a sandbox"),
                );
                Box::pin(self.release_checkpoints(sandbox)).await;
                Report::Removed
            }
        }
    }

    fn end(&self, id: SandboxId, ending: Ending, reason: Fault) {
        if self.get(id).is_none_or(|sandbox| !sandbox.is_infra()) {
            self.counters.ended(ending);
        }
        let Some(sandbox) = self.get(id) else { return };
        match ending {
            Ending::Lost => warn!(sandbox = %id, %reason, "lost"),
            Ending::Tainted => warn!(sandbox = %id, %reason, "tainted"),
            Ending::Expired => info!(sandbox = %id, %reason, "expired"),
            Ending::Stopped | Ending::Abandoned => debug!(sandbox = %id, %reason, "ended"),
        }
        sandbox.instance.close(&reason);
        sandbox.context.close(reason);
    }

    /// What an adopted sandbox needs of the engine between calls.
    fn resume_services(self: &Rc<Self>, sandbox: Rc<Sandbox>) {
        sandbox.context.network.mend();
        if !sandbox.instance.is_saved() {
            let clock = sandbox.clock.clone();
            runtime::spawn(async move { clock.catch_up().await });
        }
        let Err(fault) = self.listen_for_worker(&sandbox) else { return };
        // A worker is not lost for want of its socket, which a full disk may deny it for a while.
        warn!(sandbox = %sandbox.id(), %fault, "a worker is without its socket for now");
        self.spawn(async move |all| {
            while sandbox.is_alive() && all.listen_for_worker(&sandbox).is_err() {
                all.state.timer().sleep(SOCKET_RETRY_PERIOD).await;
            }
        });
    }

    pub(super) fn listen_for_worker(&self, sandbox: &Rc<Sandbox>) -> Result<()> {
        if sandbox.context.about.spec.worker {
            let _ = self.env.workers.send((sandbox.instance.listen_for_worker()?, sandbox.clone()));
        }
        Ok(())
    }
}
