//! The decisions of nodes and gateways. Nothing here does I/O or reads a clock: time is an argument, given as the
//! `Duration` since any fixed moment, so that tests and simulations drive the code that ships.

mod admission;
pub mod disk;
pub mod gpus;
pub mod group;
pub mod keys;
pub mod ledger;
mod lifecycle;
pub mod main_process;
mod overcommit;
pub mod placement;
mod queue;
pub mod quota;
pub mod sandbox;
mod search;
pub mod spec;
pub mod stall;
mod system_options;

pub use admission::{Admission, Capacity, Load, Permit, QueueFull, Ticket};
pub use lifecycle::{Ending, Lifecycle, MAX_CALLS, Refusal, State};
pub use overcommit::{Headroom, Reading, Thresholds, choose_to_reclaim};
