//! The socket inside a worker. It reaches the sandboxes that carry the worker's label, and nothing else.
//!
//! Whatever is not named here is refused, so a request that is added to the protocol starts out forbidden.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::rc::Rc;

use dsec_proto::message::{NetworkRule, Pair, Recall, SandboxInfo};
use dsec_proto::mux::Mux;
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId};

use super::{Shard, clients, route};
use crate::runtime::{self, Watched};
use crate::sandbox::plan::{MAX_LABELS, within};

/// Where a worker finds its socket.
pub const ENDPOINT: &str = "unix:///dev/node/dsec.sock";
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

/// Binds the socket, and gives the task that serves it.
pub fn listen(
    shard: &Rc<Shard>,
    worker: SandboxId,
    project: &str,
) -> Result<impl Future<Output = ()> + use<>> {
    let listener = shard.settings.site.listen_for_worker(&worker.to_string());
    let listener = Watched::new(listener.map_err(|error| Fault::new(Code::Unavailable, error.to_string()))?);
    let scope = Rc::new(Scope {
        label: Pair::new(LABEL, worker.to_string()),
        project: project.to_owned(),
        owned: RefCell::default(),
        connections: Cell::new(0),
        calls: Cell::new(0),
    });
    let shard = shard.clone();
    Ok(async move {
        loop {
            let socket = clients::next_connection(&shard, &listener).await;
            let (shard, scope) = (shard.clone(), scope.clone());
            runtime::spawn(async move {
                let room =
                    clients::Room { taken: &scope.connections, most: MAX_CONNECTIONS, whose: "a worker" };
                let on_call =
                    |call, request| runtime::spawn(scope.clone().answer(shard.clone(), call, request));
                clients::converse(&shard, socket, None, Mux::callee(None), room, on_call).await;
            });
        }
    })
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
            Body::Create(create) => {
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
            | Body::Exec(_)
            | Body::Signal(_)
            | Body::Resize(_)
            | Body::OpenSession(_)
            | Body::CloseSession(_)
            | Body::Connect(_)
            | Body::ReadFile(_)
            | Body::WriteFile(_)
            | Body::Download(_)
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
        let worker = shard.sandbox(&self.label.value)?;
        let excess = worker.network.policy().bound(rules, &shard.settings.network)?;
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
        match shard.mesh.to(id.shard(shard.settings.shards)).ask::<SandboxInfo>(recall).await {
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
