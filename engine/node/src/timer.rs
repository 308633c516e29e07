//! A shard's deadlines: one ordered map on one timerfd. A sleep that is dropped leaves nothing in it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::future;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::runtime::Watched;

/// A deadline, and a serial number that tells equal ones apart.
type Key = (Duration, u64);

/// A handle: its clones share the deadlines.
#[derive(Clone, Debug)]
pub struct Timer(Rc<Deadlines>);

#[derive(Debug)]
struct Deadlines {
    epoch: Instant,
    alarm: Watched<OwnedFd>,
    alarm_set_for: Cell<Option<Duration>>,
    sleeps: Cell<u64>,
    sleepers: RefCell<BTreeMap<Key, Waker>>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let alarm = rustix::time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        Ok(Self(Rc::new(Deadlines {
            epoch: Instant::now(),
            alarm: Watched::new(alarm),
            alarm_set_for: Cell::new(None),
            sleeps: Cell::new(0),
            sleepers: RefCell::default(),
        })))
    }

    pub fn now(&self) -> Duration {
        self.0.epoch.elapsed()
    }

    /// Wakes the sleepers, for ever.
    pub async fn run(&self) {
        loop {
            self.0.alarm.ready_to_read().await.expect("the ring polls a timerfd");
            let _ = rustix::io::read(self.0.alarm.get(), &mut [0; 8]);
            self.0.alarm_set_for.set(None);
            let later = self.0.sleepers.borrow_mut().split_off(&(self.now(), u64::MAX));
            if let Some((deadline, _)) = later.keys().next() {
                self.ring_by(*deadline);
            }
            self.0.sleepers.replace(later).into_values().for_each(Waker::wake);
        }
    }

    pub async fn sleep_until(&self, deadline: Duration) {
        self.0.sleeps.update(|count| count + 1);
        let sleep = Sleep { timer: self, key: (deadline, self.0.sleeps.get()) };
        future::poll_fn(|context| {
            if self.now() >= deadline {
                return Poll::Ready(());
            }
            self.0.sleepers.borrow_mut().insert(sleep.key, context.waker().clone());
            self.ring_by(deadline);
            Poll::Pending
        })
        .await;
    }

    pub async fn sleep(&self, time: Duration) {
        self.sleep_until(self.now() + time).await;
    }

    /// Gives `None`, and drops `work`, at the deadline.
    pub async fn before<T>(&self, deadline: Duration, work: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            self.sleep_until(deadline).await;
            None
        };
        future::or(async { Some(work.await) }, expiry).await
    }

    /// An alarm for a sleep that has been dropped is left to ring, which saves most system calls.
    fn ring_by(&self, deadline: Duration) {
        if self.0.alarm_set_for.get().is_some_and(|set_for| set_for <= deadline) {
            return;
        }
        // Zero would turn the alarm off.
        let wait = deadline.saturating_sub(self.now()).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: wait.try_into().expect("deadlines are days away at most"),
        };
        rustix::time::timerfd_settime(self.0.alarm.get(), TimerfdTimerFlags::empty(), &once)
            .expect("the time is valid");
        self.0.alarm_set_for.set(Some(deadline));
    }
}

struct Sleep<'a> {
    timer: &'a Timer,
    key: Key,
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        self.timer.0.sleepers.borrow_mut().remove(&self.key);
    }
}
