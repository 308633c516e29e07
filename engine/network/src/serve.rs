//! The router's process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;

use dsec_linux::channel::Channel;
use dsec_linux::credentials::{self, CapabilitySet};
use dsec_linux::{Context, Error, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tracing::error;

use crate::control::{Reply, Request};
use crate::hub::Hub;
use crate::relay;
use crate::router::Router;

/// Each relays about a gigabyte a second.
const MAX_THREADS: usize = 8;

/// Serves the [connections](crate::control::Connection) that come to `listener`, until standard input ends.
/// It needs root, which it gives up. On a host that cannot have a router, it tells each caller why.
pub fn run(listener: OwnedFd) -> Result<()> {
    let started = start().inspect_err(|error| error!(%error, "cannot route"));
    let serve = move |engine: &Channel| answer_one(engine, &started);
    crate::lines::serve(listener, serve).step("wait for engines")?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop).step("wait for the supervisor")
}

fn start() -> Result<(Arc<Router>, Runtime)> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).step("allow more descriptors")?;
    let (hub, filter, listener) = Hub::new()?;
    credentials::become_nobody(CapabilitySet::NET_ADMIN)?;

    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let runtime =
        Builder::new_multi_thread().worker_threads(threads).thread_name("dsec-relay").enable_all().build();
    let runtime = runtime.step("start the relay's threads")?;
    let router = Arc::new(Router::new(hub, filter, most.unwrap_or(u64::MAX))?);
    runtime.block_on(async { relay::start(&router, listener) }).step("start the relay")?;
    Ok((router, runtime))
}

/// It blocks, since making a link can wait long for the kernel. Gives whether the engine is still there.
fn answer_one(engine: &Channel, started: &Result<(Arc<Router>, Runtime)>) -> bool {
    let Ok((request, mut descriptors)) = engine.receive() else { return false };
    let hub = started.as_ref().ok().filter(|_| matches!(request, Request::Greet));
    let hub = hub.map(|(router, _)| router.hub.namespace.as_fd());
    let reply = match started {
        Ok((router, runtime)) => {
            runtime.block_on(answer(router, request, descriptors.pop())).map_err(|error| error.to_string())
        }
        Err(error) => Err(error.to_string()),
    };
    engine.send(&reply.unwrap_or_else(Reply::Failed), hub.as_slice()).is_ok()
}

async fn answer(router: &Arc<Router>, request: Request, descriptor: Option<OwnedFd>) -> Result<Reply> {
    let descriptor = descriptor.ok_or_else(|| Error::new("make a link", "no descriptor is free"));
    let done = |()| Reply::Done;
    let reply = match request {
        Request::Greet => Some(Reply::Done),
        Request::Attach { sandbox, slot, rules } => {
            Some(router.attach(sandbox, slot, rules, Some(descriptor?.into())).await.map(done)?)
        }
        Request::AttachVm { sandbox, slot, rules } => {
            Some(router.attach(sandbox, slot, rules, None).await.map(done)?)
        }
        Request::MakeTap { sandbox } => match router.named(&sandbox) {
            Some(link) => Some(router.hub.plug_in_tap(link.slot, descriptor?.as_fd()).map(done)?),
            None => None,
        },
        Request::SetRules { sandbox, rules } => match router.named(&sandbox) {
            Some(link) => Some(router.set_rules(&link, rules).await.map(done)?),
            None => None,
        },
        Request::TakeReport { sandbox } => {
            router.named(&sandbox).map(|link| Reply::Report(relay::report(router, &link)))
        }
        Request::Detach { sandbox } => match router.named(&sandbox) {
            Some(link) => {
                let report = relay::report(router, &link);
                router.detach([link.slot]).await;
                Some(Reply::Report(report))
            }
            None => None,
        },
        Request::Retain { slots } => {
            router.detach(router.slots().into_iter().filter(|slot| !slots.contains(*slot))).await;
            Some(Reply::Done)
        }
    };
    Ok(reply.unwrap_or(Reply::NotAttached))
}
