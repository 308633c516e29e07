//! Which shard answers a request, and with what.

use std::rc::Rc;

use dsec_proto::message::{Create, Done, Paused, Recall, SandboxInfo, Stopped};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, project};
use futures_util::future::try_join_all;
use tracing::{debug, error};

use super::{Shard, project_of};
use crate::sandbox::{calls, create, keys, machine, pack, rest, steps};
use crate::{cluster, fncall, metrics, network};

/// A shard with fewer has little to do.
const FEW_SANDBOXES: usize = 8;

pub async fn from_client(shard: Rc<Shard>, call: Call, request: Body) {
    match check_keys(&request) {
        Ok(()) => answer_client(&shard, call, request).await,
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

pub async fn answer_client(shard: &Rc<Shard>, call: Call, request: Body) {
    let (name, start) = (request.name(), shard.timer.now());
    let is_chore = matches!(request, Body::Poll(_) | Body::Locate(_) | Body::Claim(_));
    let outcome = route(shard, &call, request).await;
    match &outcome {
        Err(fault) if fault.code == Code::Internal => error!(call = name, %fault, "a call failed"),
        Err(fault) => debug!(call = name, %fault, "a call failed"),
        Ok(_) => {}
    }
    if !is_chore {
        shard.latencies.record(name, shard.timer.now() - start, &outcome);
    }
    call.finish(outcome);
}

pub async fn from_shard(shard: Rc<Shard>, call: Call, request: Body) {
    let outcome = match request {
        Body::Admit(admit) => shard.seats.answer(&call, *admit).await,
        Body::TakeTurn(take) => shard.turns.hold_seat(&call, take.cores, false).await,
        Body::FnCall(request) => {
            Box::pin(fncall::answer_in_turn(&shard, &call, *request)).await.map(Body::from)
        }
        Body::Recall(request) => create::recall(&shard, &request).map(Body::from),
        Body::Poll(_) | Body::Locate(_) => Box::pin(cluster::answer_for_shard(&shard, &call, request)).await,
        Body::Measure(_) | Body::ListUsage(_) => {
            Box::pin(metrics::answer_for_shard(&shard, &call, request)).await
        }
        // Boxed, since every seat is one of these tasks, for as long as its sandbox lives.
        request => Box::pin(answer(&shard, &call, request)).await,
    };
    call.finish(outcome);
}

async fn route(shard: &Rc<Shard>, call: &Call, mut request: Body) -> Result<Body> {
    if let Body::Create(create) = &mut request {
        for name in create.key.iter_mut().chain(&mut create.attempt) {
            *name = project::scoped(project_of(call), name).into_owned();
        }
    }
    let shards = shard.settings.shards;
    let owner = match (&request, request.sandbox()) {
        (_, Some(id)) => id.parse::<SandboxId>()?.shard(shards),
        (Body::Create(create), _) => place(shard, create).await?,
        (Body::Claim(claim), _) => keys::home(&claim.key) % shards,
        (Body::Poll(_) | Body::Locate(_) | Body::Drain(_) | Body::ListNodes(_), _) => {
            return Box::pin(cluster::answer(shard, call, request)).await;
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
            return Err(Fault::new(
                Code::Unsupported,
                "this is a node, and projects and tokens need a gateway with --etcd",
            ));
        }
        (Body::List(_), _) => return list_all(shard, call, request).await,
        (Body::Measure(_) | Body::ListUsage(_), _) => return metrics::answer(shard, call, request).await,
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
    let link = shard.mesh.to(owner);
    call.relay(&call.unless_failed(link.call_for(call.project.as_deref(), request)).await?).await
}

/// Each hand-off wakes another core twice, on every later call too, so a shard with little to do keeps a create.
async fn place(shard: &Shard, create: &Create) -> Result<u16> {
    let shards = shard.settings.shards;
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
    if shard.launcher.is_idle() && shard.sandboxes.count() < FEW_SANDBOXES {
        return Ok(shard.index);
    }
    Ok(shard.dealt.replace((shard.dealt.get() + 1) % shards))
}

async fn list_all(shard: &Shard, call: &Call, request: Body) -> Result<Body> {
    for peer in 0..shard.settings.shards {
        let part = shard.mesh.to(peer).call_for(call.project.as_deref(), request.clone()).await?;
        while let Some(info) = part.next_item::<SandboxInfo>().await? {
            call.send(info).await?;
        }
    }
    Ok(Done {}.into())
}

async fn ask_all<T: TryFrom<Body, Error = Fault>>(
    shard: &Shard,
    call: &Call,
    request: &Body,
) -> Result<Vec<T>> {
    let ask = async |peer| {
        shard.mesh.to(peer).call_for(call.project.as_deref(), request.clone()).await?.expect().await
    };
    try_join_all((0..shard.settings.shards).map(ask)).await
}

/// Answers a request that concerns this shard alone. Boxes keep the state of rare calls out of every command's.
async fn answer(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    if let (Some(project), Some(id)) = (&call.project, request.sandbox()) {
        shard.check_access(project, id.parse()?)?;
    }
    Ok(match request {
        Body::Claim(request) => Box::pin(cluster::claim(shard, call, request.key)).await?.into(),
        Body::Exec(request) => steps::exec(shard, call, *request).await?.into(),
        Body::Create(request) => Box::pin(create::create(shard, call, *request)).await?.into(),
        Body::FnCall(request) => Box::pin(fncall::answer(shard, call, *request)).await?,
        Body::Inspect(request) => shard.sandbox(&request.sandbox)?.info().into(),
        Body::List(request) => calls::list(shard, call, &request.labels).await?.into(),
        Body::Stop(request) => {
            calls::stop(shard, shard.sandbox(&request.sandbox).into_iter().collect()).await.into()
        }
        Body::StopMatching(request) => {
            calls::stop(shard, shard.sandboxes.matching(call, &request.labels)).await.into()
        }
        Body::Pause(_) | Body::PauseMatching(_) | Body::Resume(_) => {
            Box::pin(rest::answer(shard, call, request)).await?
        }
        Body::Fork(request) => Box::pin(machine::fork::fork(shard, call, *request)).await?.into(),
        Body::SetNetworkRules(request) => Box::pin(network::set_rules(shard, *request)).await?.into(),
        Body::ReadTrajectory(request) => {
            Box::pin(steps::trajectory::read(shard, call, &request.sandbox)).await?.into()
        }
        Body::PackDiff(request) => {
            Box::pin(pack::pack(shard, &shard.sandbox(&request.sandbox)?, call, *request)).await?.into()
        }
        request => match request.sandbox() {
            Some(id) => Box::pin(calls::forward(shard, &shard.sandbox(id)?, call, request)).await?,
            None => {
                if matches!(request, Body::CollectGarbage(_)) {
                    shard.layers.release_idle().await;
                }
                Box::pin(shard.images.answer(call, request)).await?
            }
        },
    })
}
