//! What a full VM adds: a second link, to its monitor, and a guest that may reboot, halt or have no agent.

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::limits::MAX_SCREENSHOT_BYTES;
use dsec_proto::message::{
    Boot, Chunk, ConsoleOutput, Done, MachineState, ReadConsole, Screenshot, Stream, WatchMachine,
};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Call, Code, Fault, Link, Result, socket};
use dsec_vmm::full::Hardware;
use futures_lite::future;
use tokio::sync::SetOnce;
use tracing::info;

use super::{Guest, Kind};
use crate::fullvm;
use crate::microvm::Berth;
use crate::runtime::{self, Watched, offload};
use crate::sandbox::{Sandbox, create};
use crate::shard::Shard;

/// So that a guest which hangs up at once keeps no shard busy.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// For a last look at a guest that has not booted.
const AUTOPSY_PATIENCE: Duration = Duration::from_secs(30);

const RESTARTED: &str = "the guest rebooted, or its agent was killed, while the call was under way";

#[derive(Debug)]
pub struct Full {
    pub(super) berth: Arc<Berth>,
    pub(super) monitor: Link,
    socket: SetOnce<Watched<UnixStream>>,
    /// Why. The sandbox then lives on as its disk.
    halted: RefCell<Option<Fault>>,
}

impl Full {
    pub fn new(berth: Berth) -> Result<Self> {
        let monitor = Link::new(Mux::caller(None)?);
        Ok(Self { berth: berth.into(), monitor, socket: SetOnce::new(), halted: RefCell::default() })
    }

    pub fn has_halted(&self) -> bool {
        self.halted.borrow().is_some()
    }
}

/// A sandbox that is a full VM.
#[derive(Clone, Copy, Debug)]
pub struct FullGuest<'a> {
    pub(super) guest: Guest<'a>,
    pub(super) full: &'a Full,
}

impl<'a> FullGuest<'a> {
    pub fn of(shard: &'a Shard, sandbox: &'a Sandbox) -> Option<Self> {
        Guest::of(shard, sandbox)?.full()
    }

    /// The link that answers `request`, if that is not the agent's.
    pub fn link_for(self, request: &Body) -> Option<&'a Link> {
        let is_for_card = matches!(request, Body::Connect(_)) && self.boot().without_agent;
        (is_for_card || request.is_for_peripherals()).then_some(&self.full.monitor)
    }

    /// A pidfd of a process in its network namespace.
    pub async fn network(self) -> Result<OwnedFd> {
        let berth = self.full.berth.clone();
        offload(move || fullvm::monitor(&berth)).await.map_err(|error| self.guest.failure(error))
    }

    /// Waits for what the create named besides the agent.
    pub async fn until_booted(self) -> Result<()> {
        self.full.monitor.ask::<Done>(self.boot()).await.map(drop)
    }

    /// Sends `call` the last screen of a guest that is on but has not booted, and gives the fault that says so.
    pub async fn autopsy(self, call: &Call, timeout: Duration) -> Result<Fault> {
        let (monitor, timer) = (&self.full.monitor, &self.guest.shard.timer);
        let look = async {
            let console: ConsoleOutput = monitor.ask(ReadConsole::default()).await?;
            let (screenshot, mut bytes) = (monitor.call(Screenshot::default()).await?, 0);
            while let Ok(Some(Chunk { data, .. })) = screenshot.next_item().await
                && bytes < MAX_SCREENSHOT_BYTES
            {
                bytes += data.len();
                call.send_bytes(Stream::Data, &data).await?;
            }
            Ok(dsec_vmm::control::last_lines(&console.data))
        };
        let lines: Result<_> =
            timer.before(timer.now() + AUTOPSY_PATIENCE, look).await.unwrap_or(Ok(String::new()));
        let advice =
            if self.boot().without_agent { "" } else { " (for a disk without the agent, say agent=False)" };
        let message = match (&*self.full.halted.borrow(), lines?) {
            (Some(halted), _) => format!("the disk did not boot: {halted}"),
            (None, lines) => {
                format!(
                    "the disk did not boot within the timeout of {timeout:?}{advice}; the console's last lines:\n{lines}"
                )
            }
        };
        Ok(Fault::new(Code::BootFailed, message))
    }

    pub(super) fn boot(self) -> Boot {
        self.guest.sandbox.description.boot.as_deref().cloned().unwrap_or_default()
    }

    pub(super) async fn launch(self, hardware: Hardware) -> Result<()> {
        let Guest { shard, sandbox, .. } = self.guest;
        let (berth, description) = (self.full.berth.clone(), sandbox.description.clone());
        let layers = sandbox.layers().files().map(PathBuf::from).collect();
        let started = super::on_thread(shard, move || fullvm::start(&berth, &description, hardware, layers));
        started.await?.map_err(|error| self.guest.failure(error))?;
        self.reach_monitor().await?;
        if self.guest.has_agent() { self.guest.connect().await } else { Ok(()) }
    }

    /// Comes before all else that is asked of a monitor, and learns what state it is in.
    pub(super) async fn reach_monitor(self) -> Result<()> {
        let Guest { sandbox, machine, .. } = self.guest;
        let berth = self.full.berth.clone();
        let socket =
            offload(move || fullvm::connect(&berth)).await.map_err(|error| self.guest.failure(error))?;
        let _ = self.full.socket.set(Watched::new(socket));
        if self.boot().without_agent {
            let message = "this full VM has no agent, so it has only its screen, its console and its ports";
            sandbox.agent().close(Fault { had_no_effect: true, ..Fault::new(Code::Unsupported, message) });
        }
        match self.state().await {
            Ok(state) => machine.is_saved.set(state.is_saved),
            Err(fault) if fault.code == Code::SandboxLost => self.note_halt(fault),
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    /// Carries both links. It returns once the monitor has gone, and the sandbox with it.
    pub(super) async fn carry(self) {
        let Full { monitor, socket, .. } = self.full;
        let halts = async {
            let watch = async {
                let call = monitor.call(WatchMachine {}).await?;
                call.expect::<MachineState>().await?;
                call.expect::<Done>().await
            };
            if let Some(fault) = watch.await.err().filter(|fault| fault.code == Code::SandboxLost) {
                self.note_halt(fault);
            }
            future::pending().await
        };
        let restarts = async {
            loop {
                self.guest.carry_agent().await;
                self.guest.machine.set_socket(None);
                // The link may have failed with the guest, or with the monitor.
                if self.state().await.is_ok() {
                    self.start_over().await;
                }
            }
        };
        let calls = async { socket::drive(monitor, socket.wait().await, |_, _| ()).await };
        let fault = future::or(calls, future::or(halts, restarts)).await;
        self.guest.lose(self.guest.cause_of_loss(fault).await);
    }

    /// Fails what was asked of the last agent, and makes ready for the next. Calls wait for that one.
    pub(super) async fn start_over(self) {
        let Guest { shard, sandbox, .. } = self.guest;
        let renew = async {
            let link = Link::new(Mux::caller(None)?);
            let setup = link.call(create::setup_of(shard, sandbox)).await?;
            runtime::spawn(async move { drop(setup.expect::<Done>().await) });
            if !self.full.has_halted() && !sandbox.has_ended() {
                info!(sandbox = %sandbox.id, "its agent has gone");
                self.guest.machine.set_socket(None);
                sandbox.agent.replace(link).close(restarted());
                shard.timer.sleep(RECONNECT_PAUSE).await;
                self.guest.connect().await?;
            }
            Ok::<_, Fault>(())
        };
        // It fails only with the sandbox.
        let _ = renew.await;
    }

    async fn state(self) -> Result<MachineState> {
        self.full.monitor.ask(WatchMachine {}).await
    }

    fn note_halt(self, fault: Fault) {
        let Guest { sandbox, machine, .. } = self.guest;
        let why = format!("{:.20000}", fault.message);
        if self.full.halted.replace(Some(Fault { message: why.clone(), ..fault })).is_none() {
            info!(sandbox = %sandbox.id, "halted");
            let message = format!(
                "sandbox {} has halted, and only pack_diff can still save its disk: {why}",
                sandbox.id
            );
            sandbox.agent().close(Fault::new(Code::SandboxLost, message));
            machine.set_socket(None);
        }
    }
}

impl<'a> Guest<'a> {
    pub(super) fn full(self) -> Option<FullGuest<'a>> {
        let Kind::Full(full) = &self.machine.kind else { return None };
        Some(FullGuest { guest: self, full })
    }

    /// Whether there is one to ask.
    pub(super) fn has_agent(self) -> bool {
        self.full().is_none_or(|guest| !guest.boot().without_agent && !guest.full.has_halted())
    }
}

pub fn restarted() -> Fault {
    Fault::new(Code::Unavailable, RESTARTED)
}
