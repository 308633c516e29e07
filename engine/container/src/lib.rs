//! The container runtime, with one module for each process that it runs in.
//!
//! | Process    | Module         | Does                                                       |
//! |------------|----------------|------------------------------------------------------------|
//! | supervisor | [`host`]       | Sets up what all containers share, or takes it over        |
//! | engine     | [`containers`] | Mounts layers, and removes what a container leaves         |
//! | engine     | [`space`]      | Measures the scratch disk, and holds the host's blocks     |
//! | engine     | [`snapshot`]   | Reads a container's files as they were at one moment       |
//! | engine     | [`fncall`]     | Makes the cgroups and roots of function calls              |
//! | engine     | [`gpu`]        | Finds the host's GPUs, checks them, and shows them inside  |
//! | engine     | [`pause`]      | Measures, freezes and reclaims from a container            |
//! | engine     | [`apparmor`]   | Loads and removes the profile of a container's commands    |
//! | launcher   | [`launcher`]   | Makes a container's cgroups and mounts, and forks its init |
//! | helper     | [`checkpoint`] | Has CRIU dump or restore a container's processes           |
//!
//! What a container is like inside is in [`dsec_sandbox`].

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("a dsec node runs on x86-64 Linux only");

pub mod apparmor;
pub mod checkpoint;
pub mod containers;
pub mod fncall;
pub mod gpu;
pub mod host;
pub mod launcher;
pub mod pause;
mod record;
mod scratch;
pub mod snapshot;
mod sockets;
pub mod space;
mod sweep;

pub use containers::Containers;
pub use dsec_linux::cgroup::{Limits, Usage};
pub use scratch::MIN_SCRATCH_BYTES;
