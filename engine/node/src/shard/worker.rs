//! The socket inside a worker. It reaches the sandboxes that carry the worker's label, and nothing else.
//!
//! Whatever is not named here is refused, so a request that is added to the protocol starts out forbidden.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_proto::limits::within;
use dsec_proto::message::{NetworkRule, Pair, SandboxInfo, SystemOptions};
use dsec_proto::mux::Mux;
use dsec_proto::shard::Recall;
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId};
use dsec_sched::spec::MAX_LABELS;
use futures_lite::future;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Shard, clients, route};
use crate::runtime::{self, Watched};
use crate::sandbox::Sandbox;

const LABEL: &str = "dsec.worker";

/// For each worker.
const MAX_CONNECTIONS: usize = 64;
const MAX_CALLS: usize = 1024;
const MAX_REMEMBERED_SANDBOXES: usize = 4096;

#[derive(Debug)]
struct Scope {
    label: Pair,
    project: String,
    /// Labels never change, so each sandbox is looked up once.
    owned: RefCell<HashSet<SandboxId>>,
    connections: Cell<usize>,
    calls: Cell<usize>,
}

/// Serves the socket of each worker that comes, until that ends.
pub async fn serve_all(shard: Rc<Shard>, mut workers: UnboundedReceiver<(OwnedFd, Rc<Sandbox>)>) {
    while let Some((listener, worker)) = workers.recv().await {
        let accept = accept(shard.clone(), Watched::new(listener), worker.clone());
        runtime::spawn(async move { future::or(accept, async { _ = worker.context.ended().await }).await });
    }
}

async fn accept(shard: Rc<Shard>, listener: Watched<OwnedFd>, worker: Rc<Sandbox>) {
    let scope = Rc::new(Scope {
        label: Pair::new(LABEL, &worker.context.about.name),
        project: worker.context.about.project.clone(),
        owned: RefCell::default(),
        connections: Cell::new(0),
        calls: Cell::new(0),
    });
    loop {
        let socket = clients::next_connection(&shard.host.timer, &listener).await;
        let (shard, scope) = (shard.clone(), scope.clone());
        runtime::spawn(async move {
            let limit =
                clients::Limit { taken: &scope.connections, most: MAX_CONNECTIONS, whose: "a worker" };
            let on_call = |call, request| runtime::spawn(scope.clone().answer(shard.clone(), call, request));
            limit.converse(&shard.host.timer, socket, None, Mux::callee(None), on_call).await;
        });
    }
}

impl Scope {
    async fn answer(self: Rc<Self>, shard: Rc<Shard>, mut call: Call, mut request: Body) {
        call.project = Some(self.project.clone());
        self.calls.update(|count| count + 1);
        match self.confine(&shard, &mut request).await {
            Ok(()) => route::answer_client(&shard, call, request).await,
            Err(fault) => call.finish(Err::<Body, _>(fault)),
        }
        self.calls.update(|count| count - 1);
    }

    async fn confine(&self, shard: &Shard, request: &mut Body) -> Result<()> {
        if self.calls.get() > MAX_CALLS {
            return Err(Fault::new(
                Code::Overloaded,
                format!("a worker has at most {MAX_CALLS} calls at once"),
            ));
        }
        route::check_keys(request)?;
        match request {
            Body::Create(create) if create.worker => return Err(forbidden("make another worker")),
            Body::Create(create) if create.layout.is_some() => return Err(forbidden("make a group")),
            Body::Create(create) if create.checkpoint.is_some() => {
                return Err(forbidden("restore a checkpoint"));
            }
            Body::TakeCheckpoint(take) if take.is_durable => {
                return Err(forbidden("take a durable checkpoint"));
            }
            Body::Create(create) => {
                let has_namespaces = |system: &Option<Box<SystemOptions>>| {
                    system.as_ref().is_some_and(|it| it.allow_namespaces)
                };
                let worker = shard.sandboxes.find(&self.label.value)?;
                if has_namespaces(&create.system) && !has_namespaces(&worker.context.about.spec.system) {
                    return Err(forbidden("allow namespaces, which it cannot make itself"));
                }
                if create.system.as_ref().is_some_and(|system| system.has_outside_mounts()) {
                    return Err(forbidden("share a mount"));
                }
                crate::cluster::check_not_exhausted(&self.project)?;
                self.bound_network(shard, &mut create.network_rules)?;
                create.labels.retain(|label| label.name != LABEL);
                create.labels.push(self.label.clone());
                for name in create.key.iter_mut().chain(&mut create.attempt) {
                    *name = format!("{name} (of worker {})", self.label.value);
                }
            }
            Body::List(list) => self.narrow(&mut list.labels)?,
            // With no label of the caller's, these are refused as on any socket.
            Body::StopMatching(stop) if stop.labels.is_empty() => {}
            Body::PauseMatching(pause) if pause.labels.is_empty() => {}
            Body::StopMatching(stop) => self.narrow(&mut stop.labels)?,
            Body::PauseMatching(pause) => self.narrow(&mut pause.labels)?,
            Body::SetNetworkRules(set) => {
                self.check_owns(shard, set.sandbox.parse()?).await?;
                self.bound_network(shard, &mut set.rules)?;
            }
            Body::FnCall(_) => {}
            Body::Inspect(_)
            | Body::Stop(_)
            | Body::Pause(_)
            | Body::Resume(_)
            | Body::ReadTrajectory(_)
            | Body::ReadMarks(_)
            | Body::TakeCheckpoint(_)
            | Body::Rollback(_)
            | Body::Exec(_)
            | Body::Signal(_)
            | Body::Resize(_)
            | Body::OpenSession(_)
            | Body::CloseSession(_)
            | Body::Connect(_)
            | Body::ReadFile(_)
            | Body::WriteFile(_)
            | Body::Download(_)
            | Body::RemoveFile(_)
            | Body::AwaitMain(_)
            | Body::StopMain(_)
            | Body::ReadLogs(_)
            | Body::Annotate(_)
            | Body::SetDeadline(_)
            | Body::StartJob(_)
            | Body::ListJobs(_)
            | Body::FollowJob(_)
            | Body::WriteJob(_)
            | Body::StatFile(_)
            | Body::MakeFolder(_)
            | Body::MoveFile(_)
            | Body::OpenWatcher(_)
            | Body::ReadWatcher(_)
            | Body::CloseWatcher(_)
            | Body::Upload(_) => {
                self.check_owns(shard, request.sandbox().unwrap_or_default().parse()?).await?;
            }
            other if other.is_for_peripherals() => {
                self.check_owns(shard, other.sandbox().unwrap_or_default().parse()?).await?
            }
            other => return Err(forbidden(format_args!("make the call {}", other.name()))),
        }
        Ok(())
    }

    /// The worker's label goes first, so that the time of a search tells nothing of other sandboxes' labels.
    fn narrow(&self, labels: &mut Vec<Pair>) -> Result<()> {
        within("the number of labels", labels.len(), 0..=MAX_LABELS)?;
        labels.insert(0, self.label.clone());
        Ok(())
    }

    /// A worker hands on no more of the network than it has now.
    fn bound_network(&self, shard: &Shard, rules: &mut Vec<NetworkRule>) -> Result<()> {
        let worker = shard.sandboxes.find(&self.label.value)?;
        let excess = worker.context.network.policy().bound(rules, &shard.host.settings.network)?;
        excess.map_or(Ok(()), |target| {
            Err(forbidden(format_args!("allow {target:?}, which its own network rules do not")))
        })
    }

    /// Another's sandbox and one that does not exist get the same answer.
    async fn check_owns(&self, shard: &Shard, id: SandboxId) -> Result<()> {
        if self.owned.borrow().contains(&id) {
            return Ok(());
        }
        let recall = Recall { attempt: None, sandbox: Some(id.to_string()) };
        match shard.mesh.to(id.shard(shard.host.settings.shards)).ask::<SandboxInfo>(recall).await {
            Ok(info) if info.labels.contains(&self.label) => {}
            Err(fault) if fault.code != Code::SandboxNotFound => return Err(fault),
            _ => return Err(forbidden(format_args!("reach {id}, which is not one of its sandboxes"))),
        }
        let mut owned = self.owned.borrow_mut();
        if owned.len() == MAX_REMEMBERED_SANDBOXES {
            owned.clear();
        }
        owned.insert(id);
        Ok(())
    }
}

fn forbidden(what: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Forbidden, format!("a worker cannot {what}"))
}
