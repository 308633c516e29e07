//! What a node does for gateways. It knows of no other node, and of no gateway but as a client.

mod key_batches;
mod keys;
pub mod quotas;
mod status;

use std::sync::Arc;

use dsec_proto::message::{Done, Drain, NodeStatus};
use dsec_proto::{Body, Call, Fault, Result};

use crate::config::Settings;
use crate::draining;
use crate::mesh::Mesh;

pub use key_batches::answer_in_shard as key_batches_in_shard;
pub use keys::{claim, locate_in_shard};
pub use status::of_shard as status_of_shard;

/// Answers a gateway, or an operator who asks a node about itself.
pub async fn answer(
    settings: &Arc<Settings>,
    relay: &Mesh<Body>,
    call: &Call,
    request: Body,
) -> Result<Body> {
    match request {
        Body::Poll(poll) => {
            quotas::note_unlimited(poll.unlimited);
            status::of_node(settings, relay).await.map(Body::from)
        }
        Body::ListNodes(_) => {
            let status = status::of_node(settings, relay).await?;
            let state = if status.is_draining { "draining" } else { "ready" };
            call.send(NodeStatus { state: Some(state.into()), ..status }).await.map(|()| Done {}.into())
        }
        Body::Book(request) => quotas::book(call, *request).await.map(Body::from),
        Body::Drain(request) => drain(settings, *request).await.map(Body::from),
        Body::KeyBatch(first) => key_batches::spread(relay, call, *first).await.map(Body::from),
        other => keys::locate(relay, call, other.try_into()?).await.map(Body::from),
    }
}

async fn drain(settings: &Settings, Drain { node, is_draining, .. }: Drain) -> Result<Done> {
    if node != settings.node_id {
        return Err(Fault::invalid(format!("this is the node {:08x}, not {node:08x}", settings.node_id)));
    }
    draining::set(&settings.root, is_draining).await.map(|()| Done {})
}
