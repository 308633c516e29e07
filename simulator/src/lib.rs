//! A cluster on virtual time. Placement, admission, quotas, reclaim and lifecycles are those of `dsec_sched`.
//!
//! ```text
//! TOML ─▶ scenario ─▶ jobs ─┬▶ world ─▶ outcome ─▶ report, plan
//!                           └▶ live, on a real node ─▶ calibration
//! ```
//!
//! Times are seconds and sizes are bytes, as `f64`. [`faults`] is apart from all that: it tests one node's state machine.

#![expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "figures are checked when they are read, and then rounded to counts"
)]

pub mod calibrate;
mod contention;
mod error;
mod events;
pub mod faults;
mod jobs;
pub mod live;
pub mod outcome;
pub mod plan;
mod pool;
pub mod report;
pub mod scenario;
mod spread;
mod world;

pub use error::{Error, Result};
pub use outcome::Outcome;
pub use scenario::Scenario;
pub use world::run;
