//! What a sandbox runs on. [`interface`] has what every backend does, and this file lists those that a node has.
//!
//! To add one: give it a folder here, a line in [`KINDS`], and a member of `Backend` in the API's schema.

mod absent;
mod container;
mod context;
mod fullvm;
mod interface;
mod microvm;
pub mod pack;
mod process_tree;
pub mod stand_in;
mod stillness;
mod vm;

pub use self::absent::Absent;
pub use self::context::{AGENT_GRACE, Context, Description, defaults_of};
pub use self::fullvm::sweep_devices;
pub use self::interface::{
    Backend, Cancellation, Diagnosis, Exclusive, Found, Instance, Interruption, Kind, Membership, Progress,
    Saved, Template,
};
pub use self::vm::sweep as sweep_vms;

pub static KINDS: [Kind; 3] = [container::KIND, microvm::KIND, fullvm::KIND];
