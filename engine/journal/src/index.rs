//! What a shard's records add up to. It does no I/O and reads no clock.
//!
//! Over its budget it forgets ended sandboxes, oldest first. With none left, a live one that has more
//! than an equal share gives up its own oldest output and unkeyed steps, so no sandbox can push out another's.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use dsec_proto::journal::Body;
use dsec_proto::{Result, SandboxId};

use crate::{History, Placements, Record, Size, Spill};

/// A client may yet repeat this many of a sandbox's latest calls, which are as many as can run at once.
const SPARED_STEPS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub size: Size,
    /// For how long an ended sandbox is kept.
    pub retention: Duration,
}

#[derive(Debug)]
pub struct Index {
    budget: Budget,
    histories: HashMap<SandboxId, History>,
    /// With their times, oldest first.
    ended: VecDeque<(f64, SandboxId)>,
    by_key: HashMap<String, SandboxId>,
    by_attempt: HashMap<String, SandboxId>,
    pub placements: Placements,
    size: Size,
    /// Files that are no longer wanted. With no spill named, all of the sandbox's.
    discarded: Vec<(SandboxId, Option<Spill>)>,
}

impl Index {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            histories: HashMap::new(),
            ended: VecDeque::new(),
            by_key: HashMap::new(),
            by_attempt: HashMap::new(),
            placements: Placements::default(),
            size: Size::default(),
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
        let before = self.histories.get(&id).map(History::size).unwrap_or_default();
        match (body, self.histories.get_mut(&id)) {
            (Body::Created(created), None) => {
                created.key.iter().for_each(|key| self.give_key(key, id));
                self.by_attempt.extend(created.attempt.clone().map(|attempt| (attempt, id)));
                self.histories.insert(id, History::new(record));
            }
            (Body::PauseChanged(_), Some(history)) => history.set_pause(record),
            (Body::SetNetworkRules(_), Some(history)) => history.set_network_rules(record),
            (Body::Refused(refused), Some(history)) => history.refuse(refused, record),
            (Body::Began(began), Some(history)) => history.begin(began, record),
            (Body::Finished(finished), Some(history)) => history.finish(finished, record),
            (Body::Ended(ended), Some(history)) => {
                if history.end(record) {
                    self.ended.push_back((ended.unix_s, id));
                    self.release_names(id, ended.frees_key);
                }
            }
            _ => return Ok(()),
        }
        self.size += self.histories[&id].size();
        self.size -= before;
        self.trim(id);
        Ok(())
    }

    pub fn history(&self, id: SandboxId) -> Option<&History> {
        self.histories.get(&id)
    }

    pub fn live(&self) -> impl Iterator<Item = (SandboxId, &History)> {
        self.histories.iter().filter(|(_, history)| history.is_alive()).map(|(id, history)| (*id, history))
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

    /// The fewest records that give this index again.
    pub fn records(&self) -> Vec<Record> {
        let ended = self.ended.iter().map(|(_, id)| &self.histories[id]);
        let histories = ended.chain(self.live().map(|(_, history)| history));
        histories.flat_map(History::records).chain(self.placements.records()).cloned().collect()
    }

    pub fn expire(&mut self, now_unix_s: f64) {
        let oldest_kept = now_unix_s - self.budget.retention.as_secs_f64();
        self.placements.expire(oldest_kept);
        while let Some((_, id)) = self.ended.pop_front_if(|(time, _)| *time < oldest_kept) {
            self.forget(id);
        }
    }

    pub fn take_discarded(&mut self) -> Vec<(SandboxId, Option<Spill>)> {
        std::mem::take(&mut self.discarded)
    }

    fn trim(&mut self, grown: SandboxId) {
        let budget = self.budget.size;
        let is_over =
            |size: Size| (size.record_bytes > budget.record_bytes, size.spilled_bytes > budget.spilled_bytes);
        while is_over(self.size) != (false, false)
            && let Some((_, id)) = self.ended.pop_front()
        {
            self.forget(id);
        }

        let sharers = self.histories.len() as u64;
        let Some(history) = self.histories.get_mut(&grown) else { return };
        loop {
            let (before, (has_many_records, has_much_output)) = (history.size(), is_over(self.size));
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
        if let Some(history) = earlier.and_then(|earlier| self.histories.get_mut(&earlier)) {
            self.size -= history.size();
            history.drop_key();
            self.size += history.size();
        }
    }

    fn forget(&mut self, id: SandboxId) {
        self.release_names(id, true);
        let size = self.histories.remove(&id).as_ref().map(History::size).unwrap_or_default();
        self.size -= size;
        self.discarded.push((id, None));
    }

    fn release_names(&mut self, id: SandboxId, also_key: bool) {
        let created = self.histories[&id].created();
        let names =
            [(created.attempt, &mut self.by_attempt), (created.key.filter(|_| also_key), &mut self.by_key)];
        for (name, index) in names {
            if let Some(name) = name.filter(|name| index.get(name) == Some(&id)) {
                index.remove(&name);
            }
        }
    }
}

/// The sandbox that a record is about.
pub fn subject(body: &Body) -> Result<SandboxId> {
    match body {
        Body::Created(created) => &created.info.id,
        Body::PauseChanged(pause) => &pause.sandbox,
        Body::SetNetworkRules(set) => &set.sandbox,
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
