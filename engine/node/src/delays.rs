//! The time that the platform has cost a sandbox's commands. A timeout that it may have caused is no result.

use std::time::Duration;

use dsec_proto::{Code, Fault, Result};

use crate::layers::Held;

/// A command that lost less than this share of its time loses as much to any busy neighbour.
const FROZEN_SHARE: f64 = 0.01;

/// Fetching is counted whoever it was for, and some is part of every cold start, so much more is allowed.
const FETCHING_SHARE: f64 = 0.5;
const ORDINARY_FETCHING: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Delays {
    frozen: Duration,
    fetching: Duration,
}

impl Delays {
    pub fn so_far(frozen: Duration, layers: Option<&Held>) -> Self {
        Self { frozen, fetching: layers.map(Held::time_fetching).unwrap_or_default() }
    }

    pub fn plus_fetching(self, time: Duration) -> Self {
        Self { fetching: self.fetching + time, ..self }
    }

    /// Fails if the delays since `before` can explain why a command reached its timeout.
    pub fn check_timeout(self, before: Self, timeout: Duration) -> Result<()> {
        let (frozen, fetching) = (self.frozen - before.frozen, self.fetching.saturating_sub(before.fetching));
        let excuse = if frozen > timeout.mul_f64(FROZEN_SHARE) {
            format!("pack_diff had frozen it for {frozen:.0?}")
        } else if fetching > timeout.mul_f64(FETCHING_SHARE).max(ORDINARY_FETCHING) {
            format!("its layers waited for the store for {fetching:.0?}")
        } else {
            return Ok(());
        };
        Err(Fault::new(
            Code::Unavailable,
            format!("the command reached its timeout of {timeout:?}, but {excuse}"),
        ))
    }
}
