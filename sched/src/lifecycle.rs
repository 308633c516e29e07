//! The life of a sandbox, on any backend.
//!
//! ```text
//! Starting ──started──▶ Running ──idle for its time to live──▶ Ended(Expired)
//!     │                    │
//!     └────────────────────┴──────end(why)───────────────────▶ Ended(why)
//! ```
//!
//! A sandbox is idle while no call is under way in it. The first ending stands.

use std::time::Duration;

/// The calls that may be under way in one sandbox.
pub const MAX_CALLS: u32 = 256;

/// A busy sandbox with a tiny time to live is looked at no more often than this.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A client asked.
    Stopped,
    /// It was idle for its time to live.
    Expired,
    /// Its create failed or was given up, so that no client has its id.
    Abandoned,
    /// The platform failed it.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Starting,
    TooManyCalls,
    Ended(Ending),
}

#[derive(Debug)]
pub struct Lifecycle {
    state: State,
    time_to_live: Duration,
    calls: u32,
    last_active: Duration,
}

impl Lifecycle {
    pub fn new(time_to_live: Duration) -> Self {
        Self { state: State::Starting, time_to_live, calls: 0, last_active: Duration::ZERO }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn calls(&self) -> u32 {
        self.calls
    }

    pub fn started(&mut self, now: Duration) {
        if self.state == State::Starting {
            self.state = State::Running;
            self.last_active = now;
        }
    }

    /// Each success must be matched by one [`Self::finish_call`].
    pub fn begin_call(&mut self) -> Result<(), Refusal> {
        match self.state {
            State::Starting => Err(Refusal::Starting),
            State::Ended(ending) => Err(Refusal::Ended(ending)),
            State::Running if self.calls == MAX_CALLS => Err(Refusal::TooManyCalls),
            State::Running => {
                self.calls += 1;
                Ok(())
            }
        }
    }

    pub fn finish_call(&mut self, now: Duration) {
        self.calls -= 1;
        self.last_active = now;
    }

    /// Returns whether this is what ended it.
    pub fn end(&mut self, ending: Ending) -> bool {
        let was_alive = !matches!(self.state, State::Ended(_));
        if was_alive {
            self.state = State::Ended(ending);
        }
        was_alive
    }

    /// When to ask again, or `None` if it is due to expire. No event brings that time forward by
    /// more than a tenth of a second, so calls need not touch a timer.
    pub fn next_check(&self, now: Duration) -> Option<Duration> {
        if self.state == State::Running && self.calls == 0 {
            Some(self.last_active + self.time_to_live).filter(|expiry| *expiry > now)
        } else {
            Some(now + self.time_to_live.max(SHORTEST_RECHECK))
        }
    }
}
