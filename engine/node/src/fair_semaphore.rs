//! A semaphore for all of a node's shards, at which projects take turns.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use dsec_proto::{Code, Fault, Result};
use dsec_sched::{Admission, Capacity, Ticket};
use tokio::sync::oneshot;

#[derive(Debug)]
pub struct FairSemaphore(Mutex<State>);

#[derive(Debug)]
struct State {
    admission: Admission,
    waiting: HashMap<Ticket, oneshot::Sender<()>>,
}

/// A place in the queue, and then a permit, until it is dropped.
#[derive(Debug)]
pub struct Place<'a>(&'a FairSemaphore, Ticket);

impl FairSemaphore {
    pub fn new(permits: u32, max_waiting: u32) -> Self {
        let admission = Admission::new(Capacity { permits, queue: max_waiting, cores: 1 });
        Self(State { admission, waiting: HashMap::new() }.into())
    }

    pub async fn acquire(&self, project: &str) -> Result<Place<'_>> {
        let (grant, granted) = oneshot::channel();
        let ticket = self.change(|state| {
            state.admission.request(project, 1).inspect(|ticket| _ = state.waiting.insert(*ticket, grant))
        });
        let place = Place(self, ticket.map_err(|_| Fault::new(Code::Overloaded, "too many calls wait"))?);
        granted.await.map(|()| place).map_err(Fault::internal)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = change(state);
        while let Some((ticket, _)) = state.admission.admit_next() {
            let _ = state.waiting.remove(&ticket).map(|grant| grant.send(()));
        }
        outcome
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.change(|state| {
            state.waiting.remove(&self.1);
            state.admission.withdraw(self.1);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::FairSemaphore;

    #[test]
    fn projects_take_turns_and_one_that_gives_up_keeps_no_place() {
        let semaphore = FairSemaphore::new(1, 10);
        let mut waiting = ["a", "a", "a", "c", "b"].map(|project| Some(Box::pin(semaphore.acquire(project))));
        let mut poll = |index: usize| block_on(poll_once(waiting[index].as_mut().unwrap()));
        let first = poll(0).unwrap();
        assert!((1..5).all(|index| poll(index).is_none()));
        waiting[3] = None;
        drop(first);
        for index in [1, 4, 2] {
            block_on(poll_once(waiting[index].as_mut().unwrap())).unwrap().unwrap();
        }
    }
}
