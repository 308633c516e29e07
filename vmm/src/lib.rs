//! The microVM monitor on KVM, its stand-in on QEMU, and the monitor of [`full`] VMs.
//!
//! An engine describes a microVM with [`spec`] and [`window`], and drives it with [`control`].

mod boot;
mod console;
pub mod control;
mod folder;
pub mod full;
mod jail;
mod kvm;
mod machine;
pub mod monitor;
pub mod probe;
mod qemu;
pub mod snapshot;
mod socket;
pub mod spec;
mod virtio;
pub mod window;
