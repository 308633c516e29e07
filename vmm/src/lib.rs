//! The microVM monitor on KVM, and its stand-in on QEMU.
//!
//! An engine describes a VM with [`spec`] and [`window`], and drives it with [`control`].

mod boot;
mod console;
pub mod control;
mod folder;
mod jail;
mod kvm;
mod machine;
pub mod monitor;
pub mod probe;
mod qemu;
pub mod snapshot;
pub mod spec;
mod virtio;
pub mod window;
