//! A node. [`keeper::serve`] sets up the host and starts the engine, whose entry is [`node::run`].
//!
//! ```text
//! keeper ─┬▶ engine ─┬─ shard 0 ─┬─ launcher
//!         │          │           └─ agents ─▶ commands
//!         │          └─ shard 1 ── ...
//!         ├▶ router, once a sandbox has network rules
//!         └▶ HTTP front, a client of the engine
//! ```

mod cluster;
pub mod config;
mod fetch;
mod fncall;
mod fullvm;
mod images;
pub mod keeper;
mod layers;
mod ledger;
pub mod logging;
mod memory;
mod metrics;
mod microvm;
mod network;
pub mod node;
mod runtime;
mod sandbox;
mod shard;
mod timer;

pub use images::{describe_image, image_config};

/// Starts `program`, a `dsec` binary, as another of the node's processes. It maps `role` to its entry.
fn start_process(
    program: &str,
    role: &str,
) -> std::io::Result<(std::process::Child, dsec_linux::channel::Channel)> {
    use std::os::unix::process::CommandExt;

    let (channel, stdin) = dsec_linux::channel::Channel::pair()?;
    let mut command = std::process::Command::new(program);
    command.env(keeper::interface::VARIABLE, keeper::interface::VERSION);
    // In a group of its own, so that Ctrl-C reaches the keeper alone.
    command.arg0("dsec").args(["internal", role]).stdin(stdin).process_group(0).env_remove("DSEC_TOKEN");
    Ok((command.spawn()?, channel))
}
