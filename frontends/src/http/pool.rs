//! Something that all clients share, such as connections or memory. When it runs short, slow clients give theirs up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::client::Client;
use super::limits::MAX_LAG;

/// Time for those who were dropped to give their shares back.
pub const SHED_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    what: &'static str,
    size: usize,
    free: Semaphore,
    holders: Mutex<Holders>,
}

#[derive(Debug, Default)]
struct Holders {
    /// With how much each holds.
    by_id: HashMap<usize, (Client, usize)>,
    last_shed: Option<Instant>,
}

/// A client's part, until this is dropped.
#[derive(Debug)]
pub struct Share {
    pool: Pool,
    client: Client,
    amount: usize,
}

impl Pool {
    pub fn new(what: &'static str, size: usize) -> Self {
        Self(Arc::new(Shared { what, size, free: Semaphore::new(size), holders: Mutex::default() }))
    }

    /// An empty one.
    pub fn share_for(&self, client: Client) -> Share {
        Share { pool: self.clone(), client, amount: 0 }
    }

    pub fn is_half_used(&self) -> bool {
        self.0.free.available_permits() < self.0.size / 2
    }

    pub async fn until_unused(&self) {
        let _ = self.0.free.acquire_many(permits(self.0.size)).await;
    }

    /// Drops the slower half of the holders that have fallen behind.
    pub fn shed(&self) {
        let mut holders = self.holders();
        if holders.last_shed.is_some_and(|time| time.elapsed() < SHED_PERIOD) {
            return;
        }
        holders.last_shed = Some(Instant::now());
        let lags = holders.by_id.values().map(|(client, _)| (client.lag(), client));
        let mut slow: Vec<_> = lags.filter(|(lag, _)| *lag > MAX_LAG).collect();
        slow.sort_unstable_by_key(|(lag, _)| *lag);
        let slower = &slow[slow.len() / 2..];
        slower.iter().for_each(|(_, client)| client.drop_connection());
        if !slower.is_empty() {
            warn!(count = slower.len(), short_of = self.0.what, "dropped slow HTTP clients");
        }
    }

    fn holders(&self) -> MutexGuard<'_, Holders> {
        self.0.holders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share {
    pub async fn grow(&mut self, amount: usize) {
        let pool = self.pool.clone();
        let make_room = async {
            loop {
                pool.shed();
                sleep(SHED_PERIOD).await;
            }
        };
        // Tokio may put off a wait that could end, and nobody must be dropped for that.
        if !self.try_grow(amount) {
            tokio::select! {
                biased;
                Ok(taken) = pool.0.free.acquire_many(permits(amount)) => taken.forget(),
                () = make_room => {}
            }
            self.note(amount);
        }
    }

    pub fn try_grow(&mut self, amount: usize) -> bool {
        let is_taken = self.pool.0.free.try_acquire_many(permits(amount)).map(|taken| taken.forget()).is_ok();
        if is_taken {
            self.note(amount);
        }
        is_taken
    }

    fn note(&mut self, amount: usize) {
        if amount > 0 {
            self.amount += amount;
            let by_id = &mut self.pool.holders().by_id;
            by_id.entry(self.client.id()).or_insert_with(|| (self.client.clone(), 0)).1 += amount;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let by_id = &mut self.pool.holders().by_id;
        if let Some((_, held)) = by_id.get_mut(&self.client.id()) {
            *held -= self.amount;
            if *held == 0 {
                by_id.remove(&self.client.id());
            }
        }
        self.pool.0.free.add_permits(self.amount);
    }
}

fn permits(amount: usize) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}
