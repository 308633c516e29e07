//! A VM's part in a pause: suspend and then save, and later restore and then wake.

use dsec_proto::message::{Done, Exec, Forget, Pause, Resume, Suspend, Wake};
use dsec_proto::{Body, Code, Fault, Result};
use tracing::{debug, warn};

use super::{Guest, Kind, MicroGuest};
use crate::ledger::now_unix_s;
use crate::sandbox::{adopt, refusals};

impl Guest<'_> {
    /// Stops the commands' clock, and in a microVM freezes them.
    pub async fn suspend(self) -> Result<()> {
        self.tell(Suspend {}).await
    }

    /// Tells the guest when, where and who it is, and lets its commands run.
    pub async fn wake(self) -> Result<()> {
        let mut entropy = vec![0; 64];
        getrandom::fill(&mut entropy).map_err(Fault::internal)?;
        let wake = Wake { unix_s: now_unix_s(), entropy, sandbox: self.sandbox.id.to_string() };
        self.tell(wake).await
    }

    /// Does nothing where there is no agent.
    pub(super) async fn tell(self, order: impl Into<Body>) -> Result<()> {
        if self.has_agent() {
            self.sandbox.answered(self.shard, self.sandbox.agent().ask::<Done>(order)).await?;
        }
        Ok(())
    }

    /// Turns a suspended VM into a snapshot, unless it is one. After a failure it is as it was.
    pub async fn save(self) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        if machine.is_saved.get() || machine.has_halted() {
            return Ok(());
        }
        if self.has_agent() {
            refusals::collect_from_agent(shard, sandbox).await;
            self.disconnect().await?;
        }
        let saved = match &machine.kind {
            Kind::Micro(vm) => MicroGuest { guest: self, vm }.save().await,
            Kind::Full(full) => full
                .monitor
                .ask::<Done>(Pause::default())
                .await
                .map(drop)
                .map_err(|fault| self.failure(fault)),
        };
        if let Err(fault) = saved {
            return self.reconnect().await.and(Err(fault));
        }
        machine.is_saved.set(true);
        debug!(sandbox = %sandbox.id, "saved");
        Ok(())
    }

    /// Turns a snapshot back into a suspended VM.
    pub async fn restore(self) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        if !machine.is_saved.get() {
            return Ok(());
        }
        match &machine.kind {
            Kind::Micro(vm) => MicroGuest { guest: self, vm }.restore().await?,
            Kind::Full(full) => {
                _ = full.monitor.ask::<Done>(Resume::default()).await.map_err(|fault| self.failure(fault))?
            }
        }
        machine.is_saved.set(false);
        self.reconnect().await?;
        if machine.holds_old_steps.take() && self.has_agent() {
            self.forget_steps(|_| false).await?;
        }
        if let Some(micro) = MicroGuest::of(shard, sandbox) {
            micro.replug().await;
        }
        Ok(())
    }

    /// Comes first at adoption, and gives whether the agent can now be asked. A paused VM is left as a
    /// snapshot, unless the journal lacks results that its agent may have.
    pub async fn rejoin(self, is_paused: bool) -> Result<bool> {
        let Self { shard, sandbox, machine } = self;
        if let Some(full) = self.full() {
            full.reach_monitor().await?;
        }
        if !machine.is_saved.get() {
            return self.reconnect().await.map(|()| true);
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

    /// The steps that the agent holds at adoption, or else the fault of those that went with an agent.
    pub async fn held_steps(self) -> Result<Result<Vec<Exec>>> {
        let Some(full) = self.full() else { return adopt::held_steps(self.sandbox).await.map(Ok) };
        let agent = self.sandbox.agent();
        match self.sandbox.answered(self.shard, adopt::held_steps(self.sandbox)).await {
            Err(fault) if self.sandbox.has_ended() => Err(fault),
            Err(fault) if fault.code == Code::Unavailable => {
                // A link that has been closed was replaced already.
                if agent.flushed().await.is_ok() {
                    full.start_over().await;
                }
                Ok(Err(super::restarted()))
            }
            held => Ok(held),
        }
    }

    async fn reconnect(self) -> Result<()> {
        if self.has_agent() { self.connect().await } else { Ok(()) }
    }

    /// Comes last at adoption, and makes the VM agree with the journal.
    pub async fn settle(self, is_paused: bool) -> Result<()> {
        if !is_paused {
            return self.wake().await;
        }
        self.suspend().await?;
        self.shard.flights.all_handed_over(self.shard, self.sandbox.id).await;
        if let Err(fault) = self.save().await {
            warn!(sandbox = %self.sandbox.id, %fault, "a paused VM keeps its memory");
        }
        Ok(())
    }

    /// Has the agent let go of the steps that it holds, but for those that are wanted, which this gives.
    pub(super) async fn forget_steps(self, is_wanted: impl Fn(u64) -> bool) -> Result<Vec<Exec>> {
        let agent = &self.sandbox.agent();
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
