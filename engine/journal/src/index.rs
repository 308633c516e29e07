//! What a shard's records add up to. It does no I/O and reads no clock.
//!
//! Over its budget it forgets ended sandboxes, oldest first. With none left, a live one that has more
//! than an equal share gives up its own oldest output and unkeyed steps, so no sandbox can push out another's.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use dsec_proto::journal::{Body};
use dsec_proto::{Result, SandboxId};

use crate::{Page, Placements, Record, Size, Spill};

/// A client may yet repeat this many of a sandbox's latest calls, which are as many as can run at once.
const SPARED_STEPS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub size: Size,
    /// For how long an ended sandbox is kept.
    pub retention: Duration,
}

#[derive(Debug)]
pub struct Book {
    budget: Budget,
    pages: HashMap<SandboxId, Page>,
    /// With their times, oldest first.
    ended: VecDeque<(f64, SandboxId)>,
    by_key: HashMap<String, SandboxId>,
    by_attempt: HashMap<String, SandboxId>,
    pub placements: Placements,
    size: Size,
    /// Files that are no longer wanted. With no spill named, all of the sandbox's.
    discarded: Vec<(SandboxId, Option<Spill>)>,
}

impl Book {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            pages: HashMap::new(),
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
        let before = self.pages.get(&id).map(Page::size).unwrap_or_default();
        match (body, self.pages.get_mut(&id)) {
            (Body::Created(born), None) => {
                self.by_key.extend(born.key.clone().map(|key| (key, id)));
                self.by_attempt.extend(born.attempt.clone().map(|attempt| (attempt, id)));
                self.pages.insert(id, Page::new(record));
            }
            (Body::PauseChanged(_), Some(page)) => page.rest(record),
            (Body::SetNetworkRules(_), Some(page)) => page.set_network_rules(record),
            (Body::Refused(refused), Some(page)) => page.refuse(refused, record),
            (Body::Began(began), Some(page)) => page.begin(began, record),
            (Body::Finished(finished), Some(page)) => page.finish(finished, record),
            (Body::Ended(died), Some(page)) => {
                if page.die(record) {
                    self.ended.push_back((died.unix_s, id));
                    self.release_names(id, died.frees_key);
                }
            }
            _ => return Ok(()),
        }
        self.size += self.pages[&id].size();
        self.size -= before;
        self.trim(id);
        Ok(())
    }

    pub fn page(&self, id: SandboxId) -> Option<&Page> {
        self.pages.get(&id)
    }

    pub fn live(&self) -> impl Iterator<Item = (SandboxId, &Page)> {
        self.pages.iter().filter(|(_, page)| page.is_alive()).map(|(id, page)| (*id, page))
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

    /// The fewest records that give this book again.
    pub fn records(&self) -> Vec<Record> {
        let ended = self.ended.iter().map(|(_, id)| &self.pages[id]);
        let pages = ended.chain(self.live().map(|(_, page)| page));
        pages.flat_map(Page::records).chain(self.placements.records()).cloned().collect()
    }

    pub fn expire(&mut self, now_unix_s: f64) {
        let oldest_kept = now_unix_s - self.budget.retention.as_secs_f64();
        self.placements.expire(oldest_kept);
        while let Some((_, id)) = self.ended.pop_front_if(|(ended, _)| *ended < oldest_kept) {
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

        let sharers = self.pages.len() as u64;
        let Some(page) = self.pages.get_mut(&grown) else { return };
        loop {
            let (before, (has_many_records, has_much_output)) = (page.size(), is_over(self.size));
            let dropped = if has_much_output && before.spilled_bytes > budget.spilled_bytes / sharers {
                page.drop_oldest_spill().map(|spill| vec![spill])
            } else {
                None
            };
            let is_long = has_many_records && before.record_bytes > budget.record_bytes / sharers;
            let Some(dropped) = dropped.or_else(|| is_long.then(|| page.drop_oldest_step(SPARED_STEPS))?)
            else {
                return;
            };
            self.discarded.extend(dropped.into_iter().map(|spill| (grown, Some(spill))));
            self.size += page.size();
            self.size -= before;
        }
    }

    fn forget(&mut self, id: SandboxId) {
        self.release_names(id, true);
        let size = self.pages.remove(&id).as_ref().map(Page::size).unwrap_or_default();
        self.size -= size;
        self.discarded.push((id, None));
    }

    fn release_names(&mut self, id: SandboxId, also_key: bool) {
        let born = self.pages[&id].born();
        let names = [(born.attempt, &mut self.by_attempt), (born.key.filter(|_| also_key), &mut self.by_key)];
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
        Body::Created(born) => &born.info.id,
        Body::PauseChanged(rested) => &rested.sandbox,
        Body::SetNetworkRules(set) => &set.sandbox,
        Body::Refused(refused) => &refused.sandbox,
        Body::Began(began) => &began.command.sandbox,
        Body::Finished(finished) => &finished.sandbox,
        Body::Ended(died) => &died.sandbox,
        // No sandbox has this id, but it leads to the right shard.
        Body::Placed(placed) => return Ok(SandboxId::new([0; 10], 0, placed.home)),
        other => return Err(other.unexpected()),
    }
    .parse()
}
