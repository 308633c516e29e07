//! Lets callers who want the same object share a request, with no answer older than its question.
//!
//! A burst of creates reads one image's record, and S3 serves only some thousand reads of a key each second.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

/// The last answer, and when its request began. The lock is held during a request.
type Slot<V> = Arc<Mutex<Option<(Instant, V)>>>;

#[derive(Debug)]
pub struct Batches<K, V>(Mutex<HashMap<K, Slot<V>>>);

impl<K: Clone + Eq + Hash, V: Clone> Batches<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Whoever comes during a request waits for it to end, and shares the next one.
    pub fn get(&self, key: K, request: impl FnOnce() -> V) -> V {
        let slots = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (asked, slot) = (Instant::now(), slots().entry(key.clone()).or_default().clone());
        let answer = match &mut *slot.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((began, answer)) if *began > asked => answer.clone(),
            last => last.insert((Instant::now(), request())).1.clone(),
        };
        let mut slots = slots();
        drop(slot);
        if slots.get(&key).is_some_and(|slot| Arc::strong_count(slot) == 1) {
            slots.remove(&key);
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;

    use super::*;

    #[test]
    fn those_who_come_during_a_request_share_the_next() {
        let (batches, requests) = (&Batches::new(), &AtomicUsize::new(0));
        let callers = || batches.0.lock().unwrap().get("key").map_or(0, |slot| Arc::strong_count(slot) - 1);
        let answers = thread::scope(|scope| {
            let mut later = Vec::new();
            batches.get("key", || {
                later.extend(
                    (0..8).map(|_| scope.spawn(|| batches.get("key", || requests.fetch_add(1, SeqCst)))),
                );
                while callers() < 9 {
                    thread::yield_now();
                }
                requests.fetch_add(1, SeqCst)
            });
            Vec::from_iter(later.into_iter().map(|caller| caller.join().unwrap()))
        });
        assert_eq!((answers, requests.load(SeqCst), callers()), (vec![1; 8], 2, 0));
    }
}
