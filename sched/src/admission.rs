//! Who gets one of a node's seats, and in what order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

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

/// First come, first served.
#[derive(Debug)]
pub struct Admission {
    capacity: Capacity,
    issued: u64,
    /// With the number of cores that each wants.
    waiting: BTreeMap<Ticket, u32>,
    seated: HashMap<Ticket, Seat>,
    vacated: BTreeSet<u32>,
    sandboxes_on_core: Vec<u32>,
}

impl Admission {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            capacity,
            issued: 0,
            waiting: BTreeMap::new(),
            seated: HashMap::new(),
            vacated: BTreeSet::new(),
            sandboxes_on_core: vec![0; capacity.cores as usize],
        }
    }

    /// Joins the queue. A wish for more cores than the node has is a wish for all of them.
    pub fn request(&mut self, cores: u32) -> Result<Ticket, QueueFull> {
        if self.seated.len() + self.waiting.len()
            >= self.capacity.seats as usize + self.capacity.queue as usize
        {
            return Err(QueueFull);
        }
        self.issued += 1;
        self.waiting.insert(Ticket(self.issued), cores);
        Ok(Ticket(self.issued))
    }

    /// Leaves the queue, or gives up the seat.
    pub fn withdraw(&mut self, ticket: Ticket) {
        self.waiting.remove(&ticket);
        if let Some(seat) = self.seated.remove(&ticket) {
            self.vacated.insert(seat.number);
            seat.cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] -= 1);
        }
    }

    /// Seats the longest waiting, if there is room. Call it until `None` after every other call.
    pub fn admit_next(&mut self) -> Option<(Ticket, Seat)> {
        let taken = u32::try_from(self.seated.len()).ok().filter(|taken| *taken < self.capacity.seats)?;
        let (ticket, cores) = self.waiting.pop_first()?;
        // With none vacated, exactly the numbers below `taken` are in use.
        let seat = Seat {
            number: self.vacated.pop_first().unwrap_or(taken),
            cores: self.take_emptiest_cores(cores),
        };
        self.seated.insert(ticket, seat.clone());
        Some((ticket, seat))
    }

    fn take_emptiest_cores(&mut self, count: u32) -> Vec<u32> {
        let mut cores: Vec<u32> = (0..self.capacity.cores).collect();
        cores.sort_by_key(|core| self.sandboxes_on_core[*core as usize]);
        cores.truncate(count.max(1) as usize);
        cores.iter().for_each(|core| self.sandboxes_on_core[*core as usize] += 1);
        cores
    }
}
