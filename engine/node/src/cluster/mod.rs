//! What a node does for gateways. It knows of no other node, and of no gateway but as a client.

mod keys;
mod status;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dsec_proto::message::{Done, Drain, NodeStatus};
use dsec_proto::{Body, Call, Code, Fault, Result};

use crate::config::Settings;
use crate::draining;
use crate::mesh::Mesh;

pub use keys::{claim, locate_in_shard};
pub use status::of_shard as status_of_shard;

/// How long a gateway's word holds that a project has used up its quota.
const EXHAUSTED_FOR: Duration = Duration::from_secs(1);

/// For a worker's creates, which pass no gateway.
pub fn check_not_exhausted(project: &str) -> Result<()> {
    match exhausted().get(project).is_some_and(|told| told.elapsed() < EXHAUSTED_FOR) {
        true => {
            Err(Fault::new(Code::QuotaExceeded, format!("the project '{project}' has used up its quota")))
        }
        false => Ok(()),
    }
}

fn exhausted() -> MutexGuard<'static, BTreeMap<String, Instant>> {
    static EXHAUSTED: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());
    EXHAUSTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Answers a gateway, or an operator who asks a node about itself.
pub async fn answer(
    settings: &Arc<Settings>,
    relay: &Mesh<Body>,
    call: &Call,
    request: Body,
) -> Result<Body> {
    match request {
        Body::Poll(poll) => {
            exhausted().retain(|_, told| told.elapsed() < EXHAUSTED_FOR);
            exhausted().extend(poll.exhausted.into_iter().map(|project| (project, Instant::now())));
            status::of_node(settings, relay).await.map(Body::from)
        }
        Body::ListNodes(_) => {
            let status = status::of_node(settings, relay).await?;
            let state = if status.is_draining { "draining" } else { "ready" };
            call.send(NodeStatus { state: Some(state.into()), ..status }).await.map(|()| Done {}.into())
        }
        Body::Drain(request) => drain(settings, *request).await.map(Body::from),
        other => keys::locate(relay, call, other.try_into()?).await.map(Body::from),
    }
}

async fn drain(settings: &Settings, Drain { node, is_draining, .. }: Drain) -> Result<Done> {
    if node != settings.node_id {
        return Err(Fault::invalid(format!("this is the node {:08x}, not {node:08x}", settings.node_id)));
    }
    draining::set(&settings.root, is_draining).await.map(|()| Done {})
}
