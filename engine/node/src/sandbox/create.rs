//! A `Create` call. A sandbox is in the journal before any client has its id.

use std::rc::Rc;
use std::time::Duration;

use dsec_journal::Page;
use dsec_proto::message::{Backend, Born, Create, Done, Pair, Recall, SandboxInfo, Seat, Setup};
use dsec_proto::{Call, Code, Fault, Result, SandboxId, project};
use dsec_sched::{Ending, State};
use dsec_vmm::spec::Accelerator;
use futures_lite::future;
use tracing::debug;

use super::machine::{FullGuest, Machine, Source};
use super::plan::{Plan, cpu_millis};
use super::supervise::{self, Origin};
use super::{Sandbox, Sandboxes, describe, keys};
use crate::fullvm;
use crate::microvm::{Design, Support, Window};
use crate::network::{self, Policy};
use crate::runtime::offload;
use crate::shard::{Patience, Shard, project_of, take_seat, worker};

pub async fn create(shard: &Rc<Shard>, call: &Call, mut request: Create) -> Result<Done> {
    let digest = keys::create_digest(&request);
    if request.worker {
        request.env.push(Pair::new("DSEC_ENDPOINT", worker::ENDPOINT));
    }
    request.attempt.take_if(|_| request.key.is_some());
    let plan = Plan::new(request, shard.settings.defaults, shard.settings.site.scratch_bytes)?;
    let patience = Patience::new(shard, call, plan.timeout, "no sandbox within the timeout");

    let Create { key, attempt, .. } = &plan.request;
    let turn = async { Ok(Turn::take(&shard.sandboxes, key.as_ref().or(attempt.as_ref())).await) };
    let turn = patience.wait(turn, "another create with its key was still under way").await?;
    let info = match recall_born(shard, key.as_deref(), attempt.as_deref()) {
        Some(born) if born.digest != digest || born.info.project != project_of(call) => {
            return Err(keys::conflict(project::unscoped(&born.key.unwrap_or_default()), "create"));
        }
        Some(born) => latest_info(shard, *born.info)?,
        None => make(shard, call, &plan, &patience, digest).await?.info(),
    };
    drop(turn);
    hand_over(shard, call, vec![info], key.is_some()).await
}

/// Describes a sandbox that may have ended, by its id or by the attempt that made it.
pub fn recall(shard: &Shard, request: &Recall) -> Result<SandboxInfo> {
    let born = match &request.sandbox {
        Some(id) => shard.ledger.book().page(id.parse()?).map(Page::born),
        None => recall_born(shard, None, request.attempt.as_deref()),
    };
    latest_info(shard, *born.ok_or_else(|| Fault::new(Code::SandboxNotFound, "no such sandbox"))?.info)
}

fn recall_born(shard: &Shard, key: Option<&str>, attempt: Option<&str>) -> Option<Born> {
    let book = shard.ledger.book();
    let id = key.map_or_else(|| book.sandbox_of_attempt(attempt?), |key| book.sandbox_of_key(key))?;
    // One that was given up a moment ago is not yet dead in the book, but its names are free.
    let is_abandoned =
        |sandbox: Rc<Sandbox>| sandbox.life.borrow().state() == State::Ended(Ending::Abandoned);
    book.page(id).filter(|_| !shard.sandboxes.get(id).is_some_and(is_abandoned)).map(Page::born)
}

fn latest_info(shard: &Shard, at_birth: SandboxInfo) -> Result<SandboxInfo> {
    let id = at_birth.id.parse()?;
    Ok(shard.sandboxes.get(id).map_or_else(
        || {
            let state = if shard.epitaph(id).code == Code::SandboxLost { "lost" } else { "stopped" };
            SandboxInfo { state: state.into(), ..at_birth }
        },
        |sandbox| sandbox.info(),
    ))
}

async fn make(
    shard: &Rc<Shard>,
    call: &Call,
    plan: &Plan,
    patience: &Patience<'_>,
    digest: Option<Vec<u8>>,
) -> Result<Rc<Sandbox>> {
    let project = project_of(call);
    let policy = Policy::new(plan.request.network_rules.clone(), &shard.settings.network)?;
    policy.check_neighbours(project)?;
    let queue_for = plan
        .request
        .queue_for_s
        .map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default().min(2 * plan.timeout));
    queue_for.map_or(Ok(()), |_| crate::cluster::check_not_draining())?;
    let support = match plan.request.backend {
        Backend::MicroVm => {
            Some(patience.wait(Support::get(&shard.settings), "KVM was still being tried").await?)
        }
        _ => None,
    };
    // The image comes first, so that creates which wait for a slow store or registry hold no seat.
    let (image, layers) =
        patience.wait(shard.hold_image(project, &plan.request), "the image was still being fetched").await?;
    let (seat, held) = admit(shard, project, plan.limits.cpu_cores, queue_for, patience).await?;

    let Create { key, attempt, .. } = &plan.request;
    let id = new_id(shard, key.as_deref())?;
    let mut description = describe::description(id, project, plan, &image);
    let (machine, origin) = match support {
        Some(support) => {
            let design =
                Design::new(&shard.settings, &support, &description, &Window::new(&image.layers, &layers)?)?;
            description.emulated = design.is_emulated();
            let machine = Machine::micro(&shard.settings, &description, design, &seat);
            (Some(machine), Origin::Machine { source: Source::Template, seat: held })
        }
        None if plan.request.backend == Backend::FullVm => {
            let (settings, wanted) = (shard.settings.clone(), description.clone());
            let hardware = offload(move || fullvm::hardware(&settings, &wanted)).await?;
            description.emulated = hardware.accelerator == Accelerator::Emulated;
            let machine = Machine::full(&shard.settings, &description, &seat)?;
            (Some(machine), Origin::Machine { source: Source::Disk(hardware), seat: held })
        }
        None => (
            None,
            Origin::Launch { spec: describe::spec(&shard.settings, id, plan, &image, &seat), seat: held },
        ),
    };
    let sandbox = Rc::new(Sandbox::new(description, plan.customize(&image), machine)?);
    let _ = sandbox.layers.set(layers);
    supervise::start(shard, &sandbox, origin);

    let birth = async {
        let link = patience.wait(network::start(shard, &sandbox, policy), "the node's router was slow");
        match FullGuest::of(shard, &sandbox) {
            Some(guest) => {
                _ = Box::pin(future::try_zip(boot(shard, call, &sandbox, guest, patience), link)).await?
            }
            None => _ = future::try_zip(set_up(shard, &sandbox, patience), link).await?,
        }
        let born = Born { key: key.clone(), attempt: attempt.clone(), digest, ..Born::default() };
        record_birth(shard, &sandbox, Born { seat: seat.into(), ..born }, patience).await
    };
    birth.await.inspect_err(|_| abandon(&sandbox))?;
    Ok(sandbox)
}

/// Waits for a seat, which is held for as long as the call is.
pub(super) async fn admit(
    shard: &Rc<Shard>,
    project: &str,
    cpu_cores: f64,
    queue_for: Option<Duration>,
    patience: &Patience<'_>,
) -> Result<(Seat, Call)> {
    let seat = take_seat(shard, project, cpu_millis(cpu_cores).div_ceil(1000), queue_for);
    let seat = patience.wait(seat, "the node is at its limit of sandboxes, or short of memory").await?;
    shard.disk.check_now(&shard.settings.site)?;
    shard.ledger.check_writable().map(|()| seat)
}

pub(super) fn new_id(shard: &Shard, key: Option<&str>) -> Result<SandboxId> {
    let mut random = [0; 10];
    getrandom::fill(&mut random).map_err(Fault::internal)?;
    Ok(SandboxId::new(random, shard.settings.node_id, key.map_or(shard.index, keys::home)))
}

/// Gives the agent the defaults of commands, and waits for the end of the launch.
async fn set_up(shard: &Shard, sandbox: &Sandbox, patience: &Patience<'_>) -> Result<()> {
    let profile = super::protection::load_profile(shard, sandbox).await?;
    // A user database that could not be fetched must not pass for an unknown user.
    let mark = sandbox.layers().mark();
    let ready = async {
        // A container's agent finds this waiting, but a guest has other things to hear first.
        if sandbox.machine.is_some() {
            sandbox.ready_or_ended().await?;
        }
        sandbox.agent().ask::<Done>(Setup { profile, ..setup_of(shard, sandbox) }).await?;
        sandbox.ready_or_ended().await
    };
    let ready = patience.wait(ready, "the node is busy starting sandboxes").await;
    sandbox.layers().check_since(mark).and(ready)
}

/// The same for a full VM, which may reboot on its way up.
async fn boot(
    shard: &Shard,
    call: &Call,
    sandbox: &Sandbox,
    guest: FullGuest<'_>,
    patience: &Patience<'_>,
) -> Result<()> {
    let mark = sandbox.layers().mark();
    let greet = async {
        loop {
            match sandbox.agent().ask::<Done>(setup_of(shard, sandbox)).await {
                Err(fault) if fault == super::machine::restarted() => {}
                Err(fault) if fault.code == Code::Unsupported => return Ok(()),
                outcome => return outcome.map(drop),
            }
        }
    };
    let booted = async {
        patience.wait(sandbox.ready_or_ended(), "the node is busy starting sandboxes").await?;
        match patience.wait(future::try_zip(greet, guest.until_booted()), "it was booting").await {
            Err(fault)
                if matches!(fault.code, Code::Overloaded | Code::SandboxLost) && !sandbox.has_ended() =>
            {
                Err(guest.autopsy(call, patience.timeout).await?)
            }
            outcome => outcome.map(drop),
        }
    };
    let booted = booted.await;
    sandbox.layers().check_since(mark).and(booted)
}

pub(super) fn setup_of(shard: &Shard, sandbox: &Sandbox) -> Setup {
    let SandboxInfo { protected_paths, pids_limit, boot, .. } = &sandbox.description;
    Setup {
        orphan_timeout_s: shard.settings.orphan_timeout_s,
        protected_paths: protected_paths.clone(),
        pids_limit: boot.as_ref().map(|_| *pids_limit),
        ..super::setup(&sandbox.image)
    }
}

/// Completes `born` with what the sandbox itself knows. Once that is in the journal, it takes calls.
pub(super) async fn record_birth(
    shard: &Shard,
    sandbox: &Sandbox,
    born: Born,
    patience: &Patience<'_>,
) -> Result<()> {
    sandbox.epitaph.get().cloned().map_or(Ok(()), Err)?;
    shard.ledger.append(Born {
        info: sandbox.network.record(sandbox.description.clone()).into(),
        image: serde_json::to_string(&sandbox.image).map_err(Fault::internal)?,
        lazy_keeper: if sandbox.layers().is_lazy() { shard.settings.keeper_id } else { 0 },
        ..born
    })?;
    patience.wait(shard.ledger.commit(), "the node's journal was slow").await?;
    sandbox.life.borrow_mut().started(shard.timer.now());
    Ok(())
}

/// Until a client confirms that it has the ids, nobody could stop the sandboxes, unless they have a key.
pub(super) async fn hand_over(
    shard: &Shard,
    call: &Call,
    infos: Vec<SandboxInfo>,
    has_key: bool,
) -> Result<Done> {
    let live = |info: &SandboxInfo| shard.sandboxes.get(info.id.parse().ok()?);
    let sandboxes: Vec<_> = infos.iter().filter_map(live).collect();
    let confirmed = async {
        for info in infos {
            call.send(info).await?;
        }
        call.expect::<Done>().await
    };
    sandboxes.iter().for_each(|sandbox| sandbox.claims.update(|count| count + 1));
    let outcome = match sandboxes.first() {
        Some(sandbox) if !has_key => sandbox.unless_ended(confirmed).await,
        _ => confirmed.await,
    };
    if outcome.as_ref().is_err_and(|fault| !has_key || fault.code == Code::Cancelled) {
        sandboxes.iter().for_each(|sandbox| sandbox.claims.update(|count| count - 1));
        sandboxes.iter().filter(|sandbox| sandbox.claims.get() == 0).for_each(|sandbox| abandon(sandbox));
    }
    outcome
}

pub(super) fn abandon(sandbox: &Sandbox) {
    if sandbox.end(Ending::Abandoned, "was given up by its creator") {
        debug!(sandbox = %sandbox.id, "abandoned");
    }
}

/// Creates with the same key or attempt go one at a time.
pub struct Turn<'a> {
    sandboxes: &'a Sandboxes,
    name: &'a String,
}

impl<'a> Turn<'a> {
    pub async fn take(sandboxes: &'a Sandboxes, name: Option<&'a String>) -> Option<Self> {
        let name = name?;
        while !sandboxes.creating.borrow_mut().insert(name.clone()) {
            sandboxes.created.notified().await;
        }
        Some(Self { sandboxes, name })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.sandboxes.creating.borrow_mut().remove(self.name);
        self.sandboxes.created.notify_waiters();
    }
}
