//! The container runtime, with one module for each process that it runs in.
//!
//! | Process  | Module       | Does                                                         |
//! |----------|--------------|--------------------------------------------------------------|
//! | keeper   | [`host`]     | Sets up what all containers share, or takes it over          |
//! | engine   | [`site`]     | Mounts layers, and removes what a container leaves           |
//! | engine   | [`snapshot`] | Reads a container's files as they were at one moment         |
//! | engine   | [`cell`]     | Makes the cgroups and roots of function calls                |
//! | engine   | [`rest`]     | Measures, freezes and reclaims from a container              |
//! | engine   | [`apparmor`] | Loads and removes the profile of a container's commands      |
//! | launcher | [`launcher`] | Makes a container's cgroups and mounts, and forks its init   |
//!
//! What a container is like inside is in [`dsec_sandbox`].

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("a dsec node runs on x86-64 Linux only");

pub mod apparmor;
pub mod cell;
pub mod host;
pub mod launcher;
mod record;
pub mod rest;
mod scratch;
pub mod site;
pub mod snapshot;
mod sockets;
mod sweep;

pub use dsec_linux::cgroup::{Limits, Usage};
pub use scratch::MIN_SCRATCH_BYTES;
pub use site::Site;
