//! Admission for the whole node, on one shard, so that no create waits while a seat is free elsewhere.
//!
//! A seat is an open call to that shard. Dropping the call frees the seat, or the place in the queue.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use dsec_proto::message::{Admit, Seat, TakeTurn};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::{Admission, Capacity, Headroom, Load, QueueFull, Reading, Ticket};
use tokio::sync::oneshot;

use super::{Shard, project_of};
use crate::node::Settings;

pub(super) const DESK_SHARD: u16 = 0;

/// Waits for a seat, which lasts as long as the call that comes with it.
pub async fn take_seat(
    shard: &Shard,
    project: &str,
    cores: u32,
    queue_for: Option<Duration>,
) -> Result<(Seat, Call)> {
    let admit = Admit { cores, kept: None, at_once: queue_for == Some(Duration::ZERO) };
    let seat = queue(shard, project, admit.into());
    match queue_for.filter(|time| !time.is_zero()) {
        Some(time) => {
            shard.timer.before(shard.timer.now() + time, seat).await.unwrap_or_else(|| Err(no_seat()))
        }
        None => seat.await,
    }
}

fn no_seat() -> Fault {
    let message = "the node is at its limit of sandboxes, or short of memory";
    Fault { had_no_effect: true, ..Fault::new(Code::Overloaded, message) }
}

/// Takes over a seat that [`Desk::restore`] set aside.
pub async fn keep_seat(shard: &Shard, seat: &Seat) -> Result<Call> {
    shard.mesh.to(DESK_SHARD).call(Admit { cores: 0, kept: Some(seat.number), at_once: false }).await
}

/// The same for a turn to run a function call.
pub async fn take_turn(shard: &Shard, project: &str, cores: u32) -> Result<(Seat, Call)> {
    queue(shard, project, TakeTurn { cores }.into()).await
}

/// How busy each desk is, if this is the shard that has them.
pub fn loads(shard: &Shard) -> Option<[(&'static str, Load); 2]> {
    let load = |desk: &Desk| desk.admission.borrow().load();
    (shard.index == DESK_SHARD).then(|| [("sandbox", load(&shard.seats)), ("fncall", load(&shard.turns))])
}

async fn queue(shard: &Shard, project: &str, request: Body) -> Result<(Seat, Call)> {
    let call = shard.mesh.to(DESK_SHARD).call_for(Some(project), request).await?;
    Ok((call.expect().await?, call))
}

#[derive(Debug)]
pub struct Desk {
    /// What has seats here, in the plural.
    occupants: &'static str,
    capacity: Capacity,
    admission: RefCell<Admission>,
    headroom: RefCell<Headroom>,
    epoch: Instant,
    waiting: RefCell<HashMap<Ticket, oneshot::Sender<Seat>>>,
    /// Restored seats that no call holds yet, by number.
    restored: RefCell<HashMap<u32, Vec<Ticket>>>,
}

impl Desk {
    pub fn new(occupants: &'static str, seats: u32, queue: u32, settings: &Settings) -> Self {
        let cores = settings.cores.len().try_into().unwrap_or(u32::MAX);
        let capacity = Capacity { seats, queue, cores };
        Self {
            occupants,
            capacity,
            admission: RefCell::new(Admission::new(capacity)),
            headroom: RefCell::new(Headroom::new(settings.memory.thresholds())),
            epoch: Instant::now(),
            waiting: RefCell::default(),
            restored: RefCell::default(),
        }
    }

    /// Sets an adopted sandbox's seat aside, before any create, for [`keep_seat`].
    pub fn restore(&self, seat: &Seat) {
        let ticket = self
            .admission
            .borrow_mut()
            .restore(dsec_sched::Seat { number: seat.number, cores: seat.cores.clone() });
        self.restored.borrow_mut().entry(seat.number).or_default().push(ticket);
    }

    /// Ends only when the caller drops the call, or if the request is refused.
    pub async fn answer(&self, call: &Call, request: Admit) -> Result<Body> {
        let Some(number) = request.kept else {
            return self.hold_seat(call, request.cores, request.at_once).await;
        };
        let ticket = self.restored.borrow_mut().get_mut(&number).and_then(Vec::pop);
        let ticket = ticket.ok_or_else(|| Fault::internal(format_args!("seat {number} was not restored")))?;
        let outcome = call.unless_failed(std::future::pending()).await;
        self.release(ticket);
        outcome
    }

    /// Ends only when the caller drops the call, or if the queue is full.
    pub async fn hold_seat(&self, call: &Call, cores: u32, at_once: bool) -> Result<Body> {
        let ticket = self.admission.borrow_mut().request(project_of(call), cores);
        let ticket = ticket.map_err(|QueueFull| self.refusal())?;
        let (grant, granted) = oneshot::channel();
        self.waiting.borrow_mut().insert(ticket, grant);
        self.admit();
        if at_once && self.waiting.borrow().contains_key(&ticket) {
            self.release(ticket);
            return Err(no_seat());
        }
        let surplus = self.admission.borrow().surplus();
        surplus.into_iter().for_each(|surplus| self.release(surplus));

        let hold = async {
            call.send(granted.await.map_err(|_| self.refusal())?).await?;
            std::future::pending().await
        };
        let outcome = call.unless_failed(hold).await;
        self.release(ticket);
        outcome
    }

    /// `taken` is when the reading was.
    pub fn observe(&self, reading: Reading, taken: Instant) {
        self.headroom.borrow_mut().observe(reading, taken.duration_since(self.epoch));
        self.admit();
    }

    /// Whether someone waits although a seat is free.
    pub fn lacks_memory(&self) -> bool {
        self.admission.borrow().can_admit()
    }

    /// For one that has no place in the queue.
    fn refusal(&self) -> Fault {
        let (Capacity { seats, queue, .. }, occupants) = (self.capacity, self.occupants);
        let message = match self.admission.borrow().load().taken < seats as usize {
            true => format!("the node is short of memory, and {queue} {occupants} are waiting for it"),
            false => format!("the node is at its limit of {seats} {occupants}, and {queue} more are waiting"),
        };
        Fault::new(Code::Overloaded, message)
    }

    fn release(&self, ticket: Ticket) {
        self.headroom.borrow_mut().withdraw(ticket);
        self.waiting.borrow_mut().remove(&ticket);
        self.admission.borrow_mut().withdraw(ticket);
        self.admit();
    }

    fn admit(&self) {
        let mut headroom = self.headroom.borrow_mut();
        while headroom.has_room()
            && let Some((ticket, seat)) = self.admission.borrow_mut().admit_next()
        {
            headroom.admitted(ticket, self.epoch.elapsed());
            if let Some(grant) = self.waiting.borrow_mut().remove(&ticket) {
                let _ = grant.send(Seat { number: seat.number, cores: seat.cores });
            }
        }
    }
}
