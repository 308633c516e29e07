//! The link to a VM's agent, which outlasts connections and monitors: it is detached before each snapshot, and taken
//! up by the next connection. So no call notices a pause or a fork any more than it would in a container.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;

use dsec_proto::guest::Detach;
use dsec_proto::link::REATTACHMENT;
use dsec_proto::message::Done;
use dsec_proto::{Code, Fault, Result, socket};
use futures_lite::future;
use tokio::sync::Notify;

use super::resources::Resources;
use crate::backend::context::Context;
use crate::host::Host;
use crate::runtime::{Watched, on_own_thread};

/// A sandbox that is a VM of either kind.
#[derive(Debug)]
pub struct Guest {
    pub host: Rc<Host>,
    pub context: Rc<Context>,
    pub resources: Arc<Resources>,
    /// Whether there is one to ask.
    pub has_agent: Cell<bool>,
    /// It is a snapshot, and no guest runs.
    pub is_saved: Cell<bool>,
    /// It was adopted as a snapshot, so its agent has not been told which results the journal has.
    pub(super) holds_old_steps: Cell<bool>,
    socket: RefCell<Option<Rc<Watched<UnixStream>>>>,
    socket_changed: Notify,
}

impl Guest {
    pub fn new(host: Rc<Host>, context: Rc<Context>, resources: Arc<Resources>) -> Self {
        Self {
            has_agent: Cell::new(context.about.spec.boot.as_ref().is_none_or(|boot| !boot.without_agent)),
            host,
            context,
            resources,
            is_saved: Cell::new(false),
            holds_old_steps: Cell::new(false),
            socket: RefCell::default(),
            socket_changed: Notify::new(),
        }
    }

    /// Runs `work` to its end, even if the future is dropped.
    pub async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Resources) -> T + Send + 'static,
    ) -> Result<T> {
        let _thread = self.host.threads.monitors.acquire().await.map_err(Fault::internal)?;
        let resources = self.resources.clone();
        on_own_thread(move || Ok(work(&resources))).await
    }

    pub fn set_socket(&self, socket: Option<UnixStream>) {
        self.socket.replace(socket.map(|socket| Watched::new(socket).into()));
        self.socket_changed.notify_waiters();
    }

    /// Carries the agent's calls over each connection in turn, until one fails.
    pub async fn carry_agent(&self) -> Fault {
        loop {
            let (changed, socket) = (self.socket_changed.notified(), self.socket.borrow().clone());
            let replaced = async {
                changed.await;
                None
            };
            let failed = async {
                let Some(socket) = socket else { return future::pending().await };
                Some(socket::drive(&self.context.agent(), &*socket, |_, _| ()).await)
            };
            if let Some(fault) = future::or(replaced, failed).await {
                return fault;
            }
        }
    }

    /// Does nothing where there is no agent. A monitor that cannot be reached has ended, and the sandbox with it.
    pub async fn connect(&self) -> Result<()> {
        if !self.has_agent.get() {
            return Ok(());
        }
        let agent = self.context.agent();
        let connect = || {
            let containers = &self.host.settings.containers;
            let (mut socket, _) =
                containers.connect_agent(&self.context.about.name).map_err(Fault::internal)?;
            if agent.is_detached() {
                socket.write_all(&REATTACHMENT).map_err(Fault::internal)?;
            }
            Ok(socket)
        };
        match connect() {
            Ok(socket) => {
                self.set_socket(Some(socket));
                agent.reattach();
                Ok(())
            }
            Err(fault) => Err(self.context.lose(self.cause_of_loss(fault).await)),
        }
    }

    /// Ends the connection with nothing on its way in either direction. The agent's refusals come first, since a
    /// snapshot would keep them back, or have each of its forks report them.
    pub async fn disconnect(&self) -> Result<()> {
        if !self.has_agent.get() {
            return Ok(());
        }
        self.context.collect_refusals().await;
        let agent = &self.context.agent();
        let detach = async {
            let call = agent.call(Detach {}).await?;
            agent.detach();
            call.expect::<Done>().await
        };
        // A VM that boots a disk outlives its agent.
        let outlives = self.context.about.spec.boot.is_some();
        let failed = |fault: Fault| if outlives { fault } else { self.context.lose(fault.message) };
        self.context.answered(detach).await.map_err(failed)?;
        self.set_socket(None);
        Ok(())
    }

    pub async fn cause_of_loss(&self, fault: Fault) -> String {
        let broken = format!("its agent failed ({fault:.256})");
        match self.on_thread(Resources::exit_report).await {
            Ok(Ok((mut report, has_ended))) => {
                // A guest that is powered off closes its connections and halts, but its monitor lives on.
                let has_hung_up = fault.code == Code::Unavailable && !has_ended && report.reason.is_none();
                report.reason = report.reason.or((!has_ended).then_some(broken));
                // Were that the platform's fault, a model could have any episode dropped by a reboot.
                if self.context.about.spec.privileged && (has_hung_up || report.is_by_guest()) {
                    self.context.crash(report.to_string());
                }
                report.to_string()
            }
            _ => broken,
        }
    }
}
