//! Forks, of any backend. The original's node makes the copies, so a gateway only charges them to the quota.

use dsec_proto::limits::MAX_KEY_BYTES;
use dsec_proto::message::{Fork, Inspect, Locate, Located, SandboxInfo};
use dsec_proto::{Body, Call, Code, Result};
use futures_util::future::try_join_all;

use super::charge;
use super::create::{ask, hand_over, settle};
use crate::nodes::Connection;
use crate::state::Gateway;
use crate::state::clients::Client;
use crate::state::deadline::Deadline;
use crate::state::locator::MAX_NAMES;
use crate::state::quotas::amount_of;

pub async fn fork(
    gateway: &Gateway,
    client: &Client,
    call: &Call,
    connection: &Connection,
    request: Fork,
) -> Result<Body> {
    let deadline = Deadline::new(call, request.timeout()?);
    let original = inspect(call, connection, request.sandbox.clone()).await?;
    let ids = original.services().iter().filter_map(|service| service.sandbox.clone());
    let services = try_join_all(ids.map(|id| inspect(call, connection, id))).await?;
    let sandboxes = if services.is_empty() { vec![original] } else { services };
    let each = amount_of(&sandboxes);
    let charge = match charge::for_sandboxes(gateway, request.count, each, deadline).await {
        Ok(charge) => Some(charge),
        // What fills the quota may be the copies of this very fork, whose answer was lost.
        Err(fault) if fault.code == Code::QuotaExceeded && is_made(call, connection, &request).await? => None,
        Err(fault) => return Err(fault),
    };
    let answer = ask(connection.clone(), request, call).await?;
    charge.into_iter().for_each(|charge| settle(charge, &answer));
    hand_over(client, call, answer, true).await
}

/// Whether every copy is alive already, so that the node would make none.
async fn is_made(call: &Call, connection: &Connection, request: &Fork) -> Result<bool> {
    let has_attempt = request.attempt.as_ref().is_some_and(|attempt| attempt.len() <= MAX_KEY_BYTES);
    if !has_attempt || request.count as usize > MAX_NAMES {
        return Ok(false);
    }
    let attempts = (0..request.count).filter_map(|index| request.attempt_of_copy(index)).collect();
    let search = connection.link.call(Locate { attempts, ..Locate::default() }).await?;
    let mut alive = 0;
    while let Some(Located { sandbox, .. }) = call.unless_failed(search.next_item()).await? {
        match inspect(call, connection, sandbox.unwrap_or_default()).await {
            Ok(_) => alive += 1,
            Err(fault) if fault.is_loss() => return Err(fault),
            Err(_) => return Ok(false),
        }
    }
    Ok(alive == request.count)
}

async fn inspect(call: &Call, connection: &Connection, sandbox: String) -> Result<SandboxInfo> {
    call.unless_failed(connection.open(call, Inspect { sandbox }).await?.expect()).await
}
