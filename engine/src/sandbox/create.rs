//! A `Create` call, and the task that then sees the sandbox through to its removal.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::UNIX_EPOCH;

use dsec_image::Image;
use dsec_proto::message::{Create, Done, SandboxInfo, Seat};
use dsec_proto::mux::Mux;
use dsec_proto::{Call, Fault, Link, Result, SandboxId, socket};
use dsec_sched::{Ending, Lifecycle};
use futures_lite::future;
use tokio::sync::SetOnce;
use tracing::{debug, error, info, warn};

use super::Sandbox;
use super::container::{self, Container};
use super::plan::{Plan, cpu_millis};
use super::standstill::Standstill;
use crate::images::DEFAULT_PROJECT;
use crate::layers::Held;
use crate::runtime;
use crate::shard::{Patience, Shard, take_seat};

pub async fn create(shard: &Rc<Shard>, call: &Call, request: Create) -> Result<Done> {
    let plan = Plan::new(request, shard.settings.defaults, shard.settings.site.scratch_bytes)?;
    let patience = Patience::new(shard, call, plan.timeout, "no sandbox within the timeout");

    let cores = cpu_millis(plan.limits.cpu_cores).div_ceil(1000);
    let image = async {
        let image = shard.images.compose(&plan.request).await?;
        shard.layers.hold(&image.layers).await.map(|layers| (image, layers))
    };
    // The image comes first, so that creates which wait for a slow store or registry hold no seat.
    let (image, layers) = patience.wait(image, "the image was still being fetched").await?;
    let (seat, held) =
        patience.wait(take_seat(shard, cores), "the node is at its limit of sandboxes").await?;
    shard.disk.check_now(&shard.settings.site)?;

    let sandbox = Rc::new(describe(shard, &plan, &image, layers)?);
    shard.sandboxes.add(&sandbox);
    runtime::spawn(supervise(
        shard.clone(),
        sandbox.clone(),
        spec(shard, &sandbox, &plan, &image, &seat),
        held,
    ));

    // Until the client confirms that it has the id, nobody else could stop the sandbox.
    let hand_over = async {
        // A user database that could not be fetched must not pass for an unknown user.
        let mark = sandbox.layers.mark();
        let setup = patience
            .wait(
                sandbox.agent.ask::<Done>(super::setup(&sandbox.image)),
                "the node is busy starting sandboxes",
            )
            .await;
        sandbox.layers.check_since(mark).and(setup)?;
        sandbox.life.borrow_mut().started(shard.timer.now());
        call.send(sandbox.info()).await?;
        future::or(call.expect::<Done>(), async { Err(sandbox.epitaph.wait().await.clone()) }).await
    };
    let outcome = hand_over.await;
    if outcome.is_err() && sandbox.end(Ending::Abandoned, "was given up by its creator") {
        debug!(sandbox = %sandbox.id, "abandoned");
    }
    outcome
}

fn describe(shard: &Shard, plan: &Plan, image: &Image, layers: Held) -> Result<Sandbox> {
    let mut random = [0; 10];
    getrandom::fill(&mut random).map_err(Fault::internal)?;
    let id = SandboxId::new(random, shard.settings.node_id, shard.index);
    let description = SandboxInfo {
        id: id.to_string(),
        project: DEFAULT_PROJECT.into(),
        backend: "container".into(),
        image: image.name.clone(),
        state: String::new(),
        labels: plan.request.labels.clone(),
        created_unix_s: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        memory_limit_mb: plan.limits.memory_mb,
        cpu_cores_limit: plan.limits.cpu_cores,
        pids_limit: plan.limits.pids,
        disk_limit_mb: plan.limits.disk_mb,
        ttl_running_stop_s: plan.limits.time_to_live.as_secs_f64(),
        running_calls: 0,
        warnings: plan.warnings(),
        workspace: plan.request.workspace.clone(),
        toolkits: plan.request.toolkits.clone(),
        ..SandboxInfo::default()
    };
    Ok(Sandbox {
        id,
        description,
        image: plan.customize(image),
        layers,
        life: RefCell::new(Lifecycle::new(plan.limits.time_to_live)),
        standstill: Standstill::default(),
        agent: Link::new(Mux::caller(None)?),
        epitaph: SetOnce::new(),
        removed: SetOnce::new(),
    })
}

fn spec(shard: &Shard, sandbox: &Sandbox, plan: &Plan, image: &Image, seat: &Seat) -> container::Spec {
    container::Spec {
        id: sandbox.id.to_string(),
        role: container::Role::Sandbox,
        seat: seat.number,
        layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
        limits: dsec_container::Limits {
            memory_bytes: plan.limits.memory_mb << 20,
            cpu_millis: shard.settings.cpu_quota(cpu_millis(plan.limits.cpu_cores)),
            pids: plan.limits.pids,
        },
        disk_bytes: plan.limits.disk_mb << 20,
        cores: shard.settings.cores_of(seat),
        worker: plan.request.worker,
    }
}

/// Never cancelled, so whatever it makes, it removes. The seat is free only after that.
async fn supervise(shard: Rc<Shard>, sandbox: Rc<Sandbox>, spec: container::Spec, seat: Call) {
    let mut container = Container::default();
    let live = async {
        let (socket, launch) = container.launch(&shard, &spec, sandbox.epitaph.wait()).await?;
        // The agent finds its first requests waiting. If the launch fails, that says more than the broken socket.
        let launch = async { launch.await.map_err(|fault| sandbox.end_with(Ending::Abandoned, fault)) };
        let (_, why) = future::zip(launch, run(&shard, &sandbox, &socket)).await;
        Ok(why)
    };
    match live.await {
        Ok(None) => {}
        Ok(Some(why)) => {
            if sandbox.end(Ending::Lost, format_args!("was lost: its agent failed ({why:.256})")) {
                warn!(sandbox = %sandbox.id, "lost");
            }
        }
        Err(fault) => drop(sandbox.end_with(Ending::Abandoned, fault)),
    }

    if let Err(fault) = container.remove(&shard.settings, spec.id).await {
        error!(sandbox = %sandbox.id, %fault, "cannot remove a sandbox");
    }
    drop(seat);
    shard.sandboxes.bury(sandbox.id, sandbox.epitaph.wait().await.clone());
    let _ = sandbox.removed.set(());
}

/// Carries the agent's calls until the sandbox ends, or gives the reason that the agent could not be reached.
async fn run(shard: &Shard, sandbox: &Sandbox, socket: &impl socket::Socket) -> Option<Fault> {
    debug!(sandbox = %sandbox.id, image = sandbox.description.image, "launching");
    let ended = async {
        future::or(async { _ = sandbox.epitaph.wait().await }, expire(shard, sandbox)).await;
        None
    };
    future::or(ended, async { Some(socket::drive(&sandbox.agent, socket, |_, _| ()).await) }).await
}

async fn expire(shard: &Shard, sandbox: &Sandbox) {
    let next_check = || sandbox.life.borrow().next_check(shard.timer.now());
    while let Some(time) = next_check() {
        shard.timer.sleep_until(time).await;
    }
    let ttl_s = sandbox.description.ttl_running_stop_s;
    sandbox.end(
        Ending::Expired,
        format_args!("was stopped after it was idle for its ttl_running_stop of {ttl_s} s"),
    );
    info!(sandbox = %sandbox.id, ttl_s, "expired");
}
