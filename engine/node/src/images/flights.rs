//! Slow work on the store that is done once, however many calls on however many shards want it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dsec_proto::{Code, Fault, Result};
use tokio::sync::{Semaphore, SetOnce};

use crate::runtime::{self, on_own_thread};

const MAX_RUNNING: usize = 8;
/// Running or waiting for their turn.
const MAX_FLIGHTS: usize = 4096;

type Outcomes<T> = BTreeMap<String, Arc<SetOnce<Result<T>>>>;

/// Shared by all shards. A create that finds all it needs in the store never comes here.
#[derive(Debug)]
pub struct Flights<T> {
    what: &'static str,
    outcomes: Mutex<Outcomes<T>>,
    permits: Semaphore,
}

impl<T: Clone + Send + 'static> Flights<T> {
    pub const fn new(what: &'static str) -> Self {
        Self { what, outcomes: Mutex::new(BTreeMap::new()), permits: Semaphore::const_new(MAX_RUNNING) }
    }

    /// The outcome of the flight `key`. If there is none, `work` starts as one, and outlives this future.
    pub async fn join(
        &'static self,
        key: String,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (outcome, is_new) = self.find_or_add(&key)?;
        if is_new {
            let outcome = outcome.clone();
            runtime::spawn(async move {
                let _permit = self.permits.acquire().await;
                let result = on_own_thread(work).await;
                self.lock().remove(&key);
                let _ = outcome.set(result);
            });
        }
        outcome.wait().await.clone()
    }

    fn find_or_add(&self, key: &str) -> Result<(Arc<SetOnce<Result<T>>>, bool)> {
        let mut outcomes = self.lock();
        if let Some(outcome) = outcomes.get(key) {
            return Ok((outcome.clone(), false));
        }
        if outcomes.len() == MAX_FLIGHTS {
            let message = format!("the node is at its limit of {MAX_FLIGHTS} pending {}", self.what);
            return Err(Fault::new(Code::Overloaded, message));
        }
        Ok((outcomes.entry(key.to_owned()).or_default().clone(), true))
    }

    fn lock(&self) -> MutexGuard<'_, Outcomes<T>> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
