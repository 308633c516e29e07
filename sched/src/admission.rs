//! Who gets one of a node's permits, and in what order.

use std::collections::{BTreeSet, HashMap};

use crate::queue::FairQueue;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Sandboxes that may exist at once.
    pub permits: u32,
    /// Creates that may wait for a permit.
    pub queue: u32,
    pub cores: u32,
}

/// A place in the queue, and then a permit, until it is withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub(crate) u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permit {
    /// The lowest that nobody else holds.
    pub number: u32,
    /// The cores to run on, as indices below the number of cores.
    pub cores: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueFull;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub permits: u32,
    pub taken: usize,
    pub queued: usize,
}

/// Projects take turns, and within one it is first come, first served.
#[derive(Debug)]
pub struct Admission {
    capacity: Capacity,
    issued: u64,
    /// With the number of cores that each wants, and its weight: how much of the capacity it takes.
    waiting: FairQueue<(u32, u32)>,
    admitted: HashMap<Ticket, (Permit, u32)>,
    /// The sum of their weights.
    taken: usize,
    /// For each number so far, how many hold it. Only restored permits can share one.
    holders: Vec<u32>,
    vacated: BTreeSet<u32>,
    sandboxes_on_core: Vec<u32>,
}

impl Admission {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            issued: 0,
            waiting: FairQueue::default(),
            admitted: HashMap::new(),
            taken: 0,
            holders: Vec::new(),
            vacated: BTreeSet::new(),
            sandboxes_on_core: vec![0; capacity.cores as usize],
        }
    }

    /// Joins the queue. A wish for more cores than the node has is a wish for all of them.
    ///
    /// A full queue still takes a project that has less of it than another. [`Self::surplus`] then makes room.
    pub fn request(&mut self, project: &str, cores: u32) -> Result<Ticket, QueueFull> {
        self.request_many(project, cores, 1)
    }

    /// For a group of `weight` sandboxes, at most the capacity. It is admitted whole, so no two hold a part each and
    /// wait for the rest, and nobody overtakes it.
    pub fn request_many(&mut self, project: &str, cores: u32, weight: u32) -> Result<Ticket, QueueFull> {
        let places = self.capacity.permits as usize + self.capacity.queue as usize;
        if self.taken + self.waiting.len() >= places && !self.waiting.is_owed_a_place(project) {
            return Err(QueueFull);
        }
        self.issued += 1;
        self.waiting.push(project, Ticket(self.issued), (cores, weight));
        Ok(Ticket(self.issued))
    }

    /// Who must be withdrawn, if too many wait once all have been admitted who can be.
    pub fn surplus(&self) -> Option<Ticket> {
        (self.waiting.len() > self.capacity.queue as usize).then(|| self.waiting.last_of_longest())?
    }

    /// Gives back the permit that a sandbox had before a restart, even above the capacity. Those of its
    /// cores that the node no longer has are left out.
    pub fn restore(&mut self, mut permit: Permit, weight: u32) -> Ticket {
        permit.cores.retain(|core| *core < self.capacity.cores);
        self.issued += 1;
        self.occupy(Ticket(self.issued), permit, weight);
        Ticket(self.issued)
    }

    pub fn load(&self) -> Load {
        Load { permits: self.capacity.permits, taken: self.taken, queued: self.waiting.len() }
    }

    /// Leaves the queue, or gives up the permit.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
        if let Some((permit, weight)) = self.admitted.remove(&ticket) {
            self.taken -= weight as usize;
            self.holders[permit.number as usize] -= 1;
            if self.holders[permit.number as usize] == 0 {
                self.vacated.insert(permit.number);
            }
            permit.cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] -= 1);
        }
    }

    /// Whether [`Self::admit_next`] would admit someone.
    pub fn can_admit(&self) -> bool {
        self.waiting
            .peek()
            .is_some_and(|(_, (_, weight))| self.taken + *weight as usize <= self.capacity.permits as usize)
    }

    /// Admits the next, if there is room. Call it until `None` after every other call.
    pub fn admit_next(&mut self) -> Option<(Ticket, Permit)> {
        let (ticket, (cores, weight)) = self.can_admit().then(|| self.waiting.pop())??;
        Some((ticket, self.grant(ticket, cores, weight)))
    }

    /// A number and cores for a container that neither waits for a sandbox nor keeps one out.
    pub fn admit_extra(&mut self, cores: u32) -> (Ticket, Permit) {
        self.issued += 1;
        let ticket = Ticket(self.issued);
        (ticket, self.grant(ticket, cores, 0))
    }

    fn grant(&mut self, ticket: Ticket, cores: u32, weight: u32) -> Permit {
        let number = self.vacated.first().copied().unwrap_or(self.numbers_so_far());
        let permit = Permit { number, cores: self.emptiest_cores(cores) };
        self.occupy(ticket, permit.clone(), weight);
        permit
    }

    fn occupy(&mut self, ticket: Ticket, permit: Permit, weight: u32) {
        for number in self.numbers_so_far()..=permit.number {
            self.holders.push(0);
            self.vacated.insert(number);
        }
        self.vacated.remove(&permit.number);
        self.holders[permit.number as usize] += 1;
        permit.cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] += 1);
        self.taken += weight as usize;
        self.admitted.insert(ticket, (permit, weight));
    }

    fn numbers_so_far(&self) -> u32 {
        self.holders.len().try_into().unwrap_or(u32::MAX)
    }

    fn emptiest_cores(&self, count: u32) -> Vec<u32> {
        let mut cores: Vec<u32> = (0..self.capacity.cores).collect();
        cores.sort_by_key(|core| self.sandboxes_on_core[*core as usize]);
        cores.truncate(count.max(1) as usize);
        cores
    }
}
