//! Safe types over the kernel. Nearly all of the workspace's `unsafe` is here.

pub mod btrfs;
pub mod cgroup;
pub mod channel;
pub mod core_scheduling;
pub mod credentials;
mod error;
pub mod inject;
mod interrupt;
mod ioctl;
pub mod loop_device;
pub mod machine;
pub mod mapping;
pub mod masks;
pub mod mount;
pub mod namespace;
pub mod net;
mod prefetch;
pub mod process;
pub mod processor;
pub mod program;
pub mod reap;
pub mod resource_limits;
pub mod seccomp;
pub mod signal;
pub mod spawn;
pub mod swap;
pub mod terminal;
pub mod thread;
pub mod waiting;

pub use error::{Context, Error, Result, unless_absent};
