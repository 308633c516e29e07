//! The calls that take, find, list and remove checkpoints.

use std::rc::Rc;

use dsec_journal::History;
use dsec_linux::processor;
use dsec_proto::journal::{Manifest, ManifestPart, Marked};
use dsec_proto::limits::{DEFAULT_CHECKPOINT_TTL_S, MAX_CHECKPOINTS};
use dsec_proto::message::{Checkpoint, Condition, Done, Mark, MarkKind, TakeCheckpoint, duration};
use dsec_proto::{Body, Call, CheckpointId, Code, Fault, Result, SandboxId, project};
use dsec_sched::sandbox::{Access, Event, Request};
use futures_util::future::{join_all, try_join_all};

use super::{Sandbox, Sandboxes};
use crate::checkpoints::{Checkpoints, Local, Terms, VERSION};
use crate::gpus::gpu_state_is_unsaved;
use crate::runtime::to_its_end;
use crate::state::{Pending, now_unix_s};

/// A sandbox, or a group with its infra container first, that nothing else changes meanwhile.
#[derive(Debug)]
pub struct Exclusive {
    pub members: Vec<Rc<Sandbox>>,
    _access: Vec<Pending>,
}

impl Sandboxes {
    pub(super) async fn answer_on_checkpoints(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        let (checkpoints, project) = (self.checkpoints()?, project::of(call));
        Ok(match request {
            Body::TakeCheckpoint(request) => {
                let all = self.clone();
                call.unless_failed(to_its_end(async move { all.checkpoint(*request).await })).await?.into()
            }
            Body::FindCheckpoint(request) => {
                let id = request.checkpoint.parse()?;
                (*checkpoints.find(&self.project_of(call, id), id).await?.manifest.checkpoint).into()
            }
            Body::RemoveCheckpoint(request) => {
                self.remove_checkpoint(call, request.checkpoint.parse()?).await?.into()
            }
            Body::ListCheckpoints(request) => {
                let ids = match &request.sandbox {
                    Some(id) => self.checkpoints_taken_by(self.find(id)?.id()),
                    None => checkpoints.list(project).await?,
                };
                for id in ids {
                    match checkpoints.find(&self.project_of(call, id), id).await {
                        Err(fault)
                            if matches!(fault.code, Code::CheckpointNotFound | Code::BadCheckpoint) => {}
                        found => call.send(*found?.manifest.checkpoint).await?,
                    }
                }
                Done {}.into()
            }
            request => return Err(request.unexpected()),
        })
    }

    pub(super) fn checkpoints(&self) -> Result<&Checkpoints> {
        self.env
            .checkpoints
            .as_ref()
            .ok_or_else(|| Fault::new(Code::Unsupported, "this node has no checkpoints"))
    }

    /// A caller that is confined to no project reaches the checkpoints of any sandbox that the node knows.
    pub(super) fn project_of(&self, call: &Call, id: CheckpointId) -> String {
        let owners = || Some(self.state.index().history(id.sandbox)?.created().info.project);
        call.project.clone().or_else(owners).unwrap_or_else(|| project::DEFAULT.into())
    }

    async fn checkpoint(&self, request: TakeCheckpoint) -> Result<Checkpoint> {
        let ttl = duration("ttl", request.ttl_s.unwrap_or(DEFAULT_CHECKPOINT_TTL_S))?;
        let id = CheckpointId { sandbox: request.sandbox.parse()?, token: request.attempt };
        if self.get(id.sandbox).is_some_and(|sandbox| sandbox.context.about.spec.gpus > 0) {
            return Err(gpu_state_is_unsaved());
        }
        let _turn = self.state.hold(turn_on(id)).await?;
        let _busy = self.state.access(id.sandbox, Access::Call).await?;
        let local = match self.checkpoints()?.get(id) {
            Some(repeated) => repeated,
            None => {
                let exclusive = self.hold_exclusively(id.sandbox).await?;
                self.make_room_for_checkpoint(id.sandbox).await?;
                let taken = self.take_checkpoint(&exclusive.members, id).await;
                self.thaw_after_snapshot(&exclusive.members).await;
                self.record_checkpoint(&exclusive.members, taken?)?
            }
        };
        let terms = Terms { ttl, quotas: request.quotas.unwrap_or_default(), ends_with_sandbox: false };
        let published = if request.is_durable { self.make_durable(&local, terms).await } else { Ok(()) };
        let checkpoint = *local.manifest.borrow().checkpoint.clone();
        drop(local);
        if let Err(fault) = published.and(self.state.commit().await) {
            self.release_checkpoint(id).await;
            return Err(fault);
        }
        Ok(checkpoint)
    }

    /// It is woken first.
    pub(super) async fn hold_exclusively(&self, id: SandboxId) -> Result<Exclusive> {
        let ids = self.state.read().group_of(id);
        if ids[0] != id {
            return Err(Fault::invalid(format!(
                "a service is saved and rolled back with its group, which is {}",
                ids[0]
            )));
        }
        // Asked for in one go, so that two callers cannot hold a part of a group each.
        let access: Vec<_> =
            ids.iter().map(|id| self.state.open(Request::Access(*id, Access::Snapshot))).collect();
        try_join_all(access.iter().map(Pending::reply)).await?;
        let members = ids.iter().map(|id| self.find(&id.to_string())).collect::<Result<_>>()?;
        Ok(Exclusive { members, _access: access })
    }

    /// Whatever comes of it, the caller must then [thaw](Self::thaw_after_snapshot) them.
    pub(super) async fn take_checkpoint(
        &self,
        members: &[Rc<Sandbox>],
        id: CheckpointId,
    ) -> Result<Rc<Local>> {
        members.iter().for_each(|member| member.context.stillness.begin_snapshot());
        members.iter().try_for_each(|member| self.check_stands_alone(member))?;
        let (local, created_unix_s) = (self.checkpoints()?.begin(id, members.len()).await?, now_unix_s());
        all_of(members.iter().map(|member| member.instance.freeze())).await?;
        let with_folders = || members.iter().zip(&local.folders);
        let saved = all_of(with_folders().map(|(member, to)| member.instance.save_state(to))).await?;
        all_of(with_folders().map(|(member, to)| member.instance.save_files(to))).await?;

        let mut parts = Vec::new();
        for (member, has_processes) in members.iter().zip(saved) {
            let context = &member.context;
            if member.has_running_main() && !has_processes {
                context.answered(member.await_main(Condition::Started)).await?;
            }
            context.check_untainted().await?;
            let running =
                self.state.read().get(member.id()).into_iter().flat_map(|it| it.running_steps()).collect();
            let image = serde_json::to_string(&context.about.image).map_err(Fault::internal)?;
            parts.push(ManifestPart { image, has_processes, running });
            local.layers.borrow_mut().extend(context.layers.get().cloned());
        }
        let checkpoint = Checkpoint {
            id: id.to_string(),
            parent: self
                .state
                .index()
                .history(id.sandbox)
                .and_then(|history| history.marks().last_checkpoint()),
            created_unix_s,
            has_processes: parts.iter().any(|part| part.has_processes),
            sandboxes: members.iter().map(|member| member.saved_info()).collect(),
            ..Checkpoint::default()
        };
        local.manifest.replace(Manifest {
            version: VERSION,
            checkpoint: checkpoint.into(),
            parts,
            processor: processor::features(),
        });
        Ok(local)
    }

    pub(super) async fn thaw_after_snapshot(&self, members: &[Rc<Sandbox>]) {
        let thaw = async |member: &Rc<Sandbox>| {
            if let Err(fault) = member.instance.thaw().await {
                member.context.lose(format!("it could not go on after a snapshot ({fault:.256})"));
            }
            member.context.stillness.end_snapshot();
        };
        join_all(members.iter().map(thaw)).await;
    }

    pub(super) async fn make_durable(&self, local: &Local, terms: Terms) -> Result<()> {
        if !local.is_durable() {
            self.checkpoints()?.publish(local, terms).await?;
            self.rewrite_mark(local.id, Some(local.manifest.borrow().clone()));
        }
        Ok(())
    }

    /// For a sandbox that has ended. Those that went to the store only for a move go too, unless it has moved on.
    pub(super) async fn release_checkpoints(&self, sandbox: &Sandbox) {
        let (Ok(checkpoints), id) = (self.checkpoints(), sandbox.id()) else { return };
        let held: Vec<_> =
            checkpoints.held_by(id).iter().map(|local| (local.id, local.is_durable())).collect();
        for (id, _) in &held {
            checkpoints.release(*id).await;
        }
        let stays_here = |history: &&History| history.is_here() && history.marks().pending().is_none();
        let marks: Vec<_> = self
            .state
            .index()
            .history(id)
            .filter(stays_here)
            .into_iter()
            .flat_map(|it| it.marks().iter())
            .collect();
        if !held.iter().any(|(_, is_durable)| *is_durable)
            && marks.iter().all(|it| it.mark.kind != MarkKind::Move)
        {
            return;
        }
        let own =
            marks.into_iter().filter(|it| matches!(it.mark.kind, MarkKind::Checkpoint | MarkKind::Move));
        let stored = own.filter_map(|marked| marked.mark.checkpoint).collect();
        // Otherwise they expire.
        let _ = checkpoints.remove_from_store(&sandbox.context.about.project, stored, true).await;
    }

    fn record_checkpoint(&self, members: &[Rc<Sandbox>], local: Rc<Local>) -> Result<Rc<Local>> {
        members.iter().try_for_each(|member| member.context.end_reason().cloned().map_or(Ok(()), Err))?;
        let manifest = local.manifest.borrow().clone();
        let (checkpoint, parent) = (Some(local.id.to_string()), manifest.checkpoint.parent.clone());
        let mark = Mark { kind: MarkKind::Checkpoint, checkpoint, parent, ..Mark::default() };
        let records = members.iter().map(|member| Marked {
            manifest: (member.id() == local.id.sandbox).then(|| manifest.clone().into()),
            ..self.state.read().marked(member.id(), mark.clone())
        });
        let records: Vec<_> = records.collect();
        dsec_journal::Record::new(records[0].clone())?;
        records.into_iter().for_each(|record| self.state.send(Event::Record(record.into())));
        self.checkpoints()?.keep(local.clone());
        Ok(local)
    }

    /// One that is durable gives up its place, and is restored from the store from then on.
    async fn make_room_for_checkpoint(&self, sandbox: SandboxId) -> Result<()> {
        let held = self.checkpoints()?.held_by(sandbox);
        if held.len() < MAX_CHECKPOINTS {
            return Ok(());
        }
        let oldest = held.into_iter().find(|local| local.is_durable());
        let message = format!("a sandbox holds at most {MAX_CHECKPOINTS} checkpoints: remove one");
        let full = Fault { retryable: false, ..Fault::new(Code::Overloaded, message).by_caller() };
        self.release_checkpoint(oldest.map(|local| local.id).ok_or(full)?).await;
        Ok(())
    }

    /// Removing it twice is no error.
    async fn remove_checkpoint(&self, call: &Call, id: CheckpointId) -> Result<Done> {
        let (checkpoints, project) = (self.checkpoints()?, self.project_of(call, id));
        let is_own = self.get(id.sandbox).is_some_and(|sandbox| sandbox.context.about.project == project);
        let is_local = checkpoints.get(id).is_some_and(|local| is_own && !local.is_durable());
        if is_own && checkpoints.get(id).is_some() {
            // A rollback that has begun must find it after a restart.
            let _ready = call.unless_failed(self.state.access(id.sandbox, Access::Ready)).await?;
            self.release_checkpoint(id).await;
        }
        if !is_local {
            checkpoints.remove_from_store(&project, vec![id.to_string()], false).await?;
        }
        Ok(Done {})
    }

    /// The journal lets go of it before the disk does.
    async fn release_checkpoint(&self, id: CheckpointId) {
        self.rewrite_mark(id, None);
        let _ = self.state.commit().await;
        if let Ok(checkpoints) = self.checkpoints() {
            checkpoints.release(id).await;
        }
    }

    fn rewrite_mark(&self, id: CheckpointId, manifest: Option<Manifest>) {
        let (name, manifest) = (Some(id.to_string()), manifest.map(Box::new));
        let is_its = |marked: &Marked| marked.manifest.is_some() && marked.mark.checkpoint == name;
        let found = self
            .state
            .index()
            .history(id.sandbox)
            .and_then(|history| history.marks().iter().rev().find(is_its));
        found.into_iter().for_each(|marked| {
            self.state.send(Event::Record(Marked { manifest: manifest.clone(), ..marked }.into()))
        });
    }

    /// In that order, and also those that it no longer has.
    fn checkpoints_taken_by(&self, id: SandboxId) -> Vec<CheckpointId> {
        let index = self.state.index();
        let marks = index.history(id).into_iter().flat_map(|history| history.marks().iter());
        marks
            .filter(|it| it.mark.kind == MarkKind::Checkpoint)
            .filter_map(|it| it.mark.checkpoint?.parse().ok())
            .collect()
    }

    pub(super) fn check_stands_alone(&self, sandbox: &Sandbox) -> Result<()> {
        let is_shared = self.state.index().history(sandbox.id()).is_some_and(History::is_shared);
        match is_shared
            || sandbox.context.about.spec.system.as_ref().is_some_and(|it| it.has_outside_mounts())
        {
            true => Err(Fault::invalid(
                "a sandbox that shares files or a network with others outside a group has no checkpoints",
            )),
            false => Ok(()),
        }
    }
}

/// The lock of a checkpoint, or of a sandbox's move.
pub(super) fn turn_on(id: impl std::fmt::Display) -> Request {
    Request::Lock(format!("\0\0\0{id}"))
}

/// Each runs to its end, whatever becomes of the others.
async fn all_of<T>(work: impl Iterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    join_all(work).await.into_iter().collect()
}
