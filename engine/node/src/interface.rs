//! What passes between the supervisor and its children, which after an upgrade are of another build.
//!
//! That is their arguments, the messages on their standard input ([`Settings`](crate::config::Settings) with all
//! that it holds, the HTTP server's own, and [`Shutdown`]), the cache's socket and [link](dsec_cache::message), the router's
//! [requests](dsec_network::control), and the layout of the [containers](dsec_container::containers) and their cgroups.
//!
//! A field may be added if it has a `#[serde(default)]` that does for an older supervisor, and readers skip those
//! that they do not know. Only a table of the configuration is refused for a key that would go unheeded.
//! Any other change needs a new [`VERSION`], and a node crosses that only by a restart.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use dsec_linux::channel::Channel;
use dsec_linux::{Error, Result};
use serde::{Deserialize, Serialize};

const VERSION: &str = "1";

/// It comes in the environment, so that it is read before anything that it governs.
const VARIABLE: &str = "DSEC_KEEPER_INTERFACE";

/// Tells the engine that the sandboxes are about to end. If the supervisor just hangs up, they wait for another engine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Shutdown {}

/// The router's role, which also names its cgroup.
pub const ROUTER: &str = "router";

/// Starts `program`, a `dsec` binary, as another of the node's processes. It maps `role` to its entry.
pub fn start(program: &str, role: &str) -> std::io::Result<(Child, Channel)> {
    let (mut command, channel) = command(program, role)?;
    Ok((command.spawn()?, channel))
}

pub fn command(program: &str, role: &str) -> std::io::Result<(Command, Channel)> {
    let (channel, stdin) = Channel::pair()?;
    let mut command = Command::new(program);
    command.env(VARIABLE, VERSION);
    // In a group of its own, so that Ctrl-C reaches the supervisor alone.
    command.arg0("dsec").args(["internal", role]).stdin(stdin).process_group(0).env_remove("DSEC_TOKEN");
    if role != "engine" {
        dsec_linux::process::withhold_store_credentials(&mut command);
    }
    Ok((command, channel))
}

/// For a child, before it listens to its supervisor.
pub fn check() -> Result<()> {
    match std::env::var(VARIABLE).unwrap_or_default() {
        theirs if theirs == VERSION => Ok(()),
        theirs => Err(Error::new(
            "work for this supervisor",
            format!(
                "its interface has version '{theirs}' and ours {VERSION}; restart the node to upgrade it"
            ),
        )),
    }
}
