//! A microVM's guest. The agent's program is its `/init`, which does there what a node does for a container.
//!
//! ```text
//! engine ──vsock, or the serial bridge──▶ agent ──fork──▶ command     a container's namespaces, ids and filter
//!                                           │ Assemble, Suspend, Wake, SetAddresses, ReadChanges, ListChanges
//!                                           ▼
//!                                          init                       the guest's real root
//! ```
//!
//! So root in the sandbox is nobody to the guest's kernel, and cannot so much as name init, a disk or a vsock.
//! That is, unless the guest is [`privileged`].
//! All that does not depend on the image is done at boot, and so is part of a template.

mod boot;
mod disks;
mod init;
mod init_call;
mod network;
mod privileged;
mod reclaim;
pub(crate) mod serial;

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_linux::channel::Channel;
use dsec_linux::machine;
use dsec_linux::process::SingleThreaded;
use dsec_proto::guest::{Body, Call};
use dsec_proto::message::Done;
use dsec_proto::{Fault, Result};
use futures_lite::future;
use tokio::sync::SetOnce;
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::engine::{self, Listener};
use crate::{clock, container, dump, requests};

pub use init::run as run_init;
pub(crate) use init::take_in;

/// The agent's side.
struct Guest {
    alone: SingleThreaded,
    init: Channel,
    /// Where the root and the cgroups arrive, as from a launcher.
    launcher: Cell<Option<OwnedFd>>,
    agent: SetOnce<Rc<Agent>>,
    /// Set once it is no longer a template.
    claimed: OnceCell<()>,
    is_suspended: Cell<bool>,
    packs: Cell<usize>,
}

/// Serves engines until none comes back. `descriptors` are two to init, and the one at which engines connect.
pub fn run_agent(descriptors: Vec<OwnedFd>, alone: SingleThreaded) -> Result<()> {
    let [init, launcher, bound] =
        descriptors.try_into().map_err(|_| Fault::internal("expected three descriptors"))?;
    let guest = Rc::new(Guest {
        alone,
        init: init.into(),
        launcher: Cell::new(Some(launcher)),
        agent: SetOnce::new(),
        claimed: OnceCell::new(),
        is_suspended: Cell::default(),
        packs: Cell::default(),
    });
    let outcome = crate::runtime::block_on(async {
        let (listener, served) = (Listener::new(bound)?, guest.clone());
        let engines = spawn_local(async move {
            let take = |call, request| served.take(call, request);
            engine::serve(listener.accept().await, listener, take, || served.orphan_timeout()).await
        });
        let deaths = spawn_local(async move { guest.agent.wait().await.runner.reaper.run().await });
        future::or(async { engines.await.map(Err) }, deaths).await.map_err(Fault::internal)?
    });
    outcome.inspect_err(|fault| eprintln!("dsec-agent: {fault}"))
}

impl Guest {
    fn orphan_timeout(&self) -> Duration {
        match self.agent.get() {
            Some(agent) => agent.orphan_timeout.get(),
            None if self.claimed.get().is_some() => Duration::ZERO,
            None => Duration::MAX,
        }
    }

    fn take(self: &Rc<Self>, call: Call, request: Body) {
        match (&request, self.agent.get()) {
            (
                Body::Assemble(_)
                | Body::Suspend(_)
                | Body::Wake(_)
                | Body::SetAddresses(_)
                | Body::ReadChanges(_)
                | Body::ListChanges(_),
                _,
            ) => {
                let guest = self.clone();
                spawn_local(async move {
                    let outcome = guest.answer(&call, request).await;
                    call.finish(outcome.map(|()| Done {}));
                });
            }
            (_, Some(agent)) => requests::take(agent, call, request),
            (_, None) => call.finish(Err::<Done, _>(Fault::protocol("the guest has not been assembled"))),
        }
    }

    async fn answer(&self, call: &Call, request: Body) -> Result<()> {
        let _ = self.claimed.set(());
        match request {
            Body::Assemble(_) => {
                let launcher = self.launcher.take().ok_or_else(|| request.unexpected())?;
                init_call::send(&self.init, call, request).await?;
                let agent = match machine::is_claimed() {
                    true => self.take_over_machine(&launcher.into())?,
                    false => Agent::take_over(self.alone, launcher)?,
                };
                agent.runner.refused.has_own_disk.set(true);
                self.agent.set(agent).map_err(Fault::internal)
            }
            Body::Suspend(_) => {
                self.hold_clock(true, self.packs.get());
                init_call::send(&self.init, call, request).await
            }
            Body::SetAddresses(_) | Body::ListChanges(_) => init_call::send(&self.init, call, request).await,
            Body::Wake(_) => {
                init_call::send(&self.init, call, request).await?;
                self.agent.get().into_iter().for_each(|agent| dump::renumber(agent));
                self.hold_clock(false, self.packs.get());
                Ok(())
            }
            _ => {
                self.hold_clock(self.is_suspended.get(), self.packs.get() + 1);
                let outcome = call.unless_failed(init_call::send(&self.init, call, request)).await;
                self.hold_clock(self.is_suspended.get(), self.packs.get() - 1);
                outcome
            }
        }
    }

    fn take_over_machine(&self, launcher: &Channel) -> Result<Rc<Agent>> {
        let parts = container::take_over_with_sessions(launcher).map_err(Fault::internal)?;
        privileged::enter_cgroup_namespace(self.alone, parts.1.directory()).map_err(Fault::internal)?;
        rustix::thread::set_name(c"dsec-agent").map_err(Fault::internal)?;
        Agent::of_machine(self.alone, parts)
    }

    /// The clock runs while the commands do.
    fn hold_clock(&self, is_suspended: bool, packs: usize) {
        self.is_suspended.set(is_suspended);
        self.packs.set(packs);
        clock::set_stopped(is_suspended || packs > 0);
    }
}
