//! Where a request goes. One that is not named here, and is for no sandbox, is refused.

mod admin;
mod broadcast;
pub mod charge;
mod checkpoints;
mod create;
mod find;
pub mod fork;
pub mod keys;
mod metrics;
pub mod needs;

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Done, Drain};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, project};
use tokio::time::{Instant, timeout};

use crate::nodes::{Connection, Node};
use crate::state::Gateway;
use crate::state::clients::Client;

const MAX_DRAIN_WAIT: Duration = Duration::from_secs(60);

pub async fn answer(gateway: Rc<Gateway>, client: Rc<Client>, mut call: Call, request: Body) {
    // In place of whatever the client may have put there.
    call.project = client.caller.project().map(str::to_owned);
    let (name, start) = (request.name(), Instant::now());
    let outcome = route(&gateway, &client, &call, request).await;
    gateway.counters.note_call(name, start.elapsed(), &outcome);
    call.finish(outcome);
}

/// Boxes keep the state of rare calls out of every command's.
async fn route(gateway: &Gateway, client: &Client, call: &Call, request: Body) -> Result<Body> {
    gateway.iam.check(&client.caller)?;
    match &request {
        Body::Create(create) => gateway.iam.check_rules(project::of(call), &create.network_rules)?,
        Body::SetNetworkRules(set) => gateway.iam.check_rules(project::of(call), &set.rules)?,
        Body::Hold(_) | Body::MoveOut(_) | Body::MoveIn(_) => return Err(request.unexpected()),
        _ => {}
    }
    if let Some(id) = request.sandbox() {
        let id: SandboxId = id.parse()?;
        let found = find::find(gateway, call, id).await?;
        let connection = &found.connection;
        let outcome = match request {
            Body::Fork(fork) => Box::pin(fork::fork(gateway, client, call, connection, *fork)).await,
            Body::Inspect(_) => {
                client.handovers.check(id, connection)?;
                connection.relay(call, request).await
            }
            Body::TakeCheckpoint(take) => {
                connection.relay(call, checkpoints::with_quotas(gateway, call, *take)).await
            }
            _ => connection.relay(call, request).await,
        };
        return find::check_absence(gateway, id, outcome).await;
    }
    if let Some(id) = request.checkpoint() {
        return match (id.parse()?, request) {
            (_, Body::Create(request)) => {
                Box::pin(checkpoints::restore(gateway, client, call, *request)).await
            }
            (id, request) => Box::pin(checkpoints::ask(gateway, call, id, request)).await,
        };
    }
    match request {
        Body::Create(request) => Box::pin(create::create(gateway, client, call, *request)).await,
        Body::FnCall(request) => Box::pin(create::fncall(gateway, call, *request)).await,
        Body::List(_) | Body::ListUsage(_) | Body::StopMatching(_) | Body::PauseMatching(_) => {
            Box::pin(call.unless_failed(broadcast::by_label(gateway, call, request))).await
        }
        Body::Search(request) => {
            Box::pin(call.unless_failed(broadcast::search(gateway, call, *request))).await.map(Body::from)
        }
        // The store is shared, so any node will do.
        Body::ImportImage(_)
        | Body::ListImages(_)
        | Body::RemoveImage(_)
        | Body::FindImage(_)
        | Body::ListCheckpoints(_)
        | Body::TagImage(_) => {
            call.unless_failed(gateway.nodes.any_connection()).await?.relay(call, request).await
        }
        Body::Measure(_) => {
            Box::pin(call.unless_failed(metrics::answer(gateway, call))).await.map(Body::from)
        }
        Body::CollectGarbage(_) | Body::ListNodes(_) | Body::Drain(_) if call.project.is_some() => {
            Err(Fault::new(
                Code::Forbidden,
                format!("only the operator's token can make the call {}", request.name()),
            ))
        }
        Body::CollectGarbage(_) => Box::pin(broadcast::collect_garbage(gateway)).await.map(Body::from),
        Body::ListNodes(_) => {
            for node in gateway.nodes.all() {
                call.send(node.describe()).await?;
            }
            Ok(Done {}.into())
        }
        Body::Drain(request) => Box::pin(drain(gateway, call, *request)).await.map(Body::from),
        other => Box::pin(admin::answer(gateway, &client.caller, call, other)).await,
    }
}

async fn drain(gateway: &Gateway, call: &Call, request: Drain) -> Result<Done> {
    let unknown = || Fault::invalid(format!("the cluster has no node {:08x}", request.node));
    let node: Rc<Node> = gateway.nodes.get(request.node).ok_or_else(unknown)?;
    let Connection { link, .. } = node.connection().await?;
    let wait = Duration::try_from_secs_f64(request.wait_s).unwrap_or_default().min(MAX_DRAIN_WAIT);
    link.ask::<Done>(request).await?;
    // So that this gateway's next answer shows it.
    node.until_polled_anew().await;
    if !wait.is_zero() {
        let mut moves = node.moves.subscribe();
        let _ = timeout(wait, moves.wait_for(|moves| moves.are_settled)).await;
        let outcomes: Vec<_> = moves.borrow().outcomes.values().cloned().collect();
        for outcome in outcomes {
            call.send(outcome).await?;
        }
    }
    Ok(Done {})
}
