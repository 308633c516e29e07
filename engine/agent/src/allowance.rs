//! Timeouts. They count only the time that the engine vouches for, since only the host can see what holds a sandbox
//! back. So they stand still while there is no engine, and news that comes late can only make them late.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use dsec_proto::limits::{MAX_SECONDS, stretched};
use futures_lite::future;
use tokio::sync::SetOnce;

use crate::clock;

thread_local! {
    static OPEN: RefCell<Vec<Weak<Account>>> = const { RefCell::new(Vec::new()) };
}

/// Some time in which the platform does not hold the sandbox back. It begins as it is made.
#[derive(Debug)]
pub struct Allowance(Rc<Account>);

#[derive(Debug)]
struct Account {
    start: Instant,
    length: Duration,
    /// The most that it lasts on the clock.
    stretched: Duration,
    used: Cell<Duration>,
    spent: SetOnce<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lapse {
    Spent,
    /// It is not spent, but no call waits any longer.
    Overstretched,
}

impl Allowance {
    pub fn new(length: Duration) -> Self {
        Self::within(length, stretched(length))
    }

    /// One that is never overstretched, for a call that has another bound.
    pub fn patient(length: Duration) -> Self {
        Self::within(length, Duration::from_secs_f64(MAX_SECONDS))
    }

    fn within(length: Duration, stretched: Duration) -> Self {
        let (used, spent) = Default::default();
        let account = Rc::new(Account { start: clock::now(), length, stretched, used, spent });
        OPEN.with_borrow_mut(|open| {
            open.retain(|other| other.strong_count() > 0);
            open.push(Rc::downgrade(&account));
        });
        Self(account)
    }

    pub fn has_lapsed(&self) -> bool {
        self.0.spent.initialized() || clock::now() >= self.limit()
    }

    /// What `work` gives, unless this lapses first.
    pub async fn spend_on<T>(&self, work: impl Future<Output = T>) -> Result<T, Lapse> {
        // Or each future that it is handed to would have room for it again.
        let work = std::pin::pin!(work);
        let spent = async {
            self.0.spent.wait().await;
            Err(Lapse::Spent)
        };
        let outcome = clock::before(self.limit(), future::or(async { Ok(work.await) }, spent)).await;
        outcome.unwrap_or(Err(Lapse::Overstretched))
    }

    fn limit(&self) -> Instant {
        self.0.start + self.0.stretched
    }
}

/// Charges `counted` to every allowance, and gives the least that any has left.
pub fn tick(counted: Duration) -> Option<Duration> {
    let charge = |account: Rc<Account>| {
        // Some of that time may have passed before it began.
        account.used.update(|used| (used + counted).min(clock::now() - account.start));
        let left = account.length.checked_sub(account.used.get());
        if left.is_none() {
            let _ = account.spent.set(());
        }
        left
    };
    OPEN.with_borrow(|open| open.iter().filter_map(Weak::upgrade).filter_map(charge).min())
}
