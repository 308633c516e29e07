//! Which shard answers a request, and with what.

use std::rc::Rc;

use dsec_proto::message::{Done, SandboxInfo, Stopped};
use dsec_proto::{Body, Call, Fault, Result, SandboxId};
use futures_util::future::try_join_all;
use tracing::{debug, error};

use super::Shard;
use crate::fncall;
use crate::sandbox::{calls, create, pack};

/// A shard with fewer has little to do.
const FEW_SANDBOXES: usize = 8;

pub async fn from_client(shard: Rc<Shard>, call: Call, request: Body) {
    let name = request.name();
    let outcome = route(&shard, &call, request).await;
    match &outcome {
        Err(fault) if fault.code == dsec_proto::Code::Internal => {
            error!(call = name, %fault, "a call failed")
        }
        Err(fault) => debug!(call = name, %fault, "a call failed"),
        Ok(_) => {}
    }
    call.finish(outcome);
}

pub async fn from_shard(shard: Rc<Shard>, call: Call, request: Body) {
    let outcome = match request {
        Body::Admit(admit) => shard.seats.answer(&call, *admit).await,
        Body::TakeTurn(take) => shard.turns.hold_seat(&call, take.cores).await,
        Body::FnCall(request) => fncall::answer_in_turn(&shard, &call, *request).await.map(Body::from),
        request => answer(&shard, &call, request).await,
    };
    call.finish(outcome);
}

async fn route(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    let shards = shard.settings.shards;
    let owner = match (&request, request.sandbox()) {
        (_, Some(id)) => id.parse::<SandboxId>()?.shard(shards),
        (Body::Create(_), _) => place(shard),
        (Body::List(_), _) => return list_all(shard, call, request).await,
        (Body::StopMatching(stop), _) if stop.labels.is_empty() => {
            return Err(Fault::invalid("stopping by labels needs at least one label"));
        }
        (Body::StopMatching(_), _) => return stop_all(shard, request).await,
        _ => shard.index,
    };
    if owner == shard.index {
        return answer(shard, call, request).await;
    }
    let link = shard.mesh.to(owner);
    call.relay(&call.unless_failed(link.call(request)).await?).await
}

/// Each hand-off wakes another core twice, on every later call too, so a shard with little to do keeps a create.
fn place(shard: &Shard) -> u16 {
    if shard.launcher.is_idle() && shard.sandboxes.count() < FEW_SANDBOXES {
        return shard.index;
    }
    shard.dealt.replace((shard.dealt.get() + 1) % shard.settings.shards)
}

async fn list_all(shard: &Shard, call: &Call, request: Body) -> Result<Body> {
    for peer in 0..shard.settings.shards {
        let part = shard.mesh.to(peer).call(request.clone()).await?;
        while let Some(info) = part.next_item::<SandboxInfo>().await? {
            call.send(info).await?;
        }
    }
    Ok(Done {}.into())
}

async fn stop_all(shard: &Shard, request: Body) -> Result<Body> {
    let ask = async |peer| shard.mesh.to(peer).ask::<Stopped>(request.clone()).await;
    let parts = try_join_all((0..shard.settings.shards).map(ask)).await?;
    Ok(Stopped { count: parts.iter().map(|part| part.count).sum() }.into())
}

/// Answers a request that concerns this shard alone.
async fn answer(shard: &Rc<Shard>, call: &Call, request: Body) -> Result<Body> {
    let (name, start) = (request.name(), shard.timer.now());
    let answer = match request {
        Body::Create(request) => create::create(shard, call, *request).await?.into(),
        Body::FnCall(request) => fncall::answer(shard, call, *request).await?,
        Body::Inspect(request) => shard.sandboxes.get(&request.sandbox)?.info().into(),
        Body::List(request) => calls::list(shard, call, &request.labels).await?.into(),
        Body::Stop(request) => {
            calls::stop(shard.sandboxes.get(&request.sandbox).into_iter().collect()).await.into()
        }
        Body::StopMatching(request) => calls::stop(shard.sandboxes.matching(&request.labels)).await.into(),
        Body::PackDiff(request) => {
            pack::pack(shard, &*shard.sandboxes.get(&request.sandbox)?, call, *request).await?.into()
        }
        request @ Body::CollectGarbage(_) => {
            shard.layers.release_idle().await;
            shard.images.answer(call, request).await?
        }
        request => match request.sandbox() {
            Some(id) => calls::forward(shard, &*shard.sandboxes.get(id)?, call, request).await?,
            None => shard.images.answer(call, request).await?,
        },
    };
    shard.latencies.record(name, shard.timer.now() - start);
    Ok(answer)
}
