//! Which shard answers a request, and which of its parts.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;

use dsec_proto::limits::MAX_MOUNTS;
use dsec_proto::link::Received;
use dsec_proto::message::{Create, Done, Paused, SandboxInfo, Stopped};
use dsec_proto::misses::counted;
use dsec_proto::shard::{self, Admit, Lend, Lent, Recall};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, project, search};
use dsec_sched::keys;
use futures_util::future::try_join_all;
use tracing::{debug, error};

use super::{Shard, housekeeping};
use crate::borrowed::Handle;
use crate::host::unavailable;
use crate::{cluster, metrics};

/// A call that came by a lane, so a new create is on its shard already.
pub async fn from_client(shard: Rc<Shard>, call: Call, request: Body) {
    match check_keys(&request) {
        Ok(()) if matches!(request, Body::AwaitCharge(_)) => cluster::quotas::take_offer(call),
        Ok(()) => answer_client(&shard, call, request, true).await,
        Err(fault) => call.finish(Err::<Body, _>(fault)),
    }
}

pub fn check_keys(request: &Body) -> Result<()> {
    match request {
        Body::Create(create) => {
            keys::check(create.key.as_deref()).and(keys::check(create.attempt.as_deref()))
        }
        Body::Fork(fork) => keys::check(fork.attempt.as_deref()),
        Body::Exec(exec) => keys::check(exec.key.as_deref()),
        Body::OpenSession(open) => keys::check(open.key.as_deref()),
        _ => Ok(()),
    }
}

pub async fn answer_client(shard: &Rc<Shard>, call: Call, request: Body, is_placed: bool) {
    let (name, start) = (request.name(), shard.host.timer.now());
    let is_upkeep = matches!(
        request,
        Body::Poll(_) | Body::Locate(_) | Body::Claim(_) | Body::KeyBatch(_) | Body::Book(_)
    );
    let may_miss = request.may_miss_image();
    let outcome = route(shard, &call, request, is_placed).await;
    match &outcome {
        Err(fault) if fault.code == Code::Internal => error!(call = name, %fault, "a call failed"),
        Err(fault) => debug!(call = name, %fault, "a call failed"),
        Ok(_) => {}
    }
    if !is_upkeep {
        shard.latencies.record(name, shard.host.timer.now() - start, counted(&outcome, may_miss));
    }
    call.finish(outcome);
}

/// Answers this shard's part of a client's call, which another shard has passed on.
pub async fn relayed(shard: Rc<Shard>, call: Call, request: Body) {
    let Shard { host, sandboxes, queues, .. } = &*shard;
    let outcome = match request {
        Body::Poll(_) => Ok(cluster::status_of_shard(sandboxes, host, queues.as_ref()).into()),
        Body::Locate(request) => {
            cluster::locate_in_shard(&sandboxes.state, &call, *request).await.map(Body::from)
        }
        Body::KeyBatch(first) => {
            Box::pin(cluster::key_batches_in_shard(&sandboxes.state, &call, *first)).await.map(Body::from)
        }
        Body::Search(request) => Box::pin(sandboxes.search(&call, *request)).await.map(Body::from),
        Body::Measure(_) => metrics::send(&call, shard.measure()).await.map(Body::from),
        Body::ListUsage(request) => {
            metrics::list_usage(sandboxes, &host.settings, &call, &request.labels).await.map(Body::from)
        }
        request => answer(&shard, &call, request).await,
    };
    call.finish(outcome);
}

pub async fn from_shard(shard: Rc<Shard>, call: shard::Call, request: shard::Body) {
    let outcome = match (request, &shard.queues) {
        (shard::Body::Admit(admit), Some(queues)) => queues.sandboxes.answer(&call, *admit).await,
        (shard::Body::AdmitCall(admit), Some(queues)) => {
            let queue = if admit.has_gpus { &queues.gpu_calls } else { &queues.calls };
            queue.hold(&call, Admit { cores: admit.cores, ..Admit::default() }).await
        }
        // Boxed, since every permit is one of these tasks, for as long as its sandbox lives.
        (shard::Body::FnCall(request), _) => {
            Box::pin(shard.fncalls.answer_admitted(&call, *request)).await.map(Into::into)
        }
        (shard::Body::Recall(request), _) => recall(&shard, &request).map(Into::into),
        (shard::Body::Lend(request), _) => {
            Box::pin(lend(&shard, &call, &request.sandbox)).await.map(Into::into)
        }
        (other, _) => Err(other.unexpected()),
    };
    call.finish(outcome);
}

async fn lend(shard: &Shard, call: &shard::Call, id: &str) -> Result<Done> {
    let Handle { process, project } = shard.sandboxes.open_container(id).await?;
    call.send(Lent { descriptor: process.as_raw_fd(), project }).await?;
    Err(call.failed().await)
}

/// A container of any shard. All are threads of one process, and so have the same descriptors.
async fn borrow(shard: &Shard, id: &str) -> Result<Handle> {
    let owner = shard.mesh.to(id.parse::<SandboxId>()?.shard(shard.host.settings.shards));
    let call = owner.call(Lend { sandbox: id.to_owned() }).await?;
    let Lent { descriptor, project } = call.expect().await?;
    // SAFETY: its shard keeps it open until the call is dropped.
    let process = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
    Ok(Handle { process: process.map_err(unavailable)?, project })
}

async fn create_with_volumes(shard: &Rc<Shard>, call: &Call, create: Create) -> Result<Body> {
    let mut loans = Vec::new();
    for id in create.system.iter().flat_map(|system| system.holders()).take(MAX_MOUNTS) {
        loans.push(shard.host.holders.add(id.to_owned(), borrow(shard, id).await?));
    }
    shard.sandboxes.answer(call, create.into()).await
}

fn recall(shard: &Shard, request: &Recall) -> Result<SandboxInfo> {
    let id = request.sandbox.as_deref().map(str::parse).transpose()?;
    let id = id.or_else(|| shard.sandboxes.state.read().made_by(None, request.attempt.as_deref()));
    shard.sandboxes.recall(id)
}

async fn route(shard: &Rc<Shard>, call: &Call, mut request: Body, is_placed: bool) -> Result<Body> {
    if let Body::Create(create) = &mut request {
        for name in create.key.iter_mut().chain(&mut create.attempt) {
            *name = project::scoped(project::of(call), name).into_owned();
        }
    }
    let (settings, relay) = (&shard.host.settings, &shard.relay);
    let owner = match (&request, shard.spread.named_by(&request)) {
        (_, Some(named)) => named?,
        (Body::Create(create), _) => place(shard, create, is_placed).await?,
        (Body::Claim(claim), _) => keys::home(&claim.key) % settings.shards,
        (
            Body::Poll(_)
            | Body::Book(_)
            | Body::Locate(_)
            | Body::KeyBatch(_)
            | Body::Drain(_)
            | Body::ListNodes(_),
            _,
        ) => {
            return Box::pin(cluster::answer(settings, relay, call, request)).await;
        }
        (
            Body::SetProject(_)
            | Body::RemoveProject(_)
            | Body::ListProjects(_)
            | Body::CreateToken(_)
            | Body::ListTokens(_)
            | Body::RevokeToken(_),
            _,
        ) => {
            let message = "this is a node, and projects and tokens need a gateway with --etcd";
            return Err(Fault::new(Code::Unsupported, message));
        }
        (Body::List(_) | Body::ListUsage(_), _) => return Box::pin(list_all(shard, call, &request)).await,
        (Body::Search(asked), _) => {
            let (limit, parts) = (asked.limit()?, relay.call_all(call.project.as_deref(), &request).await?);
            return Box::pin(search::merge(call, &parts, limit)).await.map(Body::from);
        }
        (Body::Measure(_), _) => {
            let parts = relay.call_all(call.project.as_deref(), &request).await?;
            return Box::pin(call.unless_failed(metrics::sum(settings, call, parts))).await.map(Body::from);
        }
        (Body::StopMatching(stop), _) if stop.labels.is_empty() => {
            return Err(Fault::invalid("stopping by labels needs at least one label"));
        }
        (Body::PauseMatching(pause), _) if pause.labels.is_empty() => {
            return Err(Fault::invalid("pausing by labels needs at least one label"));
        }
        (Body::StopMatching(_), _) => {
            let parts = ask_all::<Stopped>(shard, call, &request).await?;
            return Ok(Stopped { count: parts.iter().map(|part| part.count).sum() }.into());
        }
        (Body::PauseMatching(_), _) => {
            return Ok(ask_all::<Paused>(shard, call, &request).await?.into_iter().sum::<Paused>().into());
        }
        _ => shard.index,
    };
    if owner == shard.index {
        return answer(shard, call, request).await;
    }
    let link = relay.to(owner);
    call.relay(&call.unless_failed(link.call_for(call.project.as_deref(), request)).await?).await
}

async fn place(shard: &Shard, create: &Create, is_placed: bool) -> Result<u16> {
    let shards = shard.host.settings.shards;
    if let Some(key) = &create.key {
        return Ok(keys::home(key) % shards);
    }
    for peer in (0..shards).filter(|_| create.is_repeat) {
        match shard
            .mesh
            .to(peer)
            .ask::<SandboxInfo>(Recall { attempt: create.attempt.clone(), sandbox: None })
            .await
        {
            Err(fault) if fault.code == Code::SandboxNotFound => {}
            found => return found.map(|_| peer),
        }
    }
    Ok(if is_placed && !create.is_repeat { shard.index } else { shard.spread.place(shard.load()) })
}

async fn list_all(shard: &Shard, call: &Call, request: &Body) -> Result<Body> {
    for part in shard.relay.call_all(call.project.as_deref(), request).await? {
        while let Received::More(item) = call.unless_failed(part.receive()).await? {
            call.send(item).await?;
        }
    }
    Ok(Done {}.into())
}

async fn ask_all<T: TryFrom<Body, Error = Fault>>(
    shard: &Shard,
    call: &Call,
    request: &Body,
) -> Result<Vec<T>> {
    try_join_all(shard.relay.call_all(call.project.as_deref(), request).await?.iter().map(Call::expect)).await
}

/// Answers a request that concerns this shard alone. Boxes keep the state of rare calls out of every command's.
async fn answer(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    let Shard { host, sandboxes, fncalls, .. } = &**shard;
    match request {
        Body::Claim(request) => {
            Box::pin(cluster::claim(&sandboxes.state, call, request.key)).await.map(Body::from)
        }
        Body::FnCall(request) => Box::pin(fncalls.answer(call, *request)).await,
        Body::Create(ref create)
            if create.system.as_ref().is_some_and(|it| it.holders().next().is_some()) =>
        {
            Box::pin(create_with_volumes(shard, call, request.try_into()?)).await
        }
        Body::Create(_)
        | Body::List(_)
        | Body::StopMatching(_)
        | Body::PauseMatching(_)
        | Body::FindCheckpoint(_)
        | Body::RemoveCheckpoint(_)
        | Body::ListCheckpoints(_) => sandboxes.answer(call, request).await,
        Body::Plug(ref plug) => {
            sandboxes.authorize(call, &request)?;
            let switch = Box::pin(borrow(shard, &plug.switch)).await?;
            Box::pin(sandboxes.plug(request.try_into()?, switch)).await.map(Body::from)
        }
        Body::ReadUsage(ref read) => {
            sandboxes.authorize(call, &request)?;
            Box::pin(metrics::read_usage(sandboxes, &host.settings, &read.sandbox)).await.map(Body::from)
        }
        Body::PruneImages(request) => {
            Box::pin(housekeeping::prune(host, call, *request)).await.map(Body::from)
        }
        request if request.sandbox().is_some() => sandboxes.answer(call, request).await,
        request => {
            if matches!(request, Body::CollectGarbage(_)) {
                host.layers.release_idle().await;
            }
            Box::pin(host.images.answer(call, request)).await
        }
    }
}
