//! What a shard's sandboxes share: the time, the journal, the open requests and the way out.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use dsec_journal::History;
use dsec_proto::journal::Body;
use dsec_proto::{Fault, Result, SandboxId};
use rustc_hash::FxHashMap;

use super::journal::{Journal, Position};
use super::{Access, Effect, Now, Reply, RequestId};

#[derive(Debug)]
pub(super) struct Context {
    pub now: Now,
    pub journal: Journal,
    pub effects: VecDeque<Effect>,
    /// The requests that wait for something, or hold it.
    pub open: FxHashMap<RequestId, Open>,
    /// At most one for each sandbox.
    pub alarms: BTreeSet<(Duration, SandboxId)>,
    /// Those that may be able to move on, before this step ends.
    pub due: VecDeque<Party>,
    /// In the order of their positions: who waits for a write, and the steps that agents hold until one.
    commits: VecDeque<(Position, Party)>,
    patient_commits: VecDeque<(Position, Party)>,
    forgets: VecDeque<(Position, SandboxId, u64)>,
}

#[derive(Debug)]
pub(super) enum Open {
    Waiting(SandboxId),
    Holding(SandboxId, Access),
    Watching(SandboxId, u64),
    Ordering,
    Locking(String),
    Committing(Position),
}

#[derive(Clone, Debug)]
pub(super) enum Party {
    Sandbox(SandboxId),
    Request(RequestId),
    /// An order that one of its members has failed.
    Refused(RequestId, Fault),
}

impl Context {
    pub fn new(journal: Journal) -> Self {
        Self {
            now: Now::default(),
            journal,
            effects: VecDeque::new(),
            open: FxHashMap::default(),
            alarms: BTreeSet::new(),
            due: VecDeque::new(),
            commits: VecDeque::new(),
            patient_commits: VecDeque::new(),
            forgets: VecDeque::new(),
        }
    }

    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// The last reply, unless the request has been closed.
    pub fn finish(&mut self, request: RequestId, reply: Result<Reply>) {
        if self.open.remove(&request).is_some() {
            self.emit(Effect::Reply(request, reply));
        }
    }

    /// A reply after which the request stays open.
    pub fn reply(&mut self, request: RequestId, reply: Reply, open: Open) {
        self.open.insert(request, open);
        self.emit(Effect::Reply(request, Ok(reply)));
    }

    pub fn history(&self, id: SandboxId) -> Option<&History> {
        self.journal.index.history(id)
    }

    /// The fault for a sandbox that has been removed, or never was.
    pub fn recorded_end(&self, id: SandboxId) -> Fault {
        self.history(id).and_then(History::ended).map_or_else(|| id.unknown(), |ended| *ended.reason)
    }

    pub fn try_append(&mut self, body: impl Into<Body>) -> Result<()> {
        self.journal.append(body.into())?;
        if self.journal.unwritten().len() == 1 {
            self.emit(Effect::Write { is_urgent: false });
        }
        Ok(())
    }

    /// For a record whose size has a bound.
    pub fn append(&mut self, body: impl Into<Body>) {
        self.try_append(body).expect("the record is far below the limit of a frame");
    }

    /// Has all that was appended written now, and `party` moved on once that has an outcome.
    pub fn commit(&mut self, party: Party) -> Position {
        let position = self.journal.end();
        if self.journal.outcome(position).is_some() {
            self.due.push_back(party);
        } else {
            self.commits.push_back((position, party));
            self.emit(Effect::Write { is_urgent: true });
        }
        position
    }

    /// The same, but `party` is due again once the records are written, however many writes fail first.
    pub fn commit_patiently(&mut self, party: Party) -> Position {
        let position = self.commit(party.clone());
        self.patient_commits.extend((self.journal.written() < position).then_some((position, party)));
        position
    }

    pub fn forget_once_written(&mut self, id: SandboxId, step: u64) {
        self.forgets.push_back((self.journal.end(), id, step));
    }

    pub fn note_write(&mut self, outcome: Result<usize>) {
        self.journal.note_write(outcome);
        let journal = &self.journal;
        while let Some((_, party)) =
            self.commits.pop_front_if(|(position, _)| journal.outcome(*position).is_some())
        {
            self.due.push_back(party);
        }
        while let Some((_, party)) =
            self.patient_commits.pop_front_if(|(position, _)| *position <= journal.written())
        {
            self.due.push_back(party);
        }
        while let Some((_, id, step)) =
            self.forgets.pop_front_if(|(position, ..)| *position <= journal.written())
        {
            self.effects.push_back(Effect::Forget(id, step));
        }
        if !journal.unwritten().is_empty() && journal.check_writable().is_ok() {
            self.emit(Effect::Write { is_urgent: !self.commits.is_empty() });
        }
    }
}
