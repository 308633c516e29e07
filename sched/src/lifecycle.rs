//! The life of a sandbox, on any backend.
//!
//! ```text
//! Starting ──started──▶ Running ──idle for its time to live──▶ Ended(Expired)
//!                        │   ▲                                     ▲
//!                    pause   resume                                │
//!                        ▼   │                                     │
//!                        Paused ──for the time that pause gave it──┘
//!
//! any ──end(why)──▶ Ended(why)
//! ```
//!
//! A sandbox is idle while no call is under way in it. Calls stay under way through a pause, and whoever
//! begins one then must resume it. The first ending stands.

use std::time::Duration;

/// The calls that may be under way in one sandbox.
pub const MAX_CALLS: u32 = 256;

/// A sandbox that is called more often than this would only read back what it gave up.
const SHORTEST_REST: Duration = Duration::from_secs(1);

/// How soon one that has given up its memory, and is still idle, is asked for what it has gathered since.
const RECLAIM_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// A busy sandbox with a tiny time to live is looked at no more often than this.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    Paused,
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A client asked.
    Stopped,
    /// It was idle, or paused, for its time to live.
    Expired,
    /// Its create failed or was given up, so that no client has its id.
    Abandoned,
    /// The platform failed it.
    Lost,
    /// Something in it may have seen a fault of the platform's, so nothing that it does can be scored.
    Tainted,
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
    /// How many of them may be from before this engine.
    adopted_calls: u32,
    /// While it is paused, the start of the pause.
    last_active: Duration,
    pause_ends: Duration,
    /// The sum of the pauses that are over.
    paused_before: Duration,
    reclaimed: Option<Duration>,
}

impl Lifecycle {
    pub fn new(time_to_live: Duration) -> Self {
        Self {
            state: State::Starting,
            time_to_live,
            calls: 0,
            adopted_calls: 0,
            last_active: Duration::ZERO,
            pause_ends: Duration::ZERO,
            paused_before: Duration::ZERO,
            reclaimed: None,
        }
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
            _ if self.calls - self.adopted_calls >= MAX_CALLS => Err(Refusal::TooManyCalls),
            State::Running | State::Paused => {
                self.calls += 1;
                Ok(())
            }
        }
    }

    /// Counts one that began under an earlier engine. It may have finished long ago, so it keeps no new call out.
    pub fn adopt_call(&mut self) {
        self.calls += 1;
        self.adopted_calls += 1;
    }

    pub fn finish_call(&mut self, now: Duration) {
        self.calls -= 1;
        self.adopted_calls = self.adopted_calls.min(self.calls);
        if self.state != State::Paused {
            (self.last_active, self.reclaimed) = (now, None);
        }
    }

    /// Returns whether it was running. Unless it is resumed, it expires after `time_to_live`.
    pub fn pause(&mut self, now: Duration, time_to_live: Duration) -> bool {
        let was_running = self.state == State::Running;
        if was_running {
            (self.state, self.last_active, self.pause_ends) = (State::Paused, now, now + time_to_live);
        }
        was_running
    }

    /// Returns whether it was paused. Its time to live starts anew.
    pub fn resume(&mut self, now: Duration) -> bool {
        let was_paused = self.state == State::Paused;
        if was_paused {
            self.paused_before = self.time_paused(now);
            (self.state, self.last_active, self.reclaimed) = (State::Running, now, None);
        }
        was_paused
    }

    /// When it was last used, if it is running.
    pub fn last_active(&self) -> Option<Duration> {
        (self.state == State::Running).then_some(self.last_active)
    }

    /// Another of its group was used then.
    pub fn share_activity(&mut self, time: Duration) {
        if self.last_active().is_some_and(|own| own < time) {
            (self.last_active, self.reclaimed) = (time, None);
        }
    }

    /// In all its life.
    pub fn time_paused(&self, now: Duration) -> Duration {
        self.paused_before + self.this_pause(now).unwrap_or_default()
    }

    pub fn this_pause(&self, now: Duration) -> Option<Duration> {
        (self.state == State::Paused).then(|| now - self.last_active)
    }

    /// How long it has been idle or paused, if the node may take its memory now. It never may from a command
    /// that runs.
    pub fn reclaimable_for(&self, now: Duration) -> Option<Duration> {
        let is_at_rest = self.state == State::Paused || (self.state == State::Running && self.calls == 0);
        let (since, least) =
            self.reclaimed.map_or((self.last_active, SHORTEST_REST), |at| (at, RECLAIM_AGAIN_AFTER));
        (is_at_rest && now >= since + least).then(|| now - self.last_active)
    }

    pub fn note_reclaimed(&mut self, now: Duration) {
        self.reclaimed = Some(now);
    }

    /// Returns whether this is what ended it.
    pub fn end(&mut self, ending: Ending) -> bool {
        let was_alive = !matches!(self.state, State::Ended(_));
        if was_alive {
            self.state = State::Ended(ending);
        }
        was_alive
    }

    /// When to ask again, or `None` if it is due to expire. Ask again after a pause or a resume. No
    /// other event brings that time forward by more than a tenth of a second, so calls need not touch a timer.
    pub fn next_check(&self, now: Duration) -> Option<Duration> {
        if self.state == State::Paused {
            Some(self.pause_ends).filter(|expiry| *expiry > now)
        } else if self.state == State::Running && self.calls == 0 {
            Some(self.last_active + self.time_to_live).filter(|expiry| *expiry > now)
        } else {
            Some(now + self.time_to_live.max(SHORTEST_RECHECK))
        }
    }
}
