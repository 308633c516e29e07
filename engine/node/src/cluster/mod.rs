//! What a node does for gateways. It knows of no other node, and of no gateway but as a client.

mod keys;
mod recent;
mod status;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dsec_proto::message::{Done, Drain, NodeStatus};
use dsec_proto::{Body, Call, Code, Fault, Result};

use crate::node::Settings;
use crate::runtime::offload;
use crate::shard::Shard;

pub use keys::claim;
pub use recent::Recent;

/// In the root, so that a node that is restarted for repairs stays out of use.
const DRAINING_FILE: &str = "draining";
static IS_DRAINING: AtomicBool = AtomicBool::new(false);

/// How long a gateway's word holds that a project has used up its quota.
const EXHAUSTED_FOR: Duration = Duration::from_secs(1);

pub fn recall(settings: &Settings) {
    IS_DRAINING.store(settings.root.join(DRAINING_FILE).exists(), Relaxed);
}

pub fn check_not_draining() -> Result<()> {
    if IS_DRAINING.load(Relaxed) {
        Err(Fault::new(Code::Unavailable, "the node is draining"))
    } else {
        Ok(())
    }
}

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
pub async fn answer(shard: &Shard, call: &Call, request: Body) -> Result<Body> {
    match request {
        Body::Poll(poll) => {
            exhausted().retain(|_, told| told.elapsed() < EXHAUSTED_FOR);
            exhausted().extend(poll.exhausted.into_iter().map(|project| (project, Instant::now())));
            status::of_node(shard).await.map(Body::from)
        }
        Body::ListNodes(_) => {
            let status = status::of_node(shard).await?;
            let state = if status.is_draining { "draining" } else { "ready" };
            call.send(NodeStatus { state: Some(state.into()), ..status }).await.map(|()| Done {}.into())
        }
        Body::Drain(request) => drain(&shard.settings, *request).await.map(Body::from),
        other => keys::locate(shard, call, other.try_into()?).await.map(Body::from),
    }
}

pub async fn answer_for_shard(shard: &Shard, call: &Call, request: Body) -> Result<Body> {
    match request {
        Body::Poll(_) => Ok(status::of_shard(shard).into()),
        other => keys::locate_in_shard(shard, call, other.try_into()?).await.map(Body::from),
    }
}

async fn drain(settings: &Settings, Drain { node, is_draining }: Drain) -> Result<Done> {
    if node != settings.node_id {
        return Err(Fault::invalid(format!("this is the node {:08x}, not {node:08x}", settings.node_id)));
    }
    let path = settings.root.join(DRAINING_FILE);
    let note = move || if is_draining { File::create(path).map(drop) } else { fs::remove_file(path) };
    match offload(note).await {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Fault::file(DRAINING_FILE, &error)),
        _ => Ok(Done {}).inspect(|_| IS_DRAINING.store(is_draining, Relaxed)),
    }
}
