//! A microVM's part in a pause: suspend and then save, and later restore and then wake.

use dsec_proto::message::{Done, Exec, Forget, Suspend, Wake};
use dsec_proto::{Fault, Result};
use dsec_vmm::control::StartError;
use tracing::{debug, warn};

use super::Guest;
use crate::ledger::now_unix_s;
use crate::sandbox::{adopt, refusals};

impl Guest<'_> {
    /// Freezes the commands, and stops their clock.
    pub async fn suspend(self) -> Result<()> {
        self.sandbox.answered(self.shard, self.sandbox.agent.ask::<Done>(Suspend {})).await.map(drop)
    }

    /// Tells the guest when, where and who it is, and lets its commands run.
    pub async fn wake(self) -> Result<()> {
        let mut entropy = vec![0; 64];
        getrandom::fill(&mut entropy).map_err(Fault::internal)?;
        let wake = Wake { unix_s: now_unix_s(), entropy, sandbox: self.sandbox.id.to_string() };
        self.sandbox.answered(self.shard, self.sandbox.agent.ask::<Done>(wake)).await.map(drop)
    }

    /// Turns a suspended VM into a snapshot, unless it is one. After a failure it is as it was.
    pub async fn save(self) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        if machine.is_saved.get() {
            return Ok(());
        }
        refusals::collect_from_agent(shard, sandbox).await;
        self.disconnect().await?;
        let saved = machine.blocking(shard, |vm| vm.save()).await;
        if let Err(fault) = saved.and_then(|saved| saved.map_err(|error| self.failure(error))) {
            return self.connect().await.and(Err(fault));
        }
        machine.is_saved.set(true);
        debug!(sandbox = %sandbox.id, "saved");
        Ok(())
    }

    /// Turns a snapshot back into a suspended VM.
    pub async fn restore(self) -> Result<()> {
        let Self { shard, machine, .. } = self;
        if !machine.is_saved.get() {
            return Ok(());
        }
        let layers = self.window()?.files;
        match machine.blocking(shard, |vm| vm.restore(layers)).await? {
            Ok(()) => machine.is_saved.set(false),
            Err(StartError::Refused(error)) => return Err(self.lose(error.to_string())),
            Err(StartError::Failed(error)) => return Err(self.failure(error)),
        }
        self.connect().await?;
        if machine.holds_old_steps.take() {
            self.forget_steps(|_| false).await?;
        }
        self.replug().await;
        Ok(())
    }

    /// Comes first at adoption, and gives whether the agent can now be asked. A paused VM is left as a
    /// snapshot, unless the journal lacks results that its agent may have.
    pub async fn rejoin(self, is_paused: bool) -> Result<bool> {
        let Self { shard, sandbox, machine } = self;
        if !machine.is_saved.get() {
            return self.connect().await.map(|()| true);
        }
        let has_all_results = shard
            .ledger
            .book()
            .page(sandbox.id)
            .is_some_and(|page| page.steps(0).all(|(_, entry)| entry.is_finished()));
        if is_paused && has_all_results {
            machine.holds_old_steps.set(true);
            return Ok(false);
        }
        adopt::persist(shard, || self.restore()).await.map(|()| true)
    }

    /// Comes last at adoption, and makes the VM agree with the journal.
    pub async fn settle(self, is_paused: bool) -> Result<()> {
        if !is_paused {
            return self.wake().await;
        }
        self.suspend().await?;
        self.shard.flights.all_handed_over(self.shard, self.sandbox.id).await;
        if let Err(fault) = self.save().await {
            warn!(sandbox = %self.sandbox.id, %fault, "a paused microVM keeps its memory");
        }
        Ok(())
    }

    /// Has the agent let go of the steps that it holds, but for those that are wanted, which this gives.
    pub(super) async fn forget_steps(self, is_wanted: impl Fn(u64) -> bool) -> Result<Vec<Exec>> {
        let agent = &self.sandbox.agent;
        let forget = async {
            let mut wanted = Vec::new();
            for exec in adopt::held_steps(self.sandbox).await? {
                match exec.step.unwrap_or_default() {
                    step if is_wanted(step) => wanted.push(exec),
                    step => _ = agent.ask::<Done>(Forget { step }).await?,
                }
            }
            Ok(wanted)
        };
        self.sandbox.answered(self.shard, forget).await
    }
}
