//! A sandbox that is a full VM. It has a second link, to its monitor, and a guest that may reboot, halt or have no agent.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dsec_image::Image;
use dsec_proto::guest::{Flush, Link, MachineState, ReadDisk, Setup, WatchMachine};
use dsec_proto::limits::MAX_SCREENSHOT_BYTES;
use dsec_proto::message::{
    Blame, Boot, Chunk, ConsoleOutput, Done, Exec, Pause, ReadConsole, Resume, Screenshot,
};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Code, Fault, Result, socket};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::spec::SandboxSpec;
use dsec_sched::stall::Sample;
use dsec_vmm::full::Hardware;
use dsec_vmm::spec::Accelerator;
use futures_lite::future;
use tokio::sync::SetOnce;
use tracing::info;

use super::machine;
use crate::backend::context::Context;
use crate::backend::interface::{
    Cancellation, Diagnosis, Exclusive, Instance, Interruption, Progress, Template,
};
use crate::backend::pack::{self, Job};
use crate::backend::process_tree;
use crate::backend::vm::{Guest, Resources, with_stream};
use crate::host::Host;
use crate::layers::Held;
use crate::network::{Policy, Port};
use crate::runtime::{self, Watched, offload};

/// So that a guest which hangs up at once keeps no shard busy.
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// For a last look at a guest that has not booted.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct FullVm {
    guest: Guest,
    /// Until its launch.
    hardware: RefCell<Option<Hardware>>,
    monitor: Link,
    socket: SetOnce<Watched<UnixStream>>,
    is_booting: Cell<bool>,
    /// Why. The sandbox then lives on as its disk.
    halted: RefCell<Option<Fault>>,
}

pub async fn template(
    host: Rc<Host>,
    spec: &SandboxSpec,
    (image, layers): (Image, Held),
) -> Result<Template> {
    let (settings, spec) = (host.settings.clone(), spec.clone());
    let hardware = offload(move || machine::hardware(&settings, &spec)).await?;
    let is_emulated = hardware.accelerator == Accelerator::Emulated;
    let instantiate = move |context: Rc<Context>| {
        let resources = Resources::of(&host.settings, &context.about);
        Ok(Rc::new(FullVm::new(host.clone(), context, resources, Some(hardware.clone()))?) as _)
    };
    Ok(Template { image, layers: Some(layers.into()), is_emulated, instantiate: Box::new(instantiate) })
}

impl FullVm {
    pub fn new(
        host: Rc<Host>,
        context: Rc<Context>,
        resources: Arc<Resources>,
        hardware: Option<Hardware>,
    ) -> Result<Self> {
        Ok(Self {
            guest: Guest::new(host, context, resources),
            hardware: hardware.into(),
            monitor: Link::new(Mux::caller(None)?),
            socket: SetOnce::new(),
            is_booting: Cell::new(false),
            halted: RefCell::default(),
        })
    }

    fn boot(&self) -> Boot {
        self.guest.context.about.spec.boot.as_deref().cloned().unwrap_or_default()
    }

    /// No launcher has limited its agent's commands.
    fn setup(&self) -> Setup {
        let Guest { host, context, .. } = &self.guest;
        Setup {
            pids_limit: Some(context.about.spec.pids_limit),
            ..context.setup(host.settings.orphan_timeout_s)
        }
    }

    async fn turn_on(&self) -> Result<()> {
        let guest @ Guest { host, context, .. } = &self.guest;
        let (spec, hardware) =
            (context.about.spec.clone(), self.hardware.take().expect("it is launched once"));
        let layers = context.layers().into_iter().flat_map(Held::files).map(PathBuf::from).collect();
        let started = guest.on_thread(move |resources| machine::start(resources, &spec, hardware, layers));
        started.await?.map_err(|error| host.failure(error))?;
        self.reach_monitor().await?;
        guest.connect().await
    }

    /// Gives the agent its setup. The guest may reboot on its way up.
    async fn greet(&self) -> Result<()> {
        loop {
            match self.guest.context.agent().ask::<Done>(self.setup()).await {
                Err(fault) if fault == restarted() => {}
                Err(fault) if fault.code == Code::Unsupported => return Ok(()),
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Comes before all else that is asked of a monitor, and learns what state it is in.
    async fn reach_monitor(&self) -> Result<()> {
        let Guest { host, context, resources, is_saved, .. } = &self.guest;
        let resources = resources.clone();
        let socket =
            offload(move || machine::connect(&resources)).await.map_err(|error| host.failure(error))?;
        let _ = self.socket.set(Watched::new(socket));
        if self.boot().without_agent {
            let message = "this full VM has no agent, so it has only its screen, its console and its ports";
            context.agent().close(Fault { had_no_effect: true, ..Fault::new(Code::Unsupported, message) });
        }
        match self.state().await {
            Ok(state) => is_saved.set(state.is_saved),
            Err(fault) if fault.code == Code::SandboxLost => self.note_halt(fault),
            Err(fault) => return Err(fault),
        }
        Ok(())
    }

    /// Fails what was asked of the last agent, and makes ready for the next. Calls wait for that one.
    async fn start_over(&self) {
        let guest @ Guest { context, .. } = &self.guest;
        let renew = async {
            let link = Link::new(Mux::caller(None)?);
            let setup = link.call(self.setup()).await?;
            runtime::spawn(async move { drop(setup.expect::<Done>().await) });
            if !self.has_halted() && context.end_reason().is_none() {
                info!(sandbox = context.about.name, "its agent has gone");
                guest.set_socket(None);
                context.replace_agent(link).close(restarted());
                context.timer().sleep(RECONNECT_PAUSE).await;
                guest.connect().await?;
            }
            Ok::<_, Fault>(())
        };
        // It fails only with the sandbox.
        let _ = renew.await;
    }

    async fn state(&self) -> Result<MachineState> {
        self.monitor.ask(WatchMachine {}).await
    }

    fn note_halt(&self, fault: Fault) {
        let (why, name) = (format!("{:.20000}", fault.message), &self.guest.context.about.name);
        if self.halted.replace(Some(Fault { message: why.clone(), ..fault.clone() })).is_none() {
            info!(sandbox = name, "halted");
            let message =
                format!("sandbox {name} has halted, and only pack_diff can still save its disk: {why}");
            self.guest.context.agent().close(Fault { message, ..fault });
            self.guest.has_agent.set(false);
            self.guest.set_socket(None);
        }
    }

    async fn tell_monitor(&self, order: impl Into<dsec_proto::guest::Body>) -> Result<()> {
        self.monitor.ask::<Done>(order).await.map(drop).map_err(|fault| self.guest.host.failure(fault))
    }

    /// One that has halted has no memory to save.
    async fn save_now(&self) -> Result<Freed> {
        if self.has_halted() {
            self.guest.memory().await
        } else {
            self.guest.save_with(self.tell_monitor(Pause::default())).await
        }
    }

    async fn restore(&self) -> Result<()> {
        self.guest.restore_with(self.tell_monitor(Resume::default())).await.map(drop)
    }
}

#[async_trait(?Send)]
impl Instance for FullVm {
    async fn launch(&self, policy: Policy, progress: &Progress) -> Result<Vec<Exec>> {
        let context = &self.guest.context;
        let launch = async {
            self.turn_on().await?;
            progress.set("it was booting");
            self.is_booting.set(true);
            let booted = future::try_zip(self.greet(), self.monitor.ask::<Done>(self.boot()));
            future::try_zip(booted, context.network.start(policy)).await?;
            self.is_booting.set(false);
            Ok(Vec::new())
        };
        context.unless_ended(launch).await
    }

    /// It resolves once the monitor has gone.
    async fn carry(&self) -> String {
        let halts = async {
            let watch = async {
                let call = self.monitor.call(WatchMachine {}).await?;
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
                self.guest.set_socket(None);
                // The link may have failed with the guest, or with the monitor.
                if self.state().await.is_ok() {
                    self.start_over().await;
                }
            }
        };
        let calls = async { socket::drive(&self.monitor, self.socket.wait().await, |_, _| ()).await };
        self.guest.cause_of_loss(future::or(calls, future::or(halts, restarts)).await).await
    }

    fn close(&self, reason: &Fault) {
        self.monitor.close(reason.clone());
    }

    async fn rejoin(&self, may_stay_saved: bool) -> Result<Rejoined> {
        let context = &self.guest.context;
        self.reach_monitor().await?;
        if !self.guest.reach_agent(may_stay_saved, || self.restore()).await? {
            return Ok(Rejoined::Saved);
        }
        let agent = context.agent();
        match context.answered(context.held_steps()).await {
            Ok(held) => Ok(Rejoined::Holding(held)),
            Err(fault) if context.end_reason().is_some() => Err(fault),
            Err(fault) if fault.code == Code::Unavailable => {
                // A link that has been closed was replaced already.
                if agent.flushed().await.is_ok() {
                    self.start_over().await;
                }
                Ok(Rejoined::Restarted(restarted()))
            }
            Err(fault) => Ok(Rejoined::Restarted(fault)),
        }
    }

    async fn settle(&self, is_paused: bool) -> Result<bool> {
        self.guest.settle_with(is_paused, self.save_now()).await
    }

    async fn freeze(&self) -> Result<()> {
        self.guest.suspend().await
    }

    async fn thaw(&self) -> Result<()> {
        self.guest.wake().await
    }

    async fn reclaim(&self, interruption: Interruption) -> Result<Freed> {
        process_tree::reclaim(&self.guest.host, &self.guest.context, interruption).await
    }

    async fn save(&self) -> Option<Result<Freed>> {
        Some(self.save_now().await)
    }

    async fn load(&self) -> Result<()> {
        process_tree::prefetch(&self.guest.host, &self.guest.context).await;
        self.restore().await
    }

    async fn remove(&self) -> Result<()> {
        self.guest.on_thread(machine::remove).await?.map_err(Fault::internal)
    }

    /// Its clock stands still with it, so its commands lose no time.
    async fn pack(&self, job: Job, _exclusive: Exclusive) -> Result<Image> {
        let Guest { host, context, has_agent, .. } = &self.guest;
        if job.paths.is_some() {
            return Err(Fault::invalid("a full VM is packed as a whole disk, so it takes no paths"));
        }
        if has_agent.get() {
            let cancelled = async {
                job.cancellation.wait().await;
                Err(Fault::new(Code::Cancelled, "the call was cancelled"))
            };
            let flushed = future::or(cancelled, context.agent().ask::<Done>(Flush {})).await;
            // A guest that has halted meanwhile has written all that it will.
            flushed.map(drop).or_else(|fault| if self.has_halted() { Ok(()) } else { Err(fault) })?;
        }
        let (kept, store) = (dsec_image::disk::layers_to_keep(&job.layers), host.images.store().clone());
        let changes =
            self.monitor.call(ReadDisk { kept_layers: kept.try_into().map_err(Fault::internal)? }).await?;
        with_stream(&context.stillness, changes, move |changes| job.publish_disk(&store, kept, changes)).await
    }

    /// Its forks boot its disk as it is now.
    async fn snapshot(&self, exclusive: Exclusive, cancellation: Cancellation) -> Result<Template> {
        let (host, about) = (&self.guest.host, &self.guest.context.about);
        let packed =
            pack::for_forks(host, about, cancellation, async |job| self.pack(job, exclusive).await).await?;
        template(host.clone(), &about.spec, packed).await
    }

    fn link_for(&self, request: &Body) -> Option<Link> {
        let is_for_card = matches!(request, Body::Connect(_)) && self.boot().without_agent;
        (is_for_card || request.is_for_peripherals()).then(|| self.monitor.clone())
    }

    async fn diagnose(&self, timeout: Duration) -> Option<Diagnosis> {
        let (context, mut screenshot) = (&self.guest.context, Vec::new());
        if !self.is_booting.get() || context.end_reason().is_some() {
            return None;
        }
        let look = async {
            let console: ConsoleOutput = self.monitor.ask(ReadConsole::default()).await?;
            let call = self.monitor.call(Screenshot::default()).await?;
            while let Ok(Some(Chunk { data, .. })) = call.next_item().await
                && screenshot.len() < MAX_SCREENSHOT_BYTES
            {
                screenshot.extend(data);
            }
            Ok::<_, Fault>(dsec_vmm::control::last_lines(&console.data))
        };
        let lines = context.timer().before(context.timer().now() + DIAGNOSIS_TIMEOUT, look).await;
        let advice =
            if self.boot().without_agent { "" } else { " (for a disk without the agent, say agent=False)" };
        let message = match (&*self.halted.borrow(), lines.transpose().ok()?.unwrap_or_default()) {
            (Some(halted), _) => format!("the disk did not boot: {halted}"),
            (None, lines) => format!(
                "the disk did not boot within the timeout of {timeout:?}{advice}; the console's last lines:\n{lines}"
            ),
        };
        Some(Diagnosis { fault: Fault::new(Code::BootFailed, message), screenshot })
    }

    fn is_saved(&self) -> bool {
        self.guest.is_saved.get()
    }

    fn has_halted(&self) -> bool {
        self.halted.borrow().is_some()
    }

    async fn sample(&self) -> Result<Sample> {
        crate::backend::vm::sample(&self.guest.host, &self.guest.context).await
    }
}

#[async_trait(?Send)]
impl Port for FullVm {
    /// The monitor's is the sandbox's.
    async fn namespace(&self) -> Result<Option<OwnedFd>> {
        let resources = self.guest.resources.clone();
        offload(move || machine::monitor(&resources))
            .await
            .map(Some)
            .map_err(|error| self.guest.host.failure(error))
    }
}

/// Only the guest's own root can do either.
fn restarted() -> Fault {
    let message = "the guest rebooted, or its agent was killed, while the call was under way";
    Fault { blame: Blame::Workload, ..Fault::new(Code::Unavailable, message) }
}
