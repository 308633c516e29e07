//! A sandbox that is a microVM or a full VM.
//!
//! Its link to the agent outlasts connections and monitors: it is detached before each snapshot, and taken up
//! by the next connection. So no call notices a pause or a fork any more than it would in a container.

mod changes;
pub mod fork;
mod full;
mod micro;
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
use dsec_vmm::full::Hardware;
use futures_lite::future;
use tokio::sync::Notify;

use self::full::Full;
use super::{Sandbox, describe};
use crate::fullvm;
use crate::microvm::{Berth, Design, Placement, Vm};
use crate::node::Settings;
use crate::runtime::{Watched, on_own_thread};
use crate::shard::Shard;

pub use self::full::{FullGuest, restarted};
pub use self::micro::MicroGuest;

#[derive(Debug)]
pub struct Machine {
    kind: Kind,
    socket: RefCell<Option<Rc<Watched<UnixStream>>>>,
    socket_changed: Notify,
    /// It is a snapshot, and no guest runs.
    is_saved: Cell<bool>,
    /// It was adopted as a snapshot, so its agent has not been told which results the journal has.
    holds_old_steps: Cell<bool>,
}

#[derive(Debug)]
enum Kind {
    Micro(Arc<Vm>),
    Full(Full),
}

/// What a new VM starts from.
#[derive(Debug)]
pub enum Source {
    Template,
    Fork(PathBuf),
    Disk(Hardware),
}

/// What an earlier engine left.
#[derive(Debug)]
pub enum Found {
    Micro { vm: Vm, is_saved: bool },
    Full(Berth),
}

impl Found {
    /// It blocks.
    pub fn find(settings: &Arc<Settings>, sandbox: &SandboxInfo, seat: &Seat) -> dsec_linux::Result<Self> {
        let berth = berth(settings, sandbox, seat);
        if sandbox.backend == describe::FULLVM {
            return berth.adopt().map(|()| Self::Full(berth));
        }
        Vm::find(berth).map(|(vm, is_saved)| Self::Micro { vm, is_saved })
    }
}

impl Machine {
    pub fn micro(settings: &Arc<Settings>, sandbox: &SandboxInfo, design: Design, seat: &Seat) -> Box<Self> {
        Self::new(Kind::Micro(Vm { berth: berth(settings, sandbox, seat), design }.into()), false)
    }

    pub fn full(settings: &Arc<Settings>, sandbox: &SandboxInfo, seat: &Seat) -> Result<Box<Self>> {
        Self::of(Found::Full(berth(settings, sandbox, seat)))
    }

    pub fn of(found: Found) -> Result<Box<Self>> {
        Ok(match found {
            Found::Micro { vm, is_saved } => Self::new(Kind::Micro(vm.into()), is_saved),
            Found::Full(berth) => Self::new(Kind::Full(Full::new(berth)?), false),
        })
    }

    fn new(kind: Kind, is_saved: bool) -> Box<Self> {
        Box::new(Self {
            kind,
            socket: RefCell::default(),
            socket_changed: Notify::new(),
            is_saved: is_saved.into(),
            holds_old_steps: Cell::new(false),
        })
    }

    pub fn is_saved(&self) -> bool {
        self.is_saved.get()
    }

    pub fn has_halted(&self) -> bool {
        matches!(&self.kind, Kind::Full(full) if full.has_halted())
    }

    /// Fails the calls that its monitor has.
    pub fn close(&self, epitaph: &Fault) {
        if let Kind::Full(full) = &self.kind {
            full.monitor.close(epitaph.clone());
        }
    }

    pub async fn remove(&self, shard: &Shard) -> Result<()> {
        let remove = if matches!(self.kind, Kind::Full(_)) { fullvm::remove } else { Berth::remove };
        self.in_berth(shard, remove).await?.map_err(Fault::internal)
    }

    async fn in_berth<T: Send + 'static>(&self, shard: &Shard, work: fn(&Berth) -> T) -> Result<T> {
        match &self.kind {
            Kind::Micro(vm) => {
                let vm = vm.clone();
                on_thread(shard, move || work(&vm.berth)).await
            }
            Kind::Full(full) => {
                let berth = full.berth.clone();
                on_thread(shard, move || work(&berth)).await
            }
        }
    }

    fn set_socket(&self, socket: Option<UnixStream>) {
        self.socket.replace(socket.map(|socket| Watched::new(socket).into()));
        self.socket_changed.notify_waiters();
    }
}

/// Runs `work` to its end, even if the future is dropped.
async fn on_thread<T: Send + 'static>(shard: &Shard, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let _hand = shard.crew.monitors.acquire().await.map_err(Fault::internal)?;
    on_own_thread(move || Ok(work())).await
}

fn berth(settings: &Arc<Settings>, sandbox: &SandboxInfo, seat: &Seat) -> Berth {
    // A new keeper may have fewer cores than the seat was given.
    let cores = seat.cores.iter().filter_map(|index| settings.cores.get(*index as usize).copied()).collect();
    let placement = Placement { seat: seat.number, cores, is_latency_sensitive: sandbox.latency_sensitive };
    Berth::new(settings.clone(), sandbox.id.clone(), placement)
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

    /// Carries its calls, and returns once the sandbox is lost.
    pub async fn carry(self) {
        match self.full() {
            Some(full) => full.carry().await,
            None => drop(self.lose(self.cause_of_loss(self.carry_agent().await).await)),
        }
    }

    /// Carries the agent's calls over each connection in turn, until one fails.
    async fn carry_agent(self) -> Fault {
        loop {
            let (changed, socket) =
                (self.machine.socket_changed.notified(), self.machine.socket.borrow().clone());
            let replaced = async {
                changed.await;
                None
            };
            let failed = async {
                let Some(socket) = socket else { return future::pending().await };
                Some(socket::drive(&self.sandbox.agent(), &*socket, |_, _| ()).await)
            };
            if let Some(fault) = future::or(replaced, failed).await {
                return fault;
            }
        }
    }

    /// Starts a new VM. A clone is left suspended, and any other is ready for its `Setup`.
    pub async fn launch(self, source: Source) -> Result<()> {
        match (&self.machine.kind, source) {
            (Kind::Full(full), Source::Disk(hardware)) => {
                FullGuest { guest: self, full }.launch(hardware).await
            }
            (Kind::Micro(vm), Source::Template) => MicroGuest { guest: self, vm }.launch(None).await,
            (Kind::Micro(vm), Source::Fork(snapshot)) => {
                MicroGuest { guest: self, vm }.launch(Some(snapshot)).await
            }
            _ => unreachable!("each machine is made with its source"),
        }
    }

    /// A monitor that cannot be reached has ended, and the sandbox with it.
    async fn connect(self) -> Result<()> {
        let Self { shard, sandbox, machine } = self;
        let connect = || {
            let (mut socket, _) =
                shard.settings.site.connect_agent(&sandbox.description.id).map_err(Fault::internal)?;
            if sandbox.agent().is_detached() {
                socket.write_all(&REATTACHMENT).map_err(Fault::internal)?;
            }
            Ok(socket)
        };
        match connect() {
            Ok(socket) => {
                machine.set_socket(Some(socket));
                sandbox.agent().reattach();
                Ok(())
            }
            Err(fault) => Err(self.lose(self.cause_of_loss(fault).await)),
        }
    }

    /// Ends the connection with nothing on its way in either direction.
    async fn disconnect(self) -> Result<()> {
        let agent = &self.sandbox.agent();
        let detach = async {
            let call = agent.call(Detach {}).await?;
            agent.detach();
            call.expect::<Done>().await
        };
        // A full VM outlives its agent.
        let failed = |fault: Fault| if self.full().is_some() { fault } else { self.lose(fault.message) };
        self.sandbox.answered(self.shard, detach).await.map_err(failed)?;
        self.machine.set_socket(None);
        Ok(())
    }

    async fn cause_of_loss(self, fault: Fault) -> String {
        let broken = format!("its agent failed ({fault:.256})");
        match self.machine.in_berth(self.shard, Berth::exit_report).await {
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
