//! A sandbox's move to another node, which a gateway leads. It keeps its id, its key, its trajectory and its
//! checkpoints.
//!
//! ```text
//! this node:  stands still ─▶ a durable checkpoint ─▶ pending ─▶ sends its history ─▶ waits ──▶ ends as moved
//! the next:                                              restores it, and journals that ──┘  └─▶ or goes on here
//! ```
//!
//! Once the move is pending, only a gateway that has heard from the next node ends it. So the sandbox never runs on
//! both.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use dsec_journal::{History, Record, Spill};
use dsec_proto::journal::{self, Created, Marked};
use dsec_proto::limits::{DEFAULT_CREATE_TIMEOUT_S, MAX_SECONDS};
use dsec_proto::message::{
    Done, EndOfInput, HistoryPart, Located, Mark, MarkKind, MoveIn, MoveOut, MoveOutcome,
};
use dsec_proto::{Call, CheckpointId, Code, Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, Event, Order, Report, Request, Source};
use dsec_sched::spec::SandboxSpec;

use super::checkpoint::turn_on;
use super::create::{lifetimes_of, services_of};
use super::plan::Plan;
use super::{Sandbox, Sandboxes};
use crate::checkpoints::Terms;
use crate::gpus::gpu_state_is_unsaved;
use crate::journal::spill::{self, Replay};
use crate::runtime::to_its_end;

/// How long a move waits for a moment without calls, and how often it looks.
const PATIENCE: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(2);

impl Sandboxes {
    pub(super) async fn hold(&self, call: &Call, id: SandboxId) -> Result<Done> {
        let _stay = call.unless_failed(self.state.access(id, Access::Stay)).await;
        let node = self.state.read().moved_to(id);
        call.send(Located { name: id.to_string(), sandbox: None, node }).await?;
        call.expect().await
    }

    pub(super) async fn move_out(
        self: &Rc<Self>,
        call: &Call,
        MoveOut { sandbox, node }: MoveOut,
    ) -> Result<Done> {
        let id: SandboxId = sandbox.parse()?;
        let turn = call.unless_failed(self.state.hold(turn_on(id))).await?;
        let all = self.clone();
        let (pending, _turn) = to_its_end(async move { Ok((all.leave(id, node).await?, turn)) }).await?;
        let members: Vec<_> = self.state.read().group_of(id);
        let (checkpoint, node) =
            (pending.mark.checkpoint.clone().unwrap_or_default(), pending.mark.node.unwrap_or(node));
        let project = self.find(&sandbox)?.context.about.project.clone();
        call.send(MoveIn { sandbox, node, checkpoint, project }).await?;
        for member in &members {
            self.send_history(call, *member).await?;
        }
        call.send(EndOfInput {}).await?;

        if call.expect::<MoveOutcome>().await?.node.is_some() {
            members.iter().for_each(|member| self.state.report(*member, Report::Moved(node)));
            let _ = self.state.ask(Request::Stop(id)).await;
            return Ok(Done {});
        }
        let all = self.clone();
        to_its_end(async move { all.stay(&members, pending).await }).await.map(|()| Done {})
    }

    /// Gives the record of its pending move.
    async fn leave(&self, id: SandboxId, node: u32) -> Result<Marked> {
        let head = self.find(&id.to_string())?;
        let pending = self.state.index().history(id).and_then(|history| history.marks().pending());
        if let Some(pending) = pending.filter(|it| it.mark.kind == MarkKind::Move) {
            return self.state.commit().await.map(|()| pending);
        }
        // What can be told without waking it or holding it up.
        for member in head.with_peers() {
            self.check_stands_alone(&member).and(member.check_may_move().await)?;
        }
        let checkpoints = self.checkpoints()?;
        // Most of them go to the store while it still runs. One that its caller is putting there is left to that.
        for local in checkpoints.held_by(id) {
            let _turn = self.state.hold(turn_on(local.id)).await?;
            self.make_durable(&local, terms_of_move()).await?;
        }
        self.save_for_move(id, node).await
    }

    async fn save_for_move(&self, id: SandboxId, node: u32) -> Result<Marked> {
        let (checkpoints, timer) = (self.checkpoints()?, self.state.timer());
        let (ids, deadline) = (self.state.read().group_of(id), timer.now() + PATIENCE);
        let may_leave = || ids.iter().all(|id| self.state.read().get(*id).is_some_and(|it| it.may_leave()));
        let exclusive = loop {
            if may_leave()
                && let exclusive = self.hold_exclusively(id).await?
                && may_leave()
            {
                break exclusive;
            } else if timer.now() > deadline {
                return Err(Fault::new(Code::Overloaded, "a call is under way in it"));
            }
            timer.sleep(GLANCE).await;
        };
        let members = &exclusive.members;
        ids.iter().for_each(|id| self.state.report(*id, Report::Leaving(true)));
        let save = async {
            let id = CheckpointId { sandbox: id, token: getrandom::u64().unwrap_or_default() };
            let local = self.take_checkpoint(members, id).await?;
            for member in members {
                member.check_may_move().await?;
            }
            for earlier in checkpoints.held_by(id.sandbox) {
                self.make_durable(&earlier, terms_of_move()).await?;
            }
            checkpoints.publish(&local, terms_of_move()).await?;
            self.state.read().journal().check_writable().map(|()| id)
        };
        let checkpoint = match save.await {
            Ok(checkpoint) => Some(checkpoint.to_string()),
            Err(fault) => {
                self.thaw_after_snapshot(members).await;
                ids.iter().for_each(|id| self.state.report(*id, Report::Leaving(false)));
                return Err(fault);
            }
        };
        // From here on it stands still as an adopted one would.
        for Sandbox { context, .. } in members.iter().map(Rc::as_ref) {
            context.stillness.set_paused(true);
            context.stillness.end_snapshot();
        }
        let mark = Mark { kind: MarkKind::Move, checkpoint, node: Some(node), ..Mark::default() };
        let pending = Marked { is_pending: true, ..self.state.read().marked(id, mark) };
        self.state.send(Event::Record(pending.clone().into()));
        self.state.commit().await.map(|()| pending)
    }

    /// For a move that the next node has refused.
    async fn stay(&self, members: &[SandboxId], pending: Marked) -> Result<()> {
        let (project, unused) =
            (self.find(&pending.sandbox)?.context.about.project.clone(), pending.mark.checkpoint.clone());
        let mark = Mark { node: None, ..*pending.mark }.into();
        self.state.send(Event::Record(Marked { is_pending: false, mark, ..pending }.into()));
        self.state.commit().await?;
        for member in members.iter().filter_map(|id| self.get(*id)) {
            if let Err(fault) = async { member.instance.load().await.and(member.instance.thaw().await) }.await
            {
                member.context.lose(format!("it could not go on after a move had failed ({fault:.256})"));
            }
            member.context.stillness.set_paused(false);
            self.state.report(member.id(), Report::Leaving(false));
        }
        self.checkpoints()?.remove_from_store(&project, unused.into_iter().collect(), true).await.map(drop)
    }

    async fn send_history(&self, call: &Call, id: SandboxId) -> Result<()> {
        let read = |history: &History| {
            (history.records().cloned().collect::<Vec<_>>(), history.spills().collect::<Vec<_>>())
        };
        let (records, spills) = self.state.index().history(id).map(read).ok_or_else(|| id.unknown())?;
        let part = |record: &Record, spill: Option<Spill>| HistoryPart {
            sandbox: id.to_string(),
            record: record.as_bytes().into(),
            step: spill.map(|spill| spill.step),
            is_output: spill.is_some_and(|spill| spill.is_output),
        };
        for record in &records {
            call.send(part(record, None)).await?;
        }
        for (spill, length) in spills {
            let Some(mut file) = Replay::open(&self.writer.folder, id, spill, length).await? else {
                continue;
            };
            while let records = file.next_records().await?
                && !records.is_empty()
            {
                for record in &records {
                    call.send(part(record, Some(spill))).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn move_in(self: &Rc<Self>, call: &Call, request: MoveIn) -> Result<Done> {
        let (id, checkpoint): (SandboxId, CheckpointId) =
            (request.sandbox.parse()?, request.checkpoint.parse()?);
        // An earlier try is over by then, so a refusal is the last word.
        let turn = call.unless_failed(self.state.hold(turn_on(id))).await?;
        let has_arrived = |history: &History| {
            let is_this_move = |it: Marked| it.mark.checkpoint == Some(checkpoint.to_string());
            history.ended().is_none_or(|ended| !ended.frees_key) && history.marks().iter().any(is_this_move)
        };
        if self.state.index().history(id).is_some_and(has_arrived) {
            return self.state.commit().await.map(|()| Done {});
        }
        let (all, histories) = (self.clone(), self.receive_histories(call).await);
        let arrive = async move {
            let _turn = turn;
            let mut histories = histories?;
            let found = all.checkpoints()?.find_in_store(&request.project, checkpoint).await?;
            let mut parts = all.parts_from(&found, SandboxSpec::clone).await?;
            let ids = [found
                .manifest
                .checkpoint
                .sandboxes
                .iter()
                .map(|info| info.id.parse())
                .collect::<Result<Vec<_>>>()?];
            for (part, id) in parts.iter_mut().zip(&ids[0]) {
                let mut records = histories.remove(id).unwrap_or_default().into_iter();
                let created = records
                    .next()
                    .map(Created::try_from)
                    .ok_or_else(|| Fault::protocol("a history is missing"))??;
                part.arrival = Some((created, records.filter_map(after_move).collect()));
            }
            let source = Source::Move(lifetimes_of(&parts[0].spec));
            let (project, services) = (request.project, services_of(&ids));
            let order =
                Order { project: project.clone(), source, members: vec![(id, None)], services, key: None };
            let (timeout, now) = (Duration::from_secs_f64(DEFAULT_CREATE_TIMEOUT_S), all.state.timer().now());
            // It does not queue, since its callers wait meanwhile.
            let plan = Plan {
                is_restore: true,
                queue_for: Some(Duration::ZERO),
                ..Plan::new(project, parts, &ids, timeout, now)
            };
            all.make(order, plan, "no sandbox within the timeout").await
        };
        // The gateway may let the sandbox go on where it is.
        to_its_end(arrive).await.map(|_| Done {}).map_err(|fault| Fault { had_no_effect: true, ..fault })
    }

    /// Writes the files of long commands and output, and gives the records.
    async fn receive_histories(&self, call: &Call) -> Result<HashMap<SandboxId, Vec<journal::Body>>> {
        let (mut histories, mut open) = (HashMap::<_, Vec<_>>::new(), None);
        while let Some(HistoryPart { sandbox, record, step, is_output }) = call.next_item().await? {
            let (id, record) = (sandbox.parse()?, Record::from_bytes(&record));
            let Some(step) = step else {
                histories.entry(id).or_default().push(record.body()?);
                continue;
            };
            let file = (id, Spill { step, is_output });
            let log = open.take().filter(|(last, _)| *last == file).map(|(_, log)| log);
            open = Some((file, spill::write(&self.writer.folder, id, file.1, log, vec![record]).await?));
        }
        Ok(histories)
    }
}

impl Sandbox {
    async fn check_may_move(&self) -> Result<()> {
        let spec = &self.context.about.spec;
        match self.context.network.slot() {
            _ if spec.worker => Err(Fault::invalid("it is a worker, whose sandboxes are on its node")),
            _ if spec.gpus > 0 => Err(gpu_state_is_unsaved()),
            _ if spec.boot.is_some() => Err(Fault::invalid("it is a full VM")),
            Some(slot) if self.instance.may_have_outside_connections(slot).await => Err(Fault::new(
                Code::Overloaded,
                "it may have a connection to the outside, which a move would reset",
            )),
            _ => Ok(()),
        }
    }
}

fn terms_of_move() -> Terms {
    Terms { ttl: Duration::from_secs_f64(MAX_SECONDS), quotas: Vec::new(), ends_with_sandbox: true }
}

/// What the next node keeps of a record. It has the checkpoints only in the store, and gives the sandbox a new address.
fn after_move(record: journal::Body) -> Option<journal::Body> {
    match record {
        journal::Body::Marked(marked) => Some(Marked { manifest: None, is_pending: false, ..*marked }.into()),
        journal::Body::SetNetworkRules(_) | journal::Body::PauseChanged(_) => None,
        other => Some(other),
    }
}
