//! Who gets which of a node's GPUs, and in what order.
//!
//! Those that wait form lines, by how many GPUs they want and by whether they are sandboxes. The lines take turns, and
//! so do the projects within each. Nobody overtakes one that waits only for function calls, since those end soon. One
//! that waits for a sandbox may wait for hours, so calls overtake it meanwhile, but other sandboxes do not.

use std::collections::{HashMap, VecDeque};

use crate::Ticket;
use crate::queue::FairQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    SharingCall,
    ExclusiveCall,
    Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    Held(Holder),
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub gpus: u32,
    pub failed: u32,
    /// The sum of what each holds or waits for.
    pub wanted: u32,
}

/// GPUs are numbered from 0.
#[derive(Debug, Default)]
pub struct Queue {
    max_sharing: usize,
    gpus: Vec<Gpu>,
    /// None is empty. The next to be served is first.
    lines: VecDeque<Line>,
    grants: HashMap<Ticket, Grant>,
    issued: u64,
}

#[derive(Clone, Debug, Default)]
struct Gpu {
    holders: Vec<Ticket>,
    has_failed: bool,
}

#[derive(Debug)]
struct Line {
    count: usize,
    is_of_sandboxes: bool,
    waiting: FairQueue<Holder>,
}

#[derive(Debug)]
struct Grant {
    holder: Holder,
    gpus: Vec<usize>,
    was_shared: bool,
}

/// How many calls fill `gpus`, if each wants 2 of them, or 3, and so on.
pub fn large_call_slots(gpus: usize, max_sharing: usize) -> impl Iterator<Item = u32> {
    (2..=gpus).map(move |count| (gpus * max_sharing / count).try_into().unwrap_or(u32::MAX))
}

impl Queue {
    /// At most `max_sharing` calls share one.
    pub fn new(gpus: usize, max_sharing: usize) -> Self {
        Self { max_sharing, gpus: vec![Gpu::default(); gpus], ..Self::default() }
    }

    /// It gets all `count` at once, so no two hold a part each and wait for the rest.
    pub fn request(&mut self, project: &str, count: usize, holder: Holder) -> Ticket {
        let (ticket, is_of_sandboxes) = (self.issue(), holder == Holder::Sandbox);
        let line = match self
            .lines
            .iter()
            .position(|it| (it.count, it.is_of_sandboxes) == (count, is_of_sandboxes))
        {
            Some(index) => &mut self.lines[index],
            None => self.lines.push_back_mut(Line { count, is_of_sandboxes, waiting: FairQueue::default() }),
        };
        line.waiting.push(project, ticket, holder);
        ticket
    }

    /// Gives a sandbox what it had before a restart, or its part of what its fork was granted.
    pub fn restore(&mut self, gpus: Vec<usize>) -> Ticket {
        let ticket = self.issue();
        self.occupy(ticket, Holder::Sandbox, gpus);
        ticket
    }

    /// Leaves the queue, or gives up the GPUs.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.lines.retain_mut(|line| line.waiting.remove(ticket).is_none() || line.waiting.len() > 0);
        for gpu in self.grants.remove(&ticket).into_iter().flat_map(|grant| grant.gpus) {
            self.gpus[gpu].holders.retain(|holder| *holder != ticket);
        }
    }

    /// Nobody is given one that has failed.
    pub fn set_failed(&mut self, gpu: usize, has_failed: bool) {
        self.gpus[gpu].has_failed = has_failed;
    }

    pub fn is_idle(&self, gpu: usize) -> bool {
        self.gpus[gpu].holders.is_empty()
    }

    /// One that waits for more GPUs than still work. It must be withdrawn.
    pub fn unsatisfiable(&self) -> Option<Ticket> {
        let working = self.gpus.iter().filter(|gpu| !gpu.has_failed).count();
        Some(*self.lines.iter().find(|line| line.count > working)?.waiting.peek()?.0)
    }

    /// Grants the next, if there is room. Call it until `None` after every other call.
    pub fn grant_next(&mut self) -> Option<(Ticket, Vec<usize>)> {
        let is_lasting = |state| matches!(state, State::Failed | State::Held(Holder::Sandbox));
        let soon_free = self.states().filter(|state| !is_lasting(*state)).count();
        let turn = self.lines.iter().enumerate().scan(false, |is_behind, (index, line)| {
            let may_go = line.count <= soon_free && !(*is_behind && line.is_of_sandboxes);
            *is_behind |= !may_go;
            Some(may_go.then_some(index))
        });
        let index = turn.flatten().next()?;
        let gpus = self.choose(self.lines[index].count, *self.lines[index].waiting.peek()?.1)?;
        let mut line = self.lines.remove(index)?;
        let (ticket, holder) = line.waiting.pop()?;
        self.lines.extend((line.waiting.len() > 0).then_some(line));
        self.occupy(ticket, holder, gpus.clone());
        Some((ticket, gpus))
    }

    /// Whether another has had one of its GPUs at any time since its grant.
    pub fn was_shared(&self, ticket: Ticket) -> bool {
        self.grants.get(&ticket).is_some_and(|grant| grant.was_shared)
    }

    pub fn states(&self) -> impl Iterator<Item = State> {
        self.gpus.iter().map(|gpu| match gpu.holders.first() {
            _ if gpu.has_failed => State::Failed,
            Some(ticket) => State::Held(self.grants[ticket].holder),
            None => State::Free,
        })
    }

    pub fn waiting(&self) -> usize {
        self.lines.iter().map(|line| line.waiting.len()).sum()
    }

    pub fn load(&self) -> Load {
        let held: usize = self.gpus.iter().map(|gpu| gpu.holders.len()).sum();
        let awaited: usize = self.lines.iter().map(|line| line.count * line.waiting.len()).sum();
        let [gpus, failed, wanted] =
            [self.gpus.len(), self.gpus.iter().filter(|gpu| gpu.has_failed).count(), held + awaited]
                .map(|count| count.try_into().unwrap_or(u32::MAX));
        Load { gpus, failed, wanted }
    }

    /// The emptiest.
    fn choose(&self, count: usize, holder: Holder) -> Option<Vec<usize>> {
        let has_room = |(gpu, state): &(usize, State)| match (state, holder) {
            (State::Held(Holder::SharingCall), Holder::SharingCall) => {
                self.gpus[*gpu].holders.len() < self.max_sharing
            }
            _ => *state == State::Free,
        };
        let mut gpus: Vec<_> = self.states().enumerate().filter(has_room).map(|(gpu, _)| gpu).collect();
        gpus.sort_by_key(|gpu| self.gpus[*gpu].holders.len());
        gpus.get(..count).map(<[_]>::to_vec)
    }

    fn occupy(&mut self, ticket: Ticket, holder: Holder, gpus: Vec<usize>) {
        let mut was_shared = false;
        for gpu in &gpus {
            for other in &self.gpus[*gpu].holders {
                was_shared = true;
                self.grants.entry(*other).and_modify(|grant| grant.was_shared = true);
            }
            self.gpus[*gpu].holders.push(ticket);
        }
        self.grants.insert(ticket, Grant { holder, gpus, was_shared });
    }

    fn issue(&mut self) -> Ticket {
        self.issued += 1;
        Ticket(self.issued)
    }
}
