//! Checkpoints. One that is not durable is on its sandbox's node, and any node finds one that is.

use dsec_proto::message::{Checkpoint, Create, FindCheckpoint, StoreQuota, TakeCheckpoint};
use dsec_proto::{Body, Call, CheckpointId, Code, Result, project};
use dsec_sched::quota::Resource;

use super::create::create_with;
use super::find::find;
use super::needs::Needs;
use crate::nodes::Connection;
use crate::state::Gateway;
use crate::state::clients::Client;

/// In place of any quotas that the client has put there.
pub fn with_quotas(gateway: &Gateway, call: &Call, request: TakeCheckpoint) -> TakeCheckpoint {
    let state = gateway.iam.state.borrow();
    let quota = |(project, mb): (&str, u64)| StoreQuota {
        project: project.into(),
        bytes: mb.saturating_mul(1 << 20),
    };
    let quotas = state.tree.limits(project::of(call), Resource::CheckpointsMb).map(quota).collect();
    TakeCheckpoint { quotas: Some(quotas), ..request }
}

/// Asks the node of the checkpoint's sandbox or, without that, any.
pub async fn ask(gateway: &Gateway, call: &Call, id: CheckpointId, request: Body) -> Result<Body> {
    let absence = match find(gateway, call, id.sandbox).await {
        Ok(found) => return call.unless_failed(answer(&found.connection, call, request)).await,
        Err(fault) => fault,
    };
    let any = call.unless_failed(gateway.nodes.any_connection()).await?;
    match call.unless_failed(answer(&any, call, request)).await {
        // It may be on the node that cannot be reached.
        Err(fault) if fault.code == Code::CheckpointNotFound && absence.code == Code::Unavailable => {
            Err(absence)
        }
        outcome => outcome,
    }
}

pub async fn restore(gateway: &Gateway, client: &Client, call: &Call, request: Create) -> Result<Body> {
    let checkpoint = request.checkpoint.clone().unwrap_or_default();
    let id: CheckpointId = checkpoint.parse()?;
    let Checkpoint { sandboxes, expires_unix_s, .. } =
        ask(gateway, call, id, FindCheckpoint { checkpoint }.into()).await?.try_into()?;
    for sandbox in &sandboxes {
        gateway.iam.check_rules(project::of(call), sandbox.network_rules.as_deref().unwrap_or_default())?;
    }
    let neighbour = expires_unix_s.is_none().then_some(id.sandbox);
    let needs = Needs { neighbour, ..Needs::like(&sandboxes)? };
    create_with(gateway, client, call, request, needs).await
}

async fn answer(connection: &Connection, call: &Call, request: Body) -> Result<Body> {
    Ok(connection.open(call, request).await?.receive().await?.into_body())
}
