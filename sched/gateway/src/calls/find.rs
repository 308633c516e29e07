//! Finds the node that has a sandbox. That is the one in its id, unless a drain has moved it.
//!
//! A node remembers where its sandboxes went. If it has gone or has forgotten, all nodes are asked.

use dsec_proto::message::{Done, Hold, Located};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId};

use crate::nodes::{Connection, Node};
use crate::state::Gateway;
use crate::state::locator::Kind;

/// The moves of one sandbox that one call follows.
const MAX_HOPS: usize = 64;

/// The sandbox does not leave the node until this is dropped.
#[derive(Debug)]
pub struct Found {
    pub connection: Connection,
    hold: Option<Call>,
}

impl Drop for Found {
    fn drop(&mut self) {
        self.hold.take().into_iter().for_each(|hold| hold.finish(Ok(Done {})));
    }
}

pub async fn find(gateway: &Gateway, call: &Call, id: SandboxId) -> Result<Found> {
    for _ in 0..MAX_HOPS {
        let known = gateway.nodes.get(gateway.moved.node_of(id));
        let connection = match known.as_ref().and_then(Node::current_connection) {
            Some(connection) => connection,
            None => Box::pin(call.unless_failed(search_and_connect(gateway, id))).await?,
        };
        if !connection.node.may_have_lost_sandboxes() {
            return Ok(Found { connection, hold: None });
        }
        let hold = connection.open(call, Hold { sandbox: id.to_string() }).await?;
        match call.unless_failed(hold.expect::<Located>()).await.map(|located| located.node) {
            Ok(None) => return Ok(Found { connection, hold: Some(hold) }),
            Ok(Some(node)) => gateway.moved.note(id, node),
            // The call itself gets the answer for a sandbox that is unknown or another project's. An older node moves
            // none.
            Err(fault) if !fault.is_loss() => return Ok(Found { connection, hold: None }),
            Err(fault) => return Err(fault),
        }
        hold.finish(Ok(Done {}));
    }
    Err(moved(id))
}

/// A node's word that it knows nothing of a sandbox stands only if no other has it. Otherwise the client asks again.
pub async fn check_absence(gateway: &Gateway, id: SandboxId, outcome: Result<Body>) -> Result<Body> {
    let is_absent = match &outcome {
        Ok(answer) => answer.as_stopped().is_some_and(|stopped| stopped.count == 0),
        Err(fault) => fault.code == Code::SandboxNotFound,
    };
    if is_absent && Box::pin(search(gateway, id)).await { Err(moved(id)) } else { outcome }
}

async fn search_and_connect(gateway: &Gateway, id: SandboxId) -> Result<Connection> {
    search(gateway, id).await;
    gateway.nodes.connection_to(gateway.moved.node_of(id), id).await
}

/// Gives whether it is on another node than was thought.
async fn search(gateway: &Gateway, id: SandboxId) -> bool {
    let (name, thought) = (id.to_string(), gateway.moved.node_of(id));
    let locations = gateway.locator.ask(Kind::Sandbox, &name).await;
    let holder = locations.holder(&name).and_then(|node| node.id.get()).filter(|node| *node != thought);
    holder.inspect(|node| gateway.moved.note(id, *node)).is_some()
}

fn moved(id: SandboxId) -> Fault {
    Fault::new(Code::Unavailable, format!("sandbox {id} has moved to another node")).into_loss()
}
