//! A cgroup for the node, from systemd.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use dsec_linux::cgroup::Paths;
use dsec_linux::process::started_as;

use crate::options::variable;

/// Set once the node has asked systemd for a cgroup, so that it asks only once.
const IN_SCOPE: &str = "DSEC_IN_SCOPE";

/// On cgroup v2 a node needs a cgroup to itself, which a login shell's is not. Where systemd manages
/// them, this process starts over in a scope of its own, with the same pid.
pub fn get_own_cgroup() -> Result<()> {
    if !rustix::process::geteuid().is_root() || !needs_scope() {
        return Ok(());
    }
    let mut systemd_run = Command::new("systemd-run");
    systemd_run.args(["--scope", "--quiet", "--collect", "--description=dsec node"]);
    // With delegation, systemd also leaves the scope running when a sandbox in it runs out of memory.
    systemd_run.args(["--property=Delegate=yes", "--property=TasksMax=infinity", "--"]);
    let error = systemd_run.arg(started_as()?).args(std::env::args_os().skip(1)).env(IN_SCOPE, "1").exec();
    Err(error).context("cannot run systemd-run, to get a cgroup for the node")
}

/// Whether a node that started here would ask for one.
pub fn needs_scope() -> bool {
    Path::new("/run/systemd/system").is_dir()
        && variable(IN_SCOPE).is_none()
        && Paths::of_this_process().is_ok_and(|own| own.check_delegated().is_err())
}
