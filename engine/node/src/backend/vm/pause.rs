//! A VM's part in a pause: suspend and then save, and later restore and then wake.

use dsec_proto::guest::{Body, Suspend, Wake};
use dsec_proto::message::Done;
use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::{Access, Freed};
use tracing::{debug, warn};

use super::Guest;
use crate::state::now_unix_s;

impl Guest {
    /// Stops the commands' clock, and in a microVM freezes them.
    pub async fn suspend(&self) -> Result<()> {
        self.tell(Suspend {}).await
    }

    /// Tells the guest when, where and who it is, and lets its commands run.
    pub async fn wake(&self) -> Result<()> {
        let mut entropy = vec![0; 64];
        getrandom::fill(&mut entropy).map_err(Fault::internal)?;
        self.tell(Wake { unix_s: now_unix_s(), entropy, sandbox: self.context.about.name.clone() }).await
    }

    /// Does nothing where there is no agent.
    pub async fn tell(&self, order: impl Into<Body>) -> Result<()> {
        if self.has_agent.get() {
            self.context.answered(self.context.agent().ask::<Done>(order)).await?;
        }
        Ok(())
    }

    /// Has `save` turn a suspended VM into a snapshot, unless it is one. After a failure it is as it was.
    pub async fn save_with(&self, save: impl Future<Output = Result<()>>) -> Result<Freed> {
        let before_bytes = self.memory().await?.before_bytes;
        if !self.is_saved.get() {
            self.disconnect().await?;
            if let Err(fault) = save.await {
                return self.connect().await.and(Err(fault));
            }
            self.is_saved.set(true);
            debug!(sandbox = self.context.about.name, "saved");
        }
        Ok(Freed { before_bytes, ..self.memory().await? })
    }

    /// What it holds on the host, with nothing freed.
    pub async fn memory(&self) -> Result<Freed> {
        let used =
            self.host.briefly(&self.context.about.name, |containers, name| containers.usage(name)).await?;
        Ok(Freed { before_bytes: used.memory_bytes, after_bytes: used.memory_bytes })
    }

    /// Has `restore` turn a snapshot back into a suspended VM. Gives whether it was one.
    pub async fn restore_with(&self, restore: impl Future<Output = Result<()>>) -> Result<bool> {
        if !self.is_saved.get() {
            return Ok(false);
        }
        restore.await?;
        self.is_saved.set(false);
        self.connect().await?;
        if self.holds_old_steps.take() && self.has_agent.get() {
            self.context.forget_steps(|_| false).await?;
        }
        Ok(true)
    }

    /// Comes first at adoption, and gives whether the agent can now be asked.
    pub async fn reach_agent<F: Future<Output = Result<()>>>(
        &self,
        may_stay_saved: bool,
        restore: impl Fn() -> F,
    ) -> Result<bool> {
        if !self.is_saved.get() {
            return self.connect().await.map(|()| true);
        }
        self.holds_old_steps.set(may_stay_saved);
        if may_stay_saved { Ok(false) } else { self.context.persist(restore).await.map(|()| true) }
    }

    /// Comes last at adoption, and makes the VM agree with the journal.
    pub async fn settle_with(
        &self,
        is_paused: bool,
        save: impl Future<Output = Result<Freed>>,
    ) -> Result<bool> {
        let about = &self.context.about;
        self.host.briefly(&about.name, |containers, name| containers.settle(name, false)).await?;
        if !is_paused {
            return self.wake().await.map(|()| false);
        }
        self.suspend().await?;
        self.context.state.access(about.id, Access::Handover).await?;
        if let Err(fault) = save.await {
            warn!(sandbox = about.name, %fault, "a paused VM keeps its memory");
        }
        Ok(false)
    }
}
