//! All that is known of one sandbox.

use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, SubAssign};

use dsec_proto::Code;
use dsec_proto::journal::{
    Began, Changed, Created, Ended, Finished, MainExited, Marked, PauseChanged, Refused, Relaunched,
};
use dsec_proto::message::{Annotate, Pair, SandboxInfo, SetDeadline, SetNetworkRules};

use crate::{Activity, Marks, Record, Refusals, Signature};

/// What memory a record takes beyond its bytes, and what disk a small file takes.
const RECORD_OVERHEAD_BYTES: u64 = 128;
const BLOCK_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub record_bytes: u64,
    pub spilled_bytes: u64,
}

/// A part of a step that is in a file, because it is long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spill {
    pub step: u64,
    pub is_output: bool,
}

impl Spill {
    /// The list of the files that the sandbox had changed at its end. No step has this number.
    pub const CHANGES: Self = Self { step: 0, is_output: true };

    pub fn command(step: u64) -> Self {
        Self { step, is_output: false }
    }

    pub fn output(step: u64) -> Self {
        Self { step, is_output: true }
    }
}

#[derive(Debug)]
pub struct History {
    created: Record,
    created_unix_s: f64,
    signature: Signature,
    pause: Option<Record>,
    network_rules: Option<Record>,
    main_exit: Option<Record>,
    deadline: Option<Record>,
    annotations: Option<Record>,
    shared: Option<Record>,
    changed: Option<Record>,
    marks: Marks,
    refusals: Refusals,
    ended: Option<Record>,
    is_stub: bool,
    steps: BTreeMap<u64, Entry>,
    by_key: HashMap<String, u64>,
    /// The finished steps that no user's key names, and which may therefore be forgotten. They are in the
    /// order of their ends, since the caller of a long command may be the one that has yet to get its result.
    expendable: BTreeMap<u64, u64>,
    /// With their sizes.
    spills: BTreeMap<Spill, u64>,
    size: Size,
}

#[derive(Clone, Debug)]
pub struct Entry {
    began: Record,
    finished: Option<Record>,
    has_own_key: bool,
    /// Its place in [`History::expendable`].
    rank: Option<u64>,
    activity: Activity,
}

impl Entry {
    pub fn began(&self) -> Began {
        self.began.read()
    }

    pub fn finished(&self) -> Option<Finished> {
        self.finished.as_ref().map(Record::read)
    }

    pub fn is_finished(&self) -> bool {
        self.finished.is_some()
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        [&self.began].into_iter().chain(&self.finished)
    }
}

impl History {
    pub(crate) fn new(created: &Created, record: Record) -> Self {
        Self {
            size: Size::of(&record),
            is_stub: created.is_stub,
            created: record,
            created_unix_s: created.info.created_unix_s,
            signature: Signature::of(&created.info),
            pause: None,
            network_rules: None,
            main_exit: None,
            deadline: None,
            annotations: None,
            shared: None,
            changed: None,
            marks: Marks::default(),
            refusals: Refusals::default(),
            ended: None,
            steps: BTreeMap::new(),
            by_key: HashMap::new(),
            expendable: BTreeMap::new(),
            spills: BTreeMap::new(),
        }
    }

    pub fn created(&self) -> Created {
        self.created.read()
    }

    pub fn created_unix_s(&self) -> f64 {
        self.created_unix_s
    }

    pub fn signature(&self) -> Signature {
        self.signature
    }

    /// Of the steps that it still has, and of its loss.
    pub fn activity(&self) -> Activity {
        let end = self.ended().map(|ended| ended.reason);
        let of_step = |entry: &Entry| match &end {
            Some(end) if !entry.is_finished() => {
                Activity::of(&Finished { fault: Some(end.clone()), ..Finished::default() })
            }
            _ => entry.activity,
        };
        let loss = end.as_deref().filter(|end| end.code == Code::SandboxLost).map(Activity::of_fault);
        self.steps.values().map(of_step).chain(loss).fold(Activity::default(), Activity::then)
    }

    pub fn changed(&self) -> Option<Changed> {
        self.changed.as_ref().map(Record::read)
    }

    pub fn ended(&self) -> Option<Ended> {
        self.ended.as_ref().map(Record::read)
    }

    /// Its trajectory has been given up, and only its key and its end are left.
    pub fn is_stub(&self) -> bool {
        self.is_stub
    }

    pub(crate) fn to_stub(&self) -> Self {
        let created = self.created();
        let info = SandboxInfo {
            labels: Vec::new(),
            network_rules: None,
            protected_paths: None,
            main: None,
            system: None,
            ..*created.info
        };
        let created = Created { info: info.into(), image: String::new(), is_stub: true, ..created };
        let mut stub = Self::new(&created, Record::new(created.clone()).expect("it has become shorter"));
        self.ended.iter().for_each(|ended| _ = stub.end(ended.clone()));
        stub
    }

    pub fn is_alive(&self) -> bool {
        self.ended.is_none()
    }

    pub fn paused_unix_s(&self) -> Option<f64> {
        self.pause.as_ref()?.read::<PauseChanged>().paused_unix_s
    }

    /// Its latest rules, if they have changed since its create.
    pub fn network_rules(&self) -> Option<SetNetworkRules> {
        self.network_rules.as_ref().map(Record::read)
    }

    pub fn deadline(&self) -> Option<SetDeadline> {
        self.deadline.as_ref().map(Record::read)
    }

    pub fn annotations(&self) -> Option<Vec<Pair>> {
        self.annotations.as_ref().map(|record| record.read::<Annotate>().annotations)
    }

    /// As far as an engine has heard.
    pub fn main_exit_code(&self) -> Option<i32> {
        let recorded = self.main_exit.as_ref().map(|record| record.read::<MainExited>().exit_code);
        recorded.or_else(|| self.created().info.main_exit_code)
    }

    /// Whether another container has been given its files or its network.
    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    /// The node that it has left for.
    pub fn moved_to(&self) -> Option<u32> {
        self.ended()?.moved_to
    }

    /// Whether this node speaks for it: it has neither left, nor been given up as it arrived.
    pub fn is_here(&self) -> bool {
        self.ended().is_none_or(|ended| ended.moved_to.is_none() && !ended.frees_key)
    }

    /// The files of its steps, with their lengths.
    pub fn spills(&self) -> impl Iterator<Item = (Spill, u64)> {
        let length = |spill: &Spill| match (self.steps.get(&spill.step)?, spill.is_output) {
            (entry, true) => Some(entry.finished()?.spilled_bytes),
            (entry, false) => Some(entry.began().spilled_bytes),
        };
        self.spills.keys().filter_map(move |spill| Some((*spill, length(spill)?)))
    }

    pub fn refusals(&self) -> &Refusals {
        &self.refusals
    }

    /// The number of the last step that had begun by then, or 0.
    pub fn step_at(&self, unix_s: f64) -> u64 {
        let mut latest_first = self.steps.iter().rev();
        latest_first.find(|(_, entry)| entry.began().unix_s <= unix_s).map_or(0, |(number, _)| *number)
    }

    pub fn step(&self, number: u64) -> Option<&Entry> {
        self.steps.get(&number)
    }

    /// In order, from `first` on.
    pub fn steps(&self, first: u64) -> impl Iterator<Item = (u64, &Entry)> {
        self.steps.range(first..).map(|(number, entry)| (*number, entry))
    }

    pub fn step_of_key(&self, key: &str) -> Option<u64> {
        self.by_key.get(key).copied()
    }

    pub fn next_number(&self) -> u64 {
        self.steps.last_key_value().map_or(1, |(number, _)| number + 1)
    }

    /// The steps that are kept whatever the budget.
    pub fn lasting_steps(&self) -> usize {
        self.steps.len() - self.expendable.len()
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// In an order that gives this history again.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        let starts = self.steps.values().map(|entry| &entry.began);
        let lasting = self.steps.values().filter(|entry| entry.rank.is_none());
        let expendable = self.expendable.values().map(|number| &self.steps[number]);
        let ends = lasting.chain(expendable).flat_map(|entry| &entry.finished);
        let latest = [
            &self.pause,
            &self.network_rules,
            &self.main_exit,
            &self.deadline,
            &self.annotations,
            &self.shared,
            &self.changed,
        ];
        let state = [&self.created].into_iter().chain(latest.into_iter().flatten());
        state
            .chain(self.marks.records())
            .chain(starts)
            .chain(ends)
            .chain(self.refusals.records())
            .chain(&self.ended)
    }

    pub(crate) fn drop_key(&mut self) {
        self.set_created(
            Record::new(Created { key: None, ..self.created() }).expect("it has become shorter"),
        );
    }

    pub(crate) fn relaunch(&mut self, relaunched: &Relaunched) -> dsec_proto::Result<()> {
        let (created, Relaunched { image, lazy_cache, main_exit_code, .. }) =
            (self.created(), relaunched.clone());
        let info = SandboxInfo { main_exit_code, ..*created.info }.into();
        self.set_created(Record::new(Created { info, image, lazy_cache, ..created })?);
        self.size -= self.main_exit.take().as_ref().map(Size::of).unwrap_or_default();
        Ok(())
    }

    fn set_created(&mut self, record: Record) {
        self.size += Size::of(&record);
        self.size -= Size::of(&std::mem::replace(&mut self.created, record));
    }

    pub(crate) fn mark(&mut self, marked: &Marked, record: Record) {
        self.size += Size::of(&record);
        self.size -= self.marks.insert(marked, record).as_ref().map(Size::of).unwrap_or_default();
    }

    pub(crate) fn set_shared(&mut self, record: Record) {
        self.size.replace(&mut self.shared, record);
    }

    pub(crate) fn set_changed(&mut self, changed: &Changed, record: Record) {
        self.size.replace(&mut self.changed, record);
        self.size.spilled_bytes -= self.spills.remove(&Spill::CHANGES).unwrap_or(0);
        self.add_spill(Spill::CHANGES, changed.spilled_bytes);
    }

    pub(crate) fn set_pause(&mut self, record: Record) {
        self.size.replace(&mut self.pause, record);
    }

    pub(crate) fn set_network_rules(&mut self, record: Record) {
        self.size.replace(&mut self.network_rules, record);
    }

    pub(crate) fn set_main_exit(&mut self, record: Record) {
        self.size.replace(&mut self.main_exit, record);
    }

    pub(crate) fn set_deadline(&mut self, record: Record) {
        self.size.replace(&mut self.deadline, record);
    }

    pub(crate) fn set_annotations(&mut self, record: Record) {
        self.size.replace(&mut self.annotations, record);
    }

    pub(crate) fn refuse(&mut self, refused: &Refused, record: Record) {
        self.size += Size::of(&record);
        self.size -= self.refusals.insert(refused, record).as_ref().map(Size::of).unwrap_or_default();
    }

    /// Returns whether it was alive.
    pub(crate) fn end(&mut self, record: Record) -> bool {
        let was_alive = self.is_alive();
        if was_alive {
            self.size += Size::of(self.ended.insert(record));
        }
        was_alive
    }

    /// Replaces any step of that number.
    pub(crate) fn begin(&mut self, began: &Began, record: Record) {
        self.remove(began.number);
        self.by_key.extend(began.command.key.clone().map(|key| (key, began.number)));
        self.size += Size::of(&record);
        self.add_spill(Spill::command(began.number), began.spilled_bytes);
        let has_own_key = began.command.key.is_some() && !began.command.key_is_transient;
        let entry =
            Entry { began: record, finished: None, has_own_key, rank: None, activity: Activity::running() };
        self.steps.insert(began.number, entry);
    }

    pub(crate) fn finish(&mut self, finished: &Finished, record: Record) {
        let number = finished.number;
        let Some(entry) = self.steps.get_mut(&number).filter(|entry| !entry.is_finished()) else { return };
        if finished.fault.as_ref().is_some_and(|fault| fault.had_no_effect) {
            return self.remove(number);
        }
        self.size += Size::of(entry.finished.insert(record));
        entry.activity = Activity::of(finished);
        if !entry.has_own_key {
            let rank = self.expendable.last_key_value().map_or(0, |(rank, _)| rank + 1);
            self.expendable.insert(*entry.rank.insert(rank), number);
        }
        self.add_spill(Spill::output(number), finished.spilled_bytes);
    }

    /// Forgets the oldest expendable step that is not among the newest `spared`. Gives its files.
    pub(crate) fn drop_oldest_step(&mut self, spared: usize) -> Option<Vec<Spill>> {
        // The last step stays, or its number would come again.
        let mut oldest = self.expendable.values().copied().take(self.expendable.len().saturating_sub(spared));
        let number = oldest.find(|number| number + 1 != self.next_number())?;
        let spills = spills_of(number).into_iter().filter(|spill| self.spills.contains_key(spill)).collect();
        self.remove(number);
        Some(spills)
    }

    /// Gives up the oldest file but the newest. Its step stays, so that its key is never run again.
    pub(crate) fn drop_oldest_spill(&mut self) -> Option<Spill> {
        let (spill, bytes) = (self.spills.len() > 1).then(|| self.spills.pop_first())??;
        self.size.spilled_bytes -= bytes;
        Some(spill)
    }

    fn add_spill(&mut self, spill: Spill, bytes: u64) {
        if bytes > 0 {
            let bytes = bytes.next_multiple_of(BLOCK_BYTES);
            self.spills.insert(spill, bytes);
            self.size.spilled_bytes += bytes;
        }
    }

    fn remove(&mut self, number: u64) {
        let Some(entry) = self.steps.remove(&number) else { return };
        entry.records().for_each(|record| self.size -= Size::of(record));
        if let Some(key) = entry.began().command.key.filter(|key| self.step_of_key(key) == Some(number)) {
            self.by_key.remove(&key);
        }
        if let Some(rank) = entry.rank {
            self.expendable.remove(&rank);
        }
        self.size.spilled_bytes -=
            spills_of(number).iter().filter_map(|key| self.spills.remove(key)).sum::<u64>();
    }
}

fn spills_of(number: u64) -> [Spill; 2] {
    [Spill::command(number), Spill::output(number)]
}

impl Size {
    fn of(record: &Record) -> Self {
        Self { record_bytes: record.size_bytes() + RECORD_OVERHEAD_BYTES, spilled_bytes: 0 }
    }

    fn replace(&mut self, latest: &mut Option<Record>, record: Record) {
        *self += Self::of(&record);
        *self -= latest.replace(record).as_ref().map(Self::of).unwrap_or_default();
    }
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        self.record_bytes += other.record_bytes;
        self.spilled_bytes += other.spilled_bytes;
    }
}

impl SubAssign for Size {
    fn sub_assign(&mut self, other: Self) {
        self.record_bytes -= other.record_bytes;
        self.spilled_bytes -= other.spilled_bytes;
    }
}
