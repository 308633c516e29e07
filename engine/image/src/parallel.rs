//! Blocking work on several threads.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use tokio::sync::Semaphore;

use crate::Error;

/// In the whole process. With none left, a call does its work alone.
static HELPERS: Semaphore = Semaphore::const_new(256);

/// Gives the results in the order of `items`, and starts no more work after the first failure.
pub(crate) fn try_map<I: Send, T: Send>(
    at_once: usize,
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let items = Vec::from_iter(items);
    let permits = Vec::from_iter((1..at_once.min(items.len())).map_while(|_| HELPERS.try_acquire().ok()));
    let (queue, failure) = (Mutex::new(items.into_iter().enumerate()), OnceLock::new());
    let next =
        || queue.lock().unwrap_or_else(PoisonError::into_inner).next().filter(|_| failure.get().is_none());
    let worker = || {
        let do_one = |(index, item)| Some((index, work(item).map_err(|error| failure.set(error)).ok()?));
        std::iter::from_fn(next).filter_map(do_one).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        // This thread works too, so one that cannot be started only costs time.
        let helpers = Vec::from_iter(
            permits.iter().map_while(|_| thread::Builder::new().spawn_scoped(scope, worker).ok()),
        );
        let mut results = worker();
        results
            .extend(helpers.into_iter().flat_map(|helper| helper.join().expect("the work does not panic")));
        results
    });
    results.sort_by_key(|(index, _)| *index);
    failure.into_inner().map_or_else(|| Ok(results.into_iter().map(|(_, result)| result).collect()), Err)
}
