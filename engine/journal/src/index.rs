//! What a shard's records add up to. It does no I/O and reads no clock.
//!
//! The budget is the whole node's, so each index is told what the [others](Use) hold. Over it, the node gives up the
//! trajectories of ended sandboxes, oldest first. With none left, a live one that has more than an equal share gives up
//! its own oldest output and unkeyed steps, so no sandbox can push out another's.
//!
//! A key is never given up before its time. Of its sandbox a stub is left, which has a budget of its own.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;
use std::time::Duration;

use dsec_proto::journal::Body;
use dsec_proto::search::Place;
use dsec_proto::{Code, Fault, Result, SandboxId};

use crate::{History, KeyHashes, Placements, Record, Size, Spill};

/// A client may yet repeat this many of a sandbox's latest calls, which are as many as can run at once.
const SPARED_STEPS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub size: Size,
    /// For how long an ended sandbox is kept.
    pub retention: Duration,
}

/// What one shard holds, or several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Use {
    size: Size,
    stub_bytes: u64,
    trajectories: u64,
    /// When the oldest ended that still has its trajectory, in microseconds.
    oldest_end: Option<u64>,
}

impl std::iter::Sum for Use {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum.size += part.size;
            sum.stub_bytes += part.stub_bytes;
            sum.trajectories += part.trajectories;
            sum.oldest_end = sum.oldest_end.into_iter().chain(part.oldest_end).min();
            sum
        })
    }
}

#[derive(Debug)]
pub struct Index {
    budget: Budget,
    histories: HashMap<SandboxId, History>,
    /// The ended ones, after their times in microseconds: those that have their trajectories, and the stubs.
    ended: BTreeSet<(u64, SandboxId)>,
    stubs: BTreeSet<(u64, SandboxId)>,
    /// Those of them that live on elsewhere.
    moved: BTreeSet<SandboxId>,
    /// All but the stubs.
    places: BTreeSet<Place>,
    by_key: HashMap<String, SandboxId>,
    key_hashes: KeyHashes,
    by_attempt: HashMap<String, SandboxId>,
    pub placements: Placements,
    /// When some of the node's records were found to be lost, until all that they could have said has expired.
    pub loss_unix_s: Option<f64>,
    /// Of all but the stubs.
    size: Size,
    stub_bytes: u64,
    others: Use,
    /// Files that are no longer wanted. With no spill named, all of the sandbox's.
    discarded: Vec<(SandboxId, Option<Spill>)>,
}

impl Index {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            histories: HashMap::new(),
            ended: BTreeSet::new(),
            stubs: BTreeSet::new(),
            moved: BTreeSet::new(),
            places: BTreeSet::new(),
            by_key: HashMap::new(),
            key_hashes: KeyHashes::default(),
            by_attempt: HashMap::new(),
            placements: Placements::default(),
            loss_unix_s: None,
            size: Size::default(),
            stub_bytes: 0,
            others: Use::default(),
            discarded: Vec::new(),
        }
    }

    /// `record` holds `body`. One about a sandbox that has been forgotten changes nothing.
    pub fn apply(&mut self, body: &Body, record: Record) -> Result<()> {
        if let Body::Placed(placed) = body {
            self.placements.apply(placed, record);
            return Ok(());
        }
        let id = subject(body)?;
        if let (Body::Created(created), Some(ended)) =
            (body, self.histories.get(&id).and_then(History::ended))
            && !created.is_stub
        {
            // Only a move brings an id again, and it brings the files too.
            self.forget((microseconds(ended.unix_s), id));
            self.discarded.retain(|(other, _)| *other != id);
        }
        if self.histories.get(&id).is_some_and(|history| history.is_stub() && !history.is_alive()) {
            return Ok(());
        }
        let before = self.histories.get(&id).map(History::size).unwrap_or_default();
        match (body, self.histories.get_mut(&id)) {
            (Body::Created(created), None) => {
                created.key.iter().for_each(|key| self.give_key(key, id));
                self.by_attempt.extend(created.attempt.clone().map(|attempt| (attempt, id)));
                self.places.extend((!created.is_stub).then(|| Place::new(created.info.created_unix_s, id)));
                self.histories.insert(id, History::new(created, record));
            }
            (Body::PauseChanged(_), Some(history)) => history.set_pause(record),
            (Body::SetNetworkRules(_), Some(history)) => history.set_network_rules(record),
            (Body::MainExited(_), Some(history)) => history.set_main_exit(record),
            (Body::SetDeadline(_), Some(history)) => history.set_deadline(record),
            (Body::Annotate(_), Some(history)) => history.set_annotations(record),
            (Body::Shared(_), Some(history)) => history.set_shared(record),
            (Body::Changed(changed), Some(history)) => history.set_changed(changed, record),
            (Body::Marked(marked), Some(history)) => history.mark(marked, record),
            (Body::Relaunched(relaunched), Some(history)) => history.relaunch(relaunched)?,
            (Body::Refused(refused), Some(history)) => history.refuse(refused, record),
            (Body::Began(began), Some(history)) => history.begin(began, record),
            (Body::Finished(finished), Some(history)) => history.finish(finished, record),
            (Body::Ended(ended), Some(history)) => {
                if history.end(record) {
                    self.ended.insert((microseconds(ended.unix_s), id));
                    self.release_names(id, ended.frees_key);
                    self.moved.extend(ended.moved_to.map(|_| id));
                }
            }
            _ => return Ok(()),
        }
        self.size += self.histories[&id].size();
        self.size -= before;
        if let Body::Ended(ended) = body
            && self.histories[&id].is_stub()
        {
            self.give_up((microseconds(ended.unix_s), id));
        }
        self.trim(id);
        Ok(())
    }

    pub fn history(&self, id: SandboxId) -> Option<&History> {
        self.histories.get(&id)
    }

    pub fn live(&self) -> impl Iterator<Item = (SandboxId, &History)> {
        self.histories.iter().filter(|(_, history)| history.is_alive()).map(|(id, history)| (*id, history))
    }

    /// Those that have their trajectories and follow `after`, in the order of a search.
    pub fn newest_first(&self, after: Option<Place>) -> impl Iterator<Item = (Place, &History)> {
        let places = self.places.range((Bound::Unbounded, after.map_or(Bound::Unbounded, Bound::Excluded)));
        places.rev().map(|place| (*place, &self.histories[&place.id]))
    }

    pub fn has_moved_sandboxes(&self) -> bool {
        !self.moved.is_empty()
    }

    /// Whether a sandbox or a placement has a key with this [hash](crate::key_hash).
    pub fn knows_key_hash(&self, hash: u64) -> bool {
        self.key_hashes.contains(hash) || self.placements.has_hash(hash)
    }

    pub fn sandbox_of_key(&self, key: &str) -> Option<SandboxId> {
        self.by_key.get(key).copied()
    }

    pub fn sandbox_of_attempt(&self, attempt: &str) -> Option<SandboxId> {
        self.by_attempt.get(attempt).copied()
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn stub_bytes(&self) -> u64 {
        self.stub_bytes
    }

    pub fn own_use(&self) -> Use {
        Use {
            size: self.size,
            stub_bytes: self.stub_bytes,
            trajectories: (self.histories.len() - self.stubs.len()) as u64,
            oldest_end: self.ended.first().map(|(time, _)| *time),
        }
    }

    /// Takes what the node's other shards hold.
    pub fn share_with(&mut self, others: Use) {
        self.others = others;
        self.trim_ended();
    }

    /// For a key that is not known. Fails if a lost record may have had it.
    pub fn check_no_key_was_lost(&self) -> Result<()> {
        let message = "the node's journal has lost records, so it cannot tell whether this key has been used. It takes \
                       new keys again after journal.retention, or once its operator has removed journal/damaged from \
                       its root and sent it SIGUSR2";
        let refusal =
            || Fault { had_no_effect: true, retryable: false, ..Fault::new(Code::Unavailable, message) };
        self.loss_unix_s.map_or(Ok(()), |_| Err(refusal()))
    }

    /// For a key that is not known. Fails if it may not be new, or could not be kept for its time.
    pub fn check_new_key(&self) -> Result<()> {
        self.check_no_key_was_lost()?;
        if self.stub_bytes + self.others.stub_bytes < self.budget.size.record_bytes {
            return Ok(());
        }
        let message = "the node has no room for more keys: raise journal.size_mb, or lower journal.retention";
        Err(Fault { had_no_effect: true, ..Fault::new(Code::Overloaded, message) })
    }

    /// The fewest records that give this index again.
    pub fn records(&self) -> Vec<Record> {
        let ended = self.stubs.iter().chain(&self.ended).map(|(_, id)| &self.histories[id]);
        let histories = ended.chain(self.live().map(|(_, history)| history));
        histories.flat_map(History::records).chain(self.placements.records()).cloned().collect()
    }

    pub fn expire(&mut self, now_unix_s: f64) {
        let oldest_kept = now_unix_s - self.budget.retention.as_secs_f64();
        self.placements.expire(oldest_kept);
        self.loss_unix_s.take_if(|unix_s| *unix_s < oldest_kept);
        let is_old = |(time, _): &&(u64, SandboxId)| *time < microseconds(oldest_kept);
        while let Some(&end) = self.stubs.first().filter(is_old).or(self.ended.first().filter(is_old)) {
            self.forget(end);
        }
    }

    pub fn take_discarded(&mut self) -> Vec<(SandboxId, Option<Spill>)> {
        std::mem::take(&mut self.discarded)
    }

    fn node_size(&self) -> Size {
        let mut size = self.size;
        size += self.others.size;
        size
    }

    /// Whether the node has too many records, and whether it has too much output.
    fn is_over(&self) -> (bool, bool) {
        let size = self.node_size();
        (
            size.record_bytes > self.budget.size.record_bytes,
            size.spilled_bytes > self.budget.size.spilled_bytes,
        )
    }

    fn trim_ended(&mut self) {
        while self.is_over() != (false, false)
            && let Some((&oldest, &(newest, _))) = self.ended.first().zip(self.ended.last())
            // Shards hear of each other only now and then, so each may go a little way past another's oldest.
            && self.others.oldest_end.is_none_or(|theirs| oldest.0 <= theirs + newest.saturating_sub(theirs) / 10)
        {
            self.give_up(oldest);
        }
    }

    fn give_up(&mut self, end @ (_, id): (u64, SandboxId)) {
        let history = &self.histories[&id];
        if history.created().key.is_none_or(|key| self.sandbox_of_key(&key) != Some(id)) {
            return self.forget(end);
        }
        let stub = history.to_stub();
        self.places.remove(&Place::new(history.created_unix_s(), id));
        self.size -= history.size();
        self.stub_bytes += stub.size().record_bytes;
        self.histories.insert(id, stub);
        self.ended.remove(&end);
        self.stubs.insert(end);
        self.discarded.push((id, None));
    }

    fn trim(&mut self, grown: SandboxId) {
        self.trim_ended();
        // Other shards will soon give up their ended sandboxes. On a busy node they always have some, so not for ever.
        let (total, most) = (self.node_size(), self.budget.size);
        let is_close = total.record_bytes / 5 * 4 <= most.record_bytes
            && total.spilled_bytes / 5 * 4 <= most.spilled_bytes;
        if self.others.oldest_end.is_some() && is_close {
            return;
        }
        let (budget, sharers) = (self.budget.size, self.own_use().trajectories + self.others.trajectories);
        loop {
            let (has_many_records, has_much_output) = self.is_over();
            let Some(history) = self.histories.get_mut(&grown).filter(|history| !history.is_stub()) else {
                return;
            };
            let before = history.size();
            let dropped = if has_much_output && before.spilled_bytes > budget.spilled_bytes / sharers {
                history.drop_oldest_spill().map(|spill| vec![spill])
            } else {
                None
            };
            let is_long = has_many_records && before.record_bytes > budget.record_bytes / sharers;
            let Some(dropped) =
                dropped.or_else(|| is_long.then(|| history.drop_oldest_step(SPARED_STEPS))?)
            else {
                return;
            };
            self.discarded.extend(dropped.into_iter().map(|spill| (grown, Some(spill))));
            self.size += history.size();
            self.size -= before;
        }
    }

    /// A sandbox that was given up may not have ended yet. It loses the key in its own record too, or the order of
    /// [`Self::records`] would decide whose the key is.
    fn give_key(&mut self, key: &str, id: SandboxId) {
        let earlier = self.by_key.insert(key.to_owned(), id);
        if earlier.is_none() {
            self.key_hashes.add(key);
        }
        match earlier.and_then(|earlier| Some((earlier, self.histories.get_mut(&earlier)?))) {
            Some((earlier, stub)) if stub.is_stub() && !stub.is_alive() => {
                let time = stub.ended().map_or(0, |ended| microseconds(ended.unix_s));
                self.forget((time, earlier));
            }
            Some((_, history)) => {
                self.size -= history.size();
                history.drop_key();
                self.size += history.size();
            }
            None => {}
        }
    }

    fn forget(&mut self, end @ (_, id): (u64, SandboxId)) {
        self.release_names(id, true);
        self.moved.remove(&id);
        self.places.remove(&Place::new(self.histories[&id].created_unix_s(), id));
        let size = self.histories.remove(&id).as_ref().map(History::size).unwrap_or_default();
        if self.stubs.remove(&end) {
            self.stub_bytes -= size.record_bytes;
        } else {
            self.ended.remove(&end);
            self.size -= size;
        }
        self.discarded.push((id, None));
    }

    fn release_names(&mut self, id: SandboxId, also_key: bool) {
        let created = self.histories[&id].created();
        if let Some(attempt) = created.attempt.filter(|attempt| self.by_attempt.get(attempt) == Some(&id)) {
            self.by_attempt.remove(&attempt);
        }
        if let Some(key) = created.key.filter(|key| also_key && self.by_key.get(key) == Some(&id)) {
            self.by_key.remove(&key);
            self.key_hashes.remove(&key);
        }
    }
}

fn microseconds(unix_s: f64) -> u64 {
    Duration::try_from_secs_f64(unix_s).ok().and_then(|time| time.as_micros().try_into().ok()).unwrap_or(0)
}

/// The sandbox that a record is about.
pub fn subject(body: &Body) -> Result<SandboxId> {
    match body {
        Body::Created(created) => &created.info.id,
        Body::PauseChanged(pause) => &pause.sandbox,
        Body::SetNetworkRules(set) => &set.sandbox,
        Body::MainExited(exited) => &exited.sandbox,
        Body::SetDeadline(set) => &set.sandbox,
        Body::Annotate(set) => &set.sandbox,
        Body::Shared(shared) => &shared.sandbox,
        Body::Changed(changed) => &changed.sandbox,
        Body::Marked(marked) => &marked.sandbox,
        Body::Relaunched(relaunched) => &relaunched.sandbox,
        Body::Refused(refused) => &refused.sandbox,
        Body::Began(began) => &began.command.sandbox,
        Body::Finished(finished) => &finished.sandbox,
        Body::Ended(ended) => &ended.sandbox,
        // No sandbox has this id, but it leads to the right shard.
        Body::Placed(placed) => return Ok(SandboxId::new([0; 10], 0, placed.home)),
        other => return Err(other.unexpected()),
    }
    .parse()
}
