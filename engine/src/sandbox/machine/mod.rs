//! A sandbox that is a microVM.
//!
//! Its link to the agent outlasts connections and monitors: it is detached before each snapshot, and taken up
//! by the next connection. So no call notices a pause or a fork any more than it would in a container.

mod changes;
pub mod fork;
mod rest;
mod tap;

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use dsec_proto::link::REATTACHMENT;
use dsec_proto::message::{Detach, Done, SandboxInfo, Seat};
use dsec_proto::{Code, Fault, Result, socket};
use dsec_sched::Ending;
use dsec_vmm::control::StartError;
use dsec_vmm::spec::Origin;
use futures_lite::future;
use tokio::sync::Notify;

use super::Sandbox;
use crate::microvm::{Design, Placement, Vm, Window, templates};
use crate::node::Settings;
use crate::runtime::{Watched, offload, on_own_thread};
use crate::shard::Shard;

/// A template may be damaged, or be pushed out by others just as it is wanted.
const TEMPLATE_ATTEMPTS: u32 = 3;

#[derive(Debug)]
pub struct Machine {
    vm: Arc<Vm>,
    socket: RefCell<Option<Rc<Watched<UnixStream>>>>,
    socket_changed: Notify,
    /// It is a snapshot, and no process.
    is_saved: Cell<bool>,
    /// It was adopted as a snapshot, so its agent has not been told which results the journal has.
    holds_old_steps: Cell<bool>,
}

/// What a new VM is restored from.
#[derive(Debug)]
pub enum Source {
    Template,
    Fork(PathBuf),
}

impl Machine {
    pub fn new(settings: &Arc<Settings>, sandbox: &SandboxInfo, design: Design, seat: &Seat) -> Box<Self> {
        Self::of(
            Vm::new(settings.clone(), sandbox.id.clone(), design, placement(settings, sandbox, seat)),
            false,
        )
    }

    /// Finds what an earlier engine left. It blocks.
    pub fn find(
        settings: &Arc<Settings>,
        sandbox: &SandboxInfo,
        seat: &Seat,
    ) -> dsec_linux::Result<(Vm, bool)> {
        Vm::find(settings.clone(), sandbox.id.clone(), placement(settings, sandbox, seat))
    }

    pub fn of(vm: Vm, is_saved: bool) -> Box<Self> {
        Box::new(Self {
            vm: vm.into(),
            socket: RefCell::default(),
            socket_changed: Notify::new(),
            is_saved: is_saved.into(),
            holds_old_steps: Cell::new(false),
        })
    }

    pub fn is_saved(&self) -> bool {
        self.is_saved.get()
    }

    pub async fn remove(&self, shard: &Shard) -> Result<()> {
        self.blocking(shard, |vm| vm.remove()).await?.map_err(Fault::internal)
    }

    /// Runs `work` on a thread, and to its end even if the future is dropped.
    async fn blocking<T: Send + 'static>(
        &self,
        shard: &Shard,
        work: impl FnOnce(&Vm) -> T + Send + 'static,
    ) -> Result<T> {
        let _hand = shard.crew.monitors.acquire().await.map_err(Fault::internal)?;
        let vm = self.vm.clone();
        on_own_thread(move || Ok(work(&vm))).await
    }

    fn set_socket(&self, socket: Option<UnixStream>) {
        self.socket.replace(socket.map(|socket| Watched::new(socket).into()));
        self.socket_changed.notify_waiters();
    }
}

fn placement(settings: &Settings, sandbox: &SandboxInfo, seat: &Seat) -> Placement {
    // A new keeper may have fewer cores than the seat was given.
    let cores = seat.cores.iter().filter_map(|index| settings.cores.get(*index as usize).copied()).collect();
    Placement { seat: seat.number, cores, is_latency_sensitive: sandbox.latency_sensitive }
}

/// A sandbox together with its machine.
#[derive(Clone, Copy, Debug)]
pub struct Guest<'a> {
    shard: &'a Shard,
    sandbox: &'a Sandbox,
    machine: &'a Machine,
}

impl<'a> Guest<'a> {
    /// `None` for a container.
    pub fn of(shard: &'a Shard, sandbox: &'a Sandbox) -> Option<Self> {
        Some(Self { shard, sandbox, machine: sandbox.machine.as_deref()? })
    }

    /// Carries the agent's calls over each connection in turn. If one fails, the sandbox is lost.
    pub async fn carry(self) {
        loop {
            let (changed, socket) =
                (self.machine.socket_changed.notified(), self.machine.socket.borrow().clone());
            let replaced = async {
                changed.await;
                None
            };
            let failed = async {
                let Some(socket) = socket else { return future::pending().await };
                Some(socket::drive(&self.sandbox.agent, &*socket, |_, _| ()).await)
            };
            if let Some(fault) = future::or(replaced, failed).await {
                self.lose(self.cause_of_loss(fault).await);
                return;
            }
        }
    }

    /// Starts a new VM. A clone is left suspended, and any other is ready for its `Setup`.
    pub async fn launch(self, source: Source) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        let limits = machine.vm.design.host_limits(&shard.settings, Some(&sandbox.description));
        machine.blocking(shard, move |vm| vm.furnish(limits)).await?.map_err(|error| self.failure(error))?;
        match source {
            Source::Fork(snapshot) => {
                self.start(snapshot).await?.map_err(|error| self.failure(error))?;
                self.connect().await
            }
            Source::Template => {
                self.start_from_template().await?;
                self.connect().await?;
                self.wake().await?;
                let assembly = machine.vm.design.assembly(&sandbox.description, self.window()?);
                sandbox.agent.ask::<Done>(assembly).await.map(drop)
            }
        }
    }

    async fn start_from_template(self) -> Result<()> {
        let mut attempts = 0;
        loop {
            let settings = self.shard.settings.clone();
            let template = templates::get(&settings, &self.machine.vm.design).await;
            let template = template.map_err(|fault| self.failure(fault.message))?;
            attempts += 1;
            match self.start(template.folder.clone()).await? {
                Err(StartError::Refused(_)) if attempts < TEMPLATE_ATTEMPTS => {
                    offload(move || template.discard(&settings))
                        .await
                        .map_err(|error| self.failure(error))?;
                }
                started => return started.map_err(|error| self.failure(error)),
            }
        }
    }

    async fn start(self, snapshot: PathBuf) -> Result<Result<(), StartError>> {
        let layers = self.window()?.files;
        self.machine.blocking(self.shard, |vm| vm.start(Origin::Restore { snapshot }, layers)).await
    }

    fn window(self) -> Result<Window> {
        Window::new(&self.sandbox.image.layers, self.sandbox.layers())
    }

    /// A monitor that cannot be reached has ended, and the sandbox with it.
    async fn connect(self) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        let connect = || {
            let (mut socket, _) =
                shard.settings.site.connect_agent(&sandbox.description.id).map_err(Fault::internal)?;
            if sandbox.agent.is_detached() {
                socket.write_all(&REATTACHMENT).map_err(Fault::internal)?;
            }
            Ok(socket)
        };
        match connect() {
            Ok(socket) => {
                machine.set_socket(Some(socket));
                sandbox.agent.reattach();
                Ok(())
            }
            Err(fault) => Err(self.lose(self.cause_of_loss(fault).await)),
        }
    }

    /// Ends the connection with nothing on its way in either direction.
    async fn disconnect(self) -> Result<()> {
        let agent = &self.sandbox.agent;
        let detach = async {
            let call = agent.call(Detach {}).await?;
            agent.detach();
            call.expect::<Done>().await
        };
        self.sandbox.answered(self.shard, detach).await.map_err(|fault| self.lose(fault.message))?;
        self.machine.set_socket(None);
        Ok(())
    }

    async fn cause_of_loss(self, fault: Fault) -> String {
        let broken = format!("its agent failed ({fault:.256})");
        match self.machine.blocking(self.shard, Vm::last_words).await {
            Ok(Ok((mut words, has_ended))) => {
                words.reason = words.reason.or((!has_ended).then_some(broken));
                words.to_string()
            }
            _ => broken,
        }
    }

    fn lose(self, why: String) -> Fault {
        if self.sandbox.end(Ending::Lost, format_args!("was lost: {why}")) {
            tracing::warn!(sandbox = %self.sandbox.id, "lost");
        }
        self.sandbox.epitaph.get().cloned().expect("it has ended")
    }

    /// The fault for something that the host could not do for the VM.
    fn failure(self, error: impl std::fmt::Display) -> Fault {
        let full = self.shard.disk.check_now(&self.shard.settings.site).err();
        full.unwrap_or_else(|| Fault::new(Code::Unavailable, error.to_string()))
    }
}
