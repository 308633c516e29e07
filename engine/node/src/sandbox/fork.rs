//! The snapshot that a fork's copies start from.

use std::rc::Rc;

use dsec_proto::message::{Backend, Condition};
use dsec_proto::{CheckpointId, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Event, RequestId};
use futures_lite::future;
use futures_util::future::join_all;
use tokio::sync::mpsc;

use super::plan::{Part, Plan};
use super::{Sandbox, Sandboxes};
use crate::backend::Exclusive;

impl Sandboxes {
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
        let exclusive = async {
            let thread = self.fork_snapshots.acquire().await.map_err(Fault::internal)?;
            Ok((thread, self.hold_exclusively(id).await?))
        };
        let (_thread, exclusive) = plan.unless_discarded(exclusive).await?;
        let originals = exclusive.members.clone();
        for (original, part) in originals.iter().zip(&plan.parts) {
            // Its rules may have changed while the forks waited for their permits.
            part.policy.replace(original.context.network.policy().copy(&self.env.network)?);
            let _ = part.parent.set(original.context.about.name.clone());
        }
        let spec = &plan.parts[0].spec;
        if plan.is_restore {
            let id = CheckpointId { sandbox: id, token: getrandom::u64().map_err(Fault::internal)? };
            let taken = self.take_checkpoint(&originals, id).await;
            self.thaw_after_snapshot(&originals).await;
            drop(exclusive);
            self.recall_parts(&taken?.into(), &plan.parts).await
        } else if spec.layout.is_some() || (spec.main.is_some() && spec.backend == Backend::Container) {
            copy_at_one_moment(self, plan, &originals, Box::new(exclusive)).await
        } else {
            copy(plan, &originals[0], &plan.parts[0], Box::new(exclusive)).await
        }
    }
}

async fn copy(plan: &Plan, original: &Sandbox, part: &Part, exclusive: Exclusive) -> Result<()> {
    let template = original.instance.snapshot(exclusive, plan.cancellation.clone()).await?;
    part.template.set(template).map_err(|_| Fault::internal("a fork has one snapshot"))
}

/// All stand still until the last has its snapshot. So their files fit each other, and whether a main process had
/// ended.
async fn copy_at_one_moment(
    all: &Sandboxes,
    plan: &Plan,
    originals: &[Rc<Sandbox>],
    exclusive: Exclusive,
) -> Result<()> {
    originals.iter().for_each(|original| original.context.stillness.begin_snapshot());
    let frozen = join_all(originals.iter().map(|original| original.instance.freeze())).await;
    // Nothing is sent. It closes when all have let go.
    let (holder, mut held) = mpsc::channel::<()>(1);
    let copy_all = async {
        let holder = holder;
        frozen.into_iter().collect::<Result<()>>()?;
        for (original, part) in originals.iter().zip(&plan.parts).filter(|(_, part)| part.spec.main.is_some())
        {
            part.main_exit_code
                .set(original.context.answered(original.await_main(Condition::Started)).await?.exit_code);
        }
        let copy = |(original, part): (&'_ Rc<Sandbox>, _)| {
            let (original, holder) = (original.clone(), Box::new(holder.clone()));
            async move { copy(plan, &original, part, holder).await }
        };
        let copies: Vec<_> = originals.iter().zip(&plan.parts).map(copy).collect();
        drop(holder);
        join_all(copies).await.into_iter().collect()
    };
    let thaw_all = async {
        held.recv().await;
        all.thaw_after_snapshot(originals).await;
        drop(exclusive);
    };
    future::zip(copy_all, thaw_all).await.0
}
