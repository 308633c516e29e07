//! Who gets one of a node's seats, and in what order.

use std::collections::{BTreeSet, HashMap};

use crate::queue::FairQueue;

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Sandboxes that may exist at once.
    pub seats: u32,
    /// Creates that may wait for a seat.
    pub queue: u32,
    pub cores: u32,
}

/// A place in the queue, and then a seat, until it is withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    /// The lowest that nobody else holds.
    pub number: u32,
    /// The cores to run on, as indices below the number of cores.
    pub cores: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueFull;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub seats: u32,
    pub taken: usize,
    pub queued: usize,
}

/// Projects take turns, and within one it is first come, first served.
#[derive(Debug)]
pub struct Admission {
    capacity: Capacity,
    issued: u64,
    /// With the number of cores that each wants.
    waiting: FairQueue<u32>,
    seated: HashMap<Ticket, Seat>,
    /// For each number so far, how many hold it. Only restored seats can share one.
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
            seated: HashMap::new(),
            holders: Vec::new(),
            vacated: BTreeSet::new(),
            sandboxes_on_core: vec![0; capacity.cores as usize],
        }
    }

    /// Joins the queue. A wish for more cores than the node has is a wish for all of them.
    ///
    /// A full queue still takes a project that has less of it than another. [`Self::surplus`] then makes room.
    pub fn request(&mut self, project: &str, cores: u32) -> Result<Ticket, QueueFull> {
        let places = self.capacity.seats as usize + self.capacity.queue as usize;
        if self.seated.len() + self.waiting.len() >= places && !self.waiting.is_owed_a_place(project) {
            return Err(QueueFull);
        }
        self.issued += 1;
        self.waiting.push(project, Ticket(self.issued), cores);
        Ok(Ticket(self.issued))
    }

    /// Who must be withdrawn, if too many wait once all have been seated who can be.
    pub fn surplus(&self) -> Option<Ticket> {
        (self.waiting.len() > self.capacity.queue as usize).then(|| self.waiting.last_of_longest())?
    }

    /// Gives back the seat that a sandbox had before a restart, even above the capacity. Those of its
    /// cores that the node no longer has are left out.
    pub fn restore(&mut self, mut seat: Seat) -> Ticket {
        seat.cores.retain(|core| *core < self.capacity.cores);
        self.issued += 1;
        self.occupy(Ticket(self.issued), seat);
        Ticket(self.issued)
    }

    pub fn load(&self) -> Load {
        Load { seats: self.capacity.seats, taken: self.seated.len(), queued: self.waiting.len() }
    }

    /// Leaves the queue, or gives up the seat.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.waiting.remove(ticket);
        if let Some(seat) = self.seated.remove(&ticket) {
            self.holders[seat.number as usize] -= 1;
            if self.holders[seat.number as usize] == 0 {
                self.vacated.insert(seat.number);
            }
            seat.cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] -= 1);
        }
    }

    /// Whether [`Self::admit_next`] would seat someone.
    pub fn can_admit(&self) -> bool {
        self.waiting.len() > 0 && self.seated.len() < self.capacity.seats as usize
    }

    /// Seats the next, if there is room. Call it until `None` after every other call.
    pub fn admit_next(&mut self) -> Option<(Ticket, Seat)> {
        let (ticket, cores) = self.can_admit().then(|| self.waiting.pop())??;
        let number = self.vacated.first().copied().unwrap_or(self.numbers_so_far());
        let seat = Seat { number, cores: self.emptiest_cores(cores) };
        self.occupy(ticket, seat.clone());
        Some((ticket, seat))
    }

    fn occupy(&mut self, ticket: Ticket, seat: Seat) {
        for number in self.numbers_so_far()..=seat.number {
            self.holders.push(0);
            self.vacated.insert(number);
        }
        self.vacated.remove(&seat.number);
        self.holders[seat.number as usize] += 1;
        seat.cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] += 1);
        self.seated.insert(ticket, seat);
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
