//! The socket inside a worker. It reaches the sandboxes that carry the worker's label, and nothing else.
//!
//! Whatever is not named here is refused, so a request that is added to the protocol starts out forbidden.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use dsec_proto::limits::within;
use dsec_proto::message::{
    Create, Inspect, Locate, Located, NetworkRule, Pair, SandboxInfo, SystemOptions, cpu_millis,
};
use dsec_proto::mux::Mux;
use dsec_proto::shard::Recall;
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, project};
use dsec_sched::quota::Amount;
use dsec_sched::spec::MAX_LABELS;
use futures_lite::future;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{Shard, clients, route};
use crate::cluster::quotas::{self, Room};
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
    connections: clients::Connections,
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
        connections: clients::Connections::new(MAX_CONNECTIONS, "a worker"),
        calls: Cell::new(0),
    });
    loop {
        let socket = clients::next_connection(&shard.host.timer, &listener).await;
        let (shard, scope) = (shard.clone(), scope.clone());
        runtime::spawn(async move {
            let on_call = |call, request| runtime::spawn(scope.clone().answer(shard.clone(), call, request));
            let drive = async |link: &_, stream: &_| dsec_proto::socket::drive(link, stream, on_call).await;
            scope.connections.converse(&shard.host.timer, socket, None, Mux::callee(None), drive).await;
        });
    }
}

impl Scope {
    async fn answer(self: Rc<Self>, shard: Rc<Shard>, mut call: Call, mut request: Body) {
        call.project = Some(self.project.clone());
        self.calls.update(|count| count + 1);
        let admit = async {
            self.confine(&shard, &mut request).await?;
            match &mut request {
                Body::Create(create) => call.unless_failed(self.charge(&shard, create)).await,
                _ => Ok(None),
            }
        };
        match admit.await {
            Ok(_room) => route::answer_client(&shard, call, request, false).await,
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
                if create.privileged {
                    return Err(forbidden("make a privileged microVM"));
                }
                if create.system.as_ref().is_some_and(|system| system.has_outside_mounts()) {
                    return Err(forbidden("share a mount"));
                }
                self.bound_network(shard, &mut create.network_rules)?;
                create.labels.retain(|label| label.name != LABEL);
                create.labels.push(self.label.clone());
                for name in create.key.iter_mut().chain(&mut create.attempt) {
                    *name = format!("{name} (of worker {})", self.label.value);
                }
            }
            Body::List(list) => self.narrow(&mut list.labels)?,
            Body::Search(search) => self.narrow(&mut search.labels)?,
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
            | Body::Summarize(_)
            | Body::ListChanges(_)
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

    /// A repeat takes no room: what fills the quota may be its own sandbox.
    async fn charge(&self, shard: &Shard, create: &mut Create) -> Result<Option<Room>> {
        if !quotas::is_limited(&self.project) || self.is_made(shard, create).await? {
            return Ok(None);
        }
        let (timer, defaults) = (&shard.host.timer, shard.host.settings.defaults);
        let cores = create.cpu_cores_limit.unwrap_or(defaults.cpu_cores_limit);
        let memory_mb = create.memory_limit_mb.unwrap_or(defaults.memory_limit_mb);
        let amount = Amount::of(cpu_millis(cores), memory_mb.try_into().unwrap_or(0), create.gpus);
        let (start, timeout) = (timer.now(), create.timeout()?);
        let room = quotas::charge(timer, &self.project, amount, false, timeout).await?;
        create.timeout_s = Some(timeout.saturating_sub(timer.now() - start).as_secs_f64().max(0.001));
        Ok(Some(room))
    }

    /// Whether the create's sandbox is alive already.
    async fn is_made(&self, shard: &Shard, create: &Create) -> Result<bool> {
        let scoped = |name: &String| vec![project::scoped(&self.project, name).into_owned()];
        let search = match (&create.key, &create.attempt) {
            (Some(key), _) => Locate { keys: scoped(key), ..Locate::default() },
            (None, Some(name)) if create.is_repeat => Locate { attempts: scoped(name), ..Locate::default() },
            _ => return Ok(false),
        };
        for (peer, part) in (0..).zip(shard.relay.call_all(None, &search.into()).await?) {
            if let Some(Located { sandbox: Some(sandbox), .. }) = part.next_item().await? {
                return Ok(shard.relay.to(peer).ask::<SandboxInfo>(Inspect { sandbox }).await.is_ok());
            }
        }
        Ok(false)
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
