//! Admission for the whole node, on one shard, so that no create waits while a seat is free elsewhere.
//!
//! A seat is an open call to that shard. Dropping the call frees the seat, or the place in the queue.

use std::cell::RefCell;
use std::collections::HashMap;

use dsec_proto::message::{Admit, Seat};
use dsec_proto::{Body, Call, Code, Fault, Result};
use dsec_sched::{Admission, Capacity, QueueFull, Ticket};
use tokio::sync::oneshot;

use super::Shard;
use crate::node::Settings;

const DESK_SHARD: u16 = 0;

/// Waits for a seat, which lasts as long as the call that comes with it.
pub async fn take_seat(shard: &Shard, cores: u32) -> Result<(Seat, Call)> {
    let call = shard.mesh.to(DESK_SHARD).call(Admit { cores }).await?;
    Ok((call.expect().await?, call))
}

#[derive(Debug)]
pub struct Desk {
    capacity: Capacity,
    admission: RefCell<Admission>,
    waiting: RefCell<HashMap<Ticket, oneshot::Sender<Seat>>>,
}

impl Desk {
    pub fn new(settings: &Settings) -> Self {
        let cores = settings.cores.len().try_into().unwrap_or(u32::MAX);
        let capacity = Capacity { seats: settings.seats, queue: settings.queue, cores };
        Self { capacity, admission: RefCell::new(Admission::new(capacity)), waiting: RefCell::default() }
    }

    /// Ends only when the caller drops the call, or if the queue is full.
    pub async fn hold_seat(&self, call: &Call, cores: u32) -> Result<Body> {
        let ticket = self.admission.borrow_mut().request(cores).map_err(|QueueFull| {
            let Capacity { seats, queue, .. } = self.capacity;
            Fault::new(
                Code::Overloaded,
                format!("the node is at its limit of {seats} sandboxes, and {queue} creates are waiting"),
            )
        })?;
        let (grant, granted) = oneshot::channel();
        self.waiting.borrow_mut().insert(ticket, grant);
        self.admit();

        let hold = async {
            call.send(granted.await.map_err(Fault::internal)?).await?;
            std::future::pending().await
        };
        let outcome = call.unless_failed(hold).await;
        self.waiting.borrow_mut().remove(&ticket);
        self.admission.borrow_mut().withdraw(ticket);
        self.admit();
        outcome
    }

    fn admit(&self) {
        while let Some((ticket, seat)) = self.admission.borrow_mut().admit_next() {
            if let Some(grant) = self.waiting.borrow_mut().remove(&ticket) {
                let _ = grant.send(Seat { number: seat.number, cores: seat.cores });
            }
        }
    }
}
