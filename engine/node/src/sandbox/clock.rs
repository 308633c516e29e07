//! A sandbox's [fair clock](dsec_sched::stall). It runs only while some call has lasted a while, or a timeout is open.
//!
//! ```text
//! the host's view of its threads ──samples──▶ stopwatch ──Tick: so much counts──▶ agent, which has the timeouts
//!                                                       ◀──Due: so much is left──┘
//! ```

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::guest::{Due, Tick};
use dsec_proto::limits::stretched;
use dsec_proto::{Code, Fault, Result};
use dsec_sched::stall::{Lap, Outage};
use futures_lite::future;
use tokio::sync::Notify;

use super::members::Members;
use crate::backend::{Context, Instance};
use crate::runtime;
use crate::stopwatch::{self, LONGEST_PERIOD, Stopwatch, store_was_away};

#[derive(Debug)]
pub struct Clock {
    context: Rc<Context>,
    instance: Rc<dyn Instance>,
    group: Option<Rc<Members>>,
    /// While it runs.
    stopwatch: RefCell<Option<Box<Stopwatch>>>,
    /// Those of the calls that keep it running.
    timeouts: RefCell<Vec<Option<Duration>>>,
    reading: Cell<Reading>,
    outage: Cell<Outage>,
    /// What `counted` will be at the agent's next timeout, as far as is known.
    due_at: Cell<Option<Duration>>,
    /// Its agent is of a release that counts the wall clock.
    is_unheard: Cell<bool>,
    lapped: Notify,
    due_changed: Notify,
}

/// Sums since this engine has had the sandbox. Only their differences mean anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub counted: Duration,
    pub stalled: Duration,
    /// The laps in which it was waiting through an outage of the store.
    pub outage_laps: u64,
}

/// A call's part in keeping the clock running.
struct Watching<'a>(&'a Clock, Option<Duration>);

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        let mut timeouts = self.0.timeouts.borrow_mut();
        let own = timeouts.iter().position(|timeout| *timeout == self.1);
        timeouts.swap_remove(own.expect("it was added"));
    }
}

impl Clock {
    pub fn new(context: Rc<Context>, instance: Rc<dyn Instance>, group: Option<Rc<Members>>) -> Rc<Self> {
        let (stopwatch, timeouts, reading, outage, due_at, is_unheard, lapped, due_changed) =
            Default::default();
        Rc::new(Self {
            context,
            instance,
            group,
            stopwatch,
            timeouts,
            reading,
            outage,
            due_at,
            is_unheard,
            lapped,
            due_changed,
        })
    }

    pub fn read(&self) -> Reading {
        let reading = self.reading.get();
        Reading { stalled: reading.stalled + self.context.stillness.total(), ..reading }
    }

    pub fn is_unheard(&self) -> bool {
        self.is_unheard.get()
    }

    /// Has it run for as long as this is awaited. It never resolves.
    pub async fn run_for<T>(self: &Rc<Self>, timeout: Option<Duration>) -> T {
        let (start, counted) = (self.context.stillness.running_time(), self.reading.get().counted);
        self.context.timer().sleep(stopwatch::first_sample(timeout)).await;
        self.timeouts.borrow_mut().push(timeout);
        let _watching = Watching(self, timeout);
        self.due_at.update(|due_at| due_at.into_iter().chain(timeout.map(|timeout| counted + timeout)).min());
        self.due_changed.notify_waiters();
        self.start(start);
        future::pending().await
    }

    /// Resolves once it has counted `timeout`, for a call whose timeout the agent does not have. It must be running.
    pub async fn count(&self, timeout: Duration) -> Result<()> {
        let (stillness, mut before) = (&self.context.stillness, self.reading.get().counted);
        let (start, mut used) = (stillness.running_time(), Duration::ZERO);
        let counted = async {
            while used < timeout {
                self.lapped.notified().await;
                let counted = self.reading.get().counted;
                // A lap may have begun before the call.
                used = (used + counted - std::mem::replace(&mut before, counted))
                    .min(stillness.running_time() - start);
            }
            Ok(())
        };
        let overstretched = async {
            stillness.sleep(stretched(timeout)).await;
            Err(Fault::overstretched(timeout))
        };
        future::or(counted, overstretched).await
    }

    /// For when the agent may have a timeout open that no call watches: after an adoption, or as a shell recovers.
    pub async fn catch_up(self: &Rc<Self>) {
        self.tell(Duration::ZERO).await;
        if self.due_at.get().is_some() {
            self.start(self.context.stillness.running_time());
        }
    }

    /// Takes a sample now if the last one left open whether a reader will give up on the store.
    pub async fn settle(&self) {
        if self.outage.get() == Outage::Waiting {
            self.lap().await;
        }
    }

    fn start(self: &Rc<Self>, since: Duration) {
        if self.stopwatch.borrow().is_none() {
            self.stopwatch
                .replace(Some(Stopwatch::new(self.context.about.spec.cpu_cores_limit, since).into()));
            let (clock, told) = (self.clone(), self.reading.get().counted);
            runtime::spawn(async move {
                let ended = async { _ = clock.context.ended().await };
                future::or(ended, future::or(clock.keep_sampling(), clock.keep_telling(told))).await;
                clock.outage.take();
                clock.stopwatch.take();
            });
        }
    }

    async fn keep_sampling(&self) {
        let (stillness, timer) = (&self.context.stillness, self.context.timer());
        while !self.timeouts.borrow().is_empty() || self.due_at.get().is_some() {
            stillness.until_running().await;
            self.lap().await;
            let lapped_at = timer.now();
            while timer.before(lapped_at + self.period(), self.due_changed.notified()).await.is_some() {}
        }
    }

    fn period(&self) -> Duration {
        let timeout = self.timeouts.borrow().iter().flatten().min().copied();
        let left = self.due_at.get().map(|due_at| due_at.saturating_sub(self.reading.get().counted));
        let period =
            |stopwatch: &Stopwatch| stopwatch.period(self.context.stillness.running_time(), timeout, left);
        self.stopwatch.borrow().as_deref().map_or(LONGEST_PERIOD, period)
    }

    /// Sampling does not wait for this: a VM's agent is held back with its commands.
    async fn keep_telling(&self, mut told: Duration) {
        let (timer, mut told_at) = (self.context.timer(), Duration::ZERO);
        loop {
            self.lapped.notified().await;
            let counted = self.reading.get().counted;
            let is_due = self.due_at.get().is_some_and(|due_at| due_at <= counted);
            if is_due || (counted > told && timer.now() >= told_at + LONGEST_PERIOD / 2) {
                told_at = timer.now();
                self.tell(counted - std::mem::replace(&mut told, counted)).await;
            }
        }
    }

    async fn tell(&self, time: Duration) {
        let counted = self.reading.get().counted;
        let answer = self.context.agent().ask::<Due>(Tick { counted_s: time.as_secs_f64() }).await;
        self.is_unheard.set(answer.as_ref().is_err_and(|fault| fault.code == Code::Unsupported));
        let left = self.context.heed(answer).ok().and_then(|due| Duration::try_from_secs_f64(due.in_s?).ok());
        self.due_at.set(left.map(|left| counted.saturating_add(left)));
        self.due_changed.notify_waiters();
    }

    /// A sample that cannot be taken leaves its time to the next.
    async fn lap(&self) {
        let (sample, peers) = match &self.group {
            Some(group) => Box::pin(group.sample(self.context.about.id)).await,
            None => (self.instance.sample().await.ok(), Vec::new()),
        };
        let (context, mut stopwatch) = (&self.context, self.stopwatch.borrow_mut());
        let (Some(stopwatch), Some(sample)) = (&mut *stopwatch, sample) else { return };
        let now = context.stillness.running_time();
        let mut lap = stopwatch.lap(now, &sample);
        for (peer, sample) in peers {
            let Context { about, stillness, .. } = &*peer.context;
            let theirs = stopwatch.lap_of_peer(now, (about.id, about.spec.cpu_cores_limit), &sample);
            lap = lap.beside(if stillness.is_still() {
                Lap { held_for_cpu: theirs.counted + theirs.held_for_cpu, ..theirs }
            } else {
                theirs
            });
        }
        self.reading.update(|so_far| Reading {
            counted: so_far.counted + lap.counted,
            stalled: so_far.stalled + lap.held(),
            outage_laps: so_far.outage_laps + u64::from(lap.outage == Outage::Waiting),
        });
        self.outage.set(lap.outage);
        if lap.outage == Outage::GivenUp {
            context.taint(store_was_away());
        }
        self.lapped.notify_waiters();
    }
}
