//! `Pause`, `PauseMatching` and `Resume` calls, and the node's own reclaims.

use std::rc::Rc;

use dsec_proto::message::{Done, Paused};
use dsec_proto::{Body, Call, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, Freed, Reply, Request};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Sandbox, Sandboxes};
use crate::state::unexpected;

/// The sandboxes that one `PauseMatching` works on at a time, on each shard.
const MAX_PAUSING: usize = 64;

impl Sandboxes {
    pub(super) async fn pause_or_resume(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        Ok(match request {
            Body::Pause(request) => {
                let sandbox = self.find(&request.sandbox)?;
                if sandbox.group.is_some() {
                    let paused = self.pause_all(vec![sandbox.clone()]).await?;
                    return sandbox.context.end_reason().cloned().map_or(Ok(paused.into()), Err);
                }
                self.state.ask(Request::Pause(sandbox.id())).await?;
                self.save(&sandbox).await?.into()
            }
            Body::PauseMatching(request) => {
                self.pause_all(self.matching(call, &request.labels)).await?.into()
            }
            Body::Resume(request) => {
                self.state.access(request.sandbox.parse()?, Access::Awake).await.map(|_| Done {})?.into()
            }
            request => return Err(request.unexpected()),
        })
    }

    /// Takes the memory of a sandbox that is still idle or paused. Gives the bytes freed.
    pub async fn reclaim(&self, id: SandboxId) -> Result<u64> {
        let freed_bytes = self.empty(Request::Reclaim(id)).await?.unwrap_or_default().bytes();
        self.counters.reclaimed_under_pressure(freed_bytes);
        Ok(freed_bytes)
    }

    /// With the rest of their groups. All stand still before the first gives up its memory, which takes far longer.
    async fn pause_all(self: &Rc<Self>, sandboxes: Vec<Rc<Sandbox>>) -> Result<Paused> {
        let mut sandboxes: Vec<_> =
            sandboxes.iter().flat_map(Sandbox::with_peers).filter(|it| it.is_alive()).collect();
        sandboxes.sort_by_key(|sandbox| (sandbox.context.about.spec.group, sandbox.id()));
        sandboxes.dedup_by_key(|sandbox| sandbox.id());
        let pause = async |sandbox| {
            unless_gone(sandbox, self.state.ask(Request::Pause(sandbox.id())).await.map(drop))
        };
        stream::iter(&sandboxes).map(pause).buffer_unordered(MAX_PAUSING).try_collect::<()>().await?;
        sandboxes.retain(|sandbox| !sandbox.is_infra());
        let saves =
            stream::iter(&sandboxes).map(async |sandbox| unless_gone(sandbox, self.save(sandbox).await));
        let parts: Vec<_> = saves.buffer_unordered(MAX_PAUSING).try_collect().await?;
        Ok(parts.into_iter().chain([nothing_paused()]).sum())
    }

    /// It goes on if its caller leaves.
    async fn save(self: &Rc<Self>, sandbox: &Rc<Sandbox>) -> Result<Paused> {
        let (all, saved) = (self.clone(), sandbox.clone());
        let save = crate::runtime::to_its_end(async move {
            let freed = match all.empty(Request::Save(saved.id())).await? {
                Some(freed) => freed,
                // A call has resumed it already, so this is interrupted at once and only measures.
                None => saved.instance.reclaim(tokio::sync::oneshot::channel().1).await?,
            };
            all.counters.reclaimed_by_pause(freed.bytes());
            Ok(freed)
        });
        let freed: Freed = sandbox.context.unless_ended(save).await?;
        Ok(Paused {
            count: 1,
            reclaimed_bytes: freed.bytes(),
            resident_bytes: freed.after_bytes,
            ..nothing_paused()
        })
    }

    async fn empty(&self, request: Request) -> Result<Option<Freed>> {
        // Taken first, so that no call waits behind other sandboxes' reclaims.
        let _thread = self.reclaims.acquire().await.map_err(Fault::internal)?;
        match self.state.ask(request).await? {
            Reply::Emptied(freed) => Ok(freed),
            other => Err(unexpected(&other)),
        }
    }
}

/// One that ends meanwhile is not counted.
fn unless_gone<T: Default>(sandbox: &Rc<Sandbox>, outcome: Result<T>) -> Result<T> {
    if sandbox.is_alive() { outcome } else { Ok(T::default()) }
}

fn nothing_paused() -> Paused {
    Paused { has_swap: dsec_linux::swap::total_bytes() > 0, ..Paused::default() }
}
