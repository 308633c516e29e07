//! Finds what is in a node's cgroups, for a process that did not put it there.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::process::{Pid, PidfdFlags, Signal};

use super::activity::threads_beneath;
use super::{Tree, tree};
use crate::thread::Status;
use crate::{Context, Result};

/// A process that was seen in the node's cgroups. Unlike its number, this never comes to mean another.
#[derive(Debug)]
pub struct Member {
    pub parent: Option<Pid>,
    pub user: u32,
    pub process: OwnedFd,
}

impl Member {
    /// Gives a descriptor that is readable once it has ended.
    pub fn kill(self) -> OwnedFd {
        // This fails only if it has ended already.
        let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        self.process
    }
}

impl Tree {
    pub fn list_agents(&self) -> Result<Vec<Pid>> {
        let listed =
            fs::read_to_string(self.0.unified.join("agents/cgroup.procs")).step("list the agents")?;
        Ok(listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
    }

    /// Whether any sandbox runs. A VM has its monitor on the host, and no agent. A process that is ending does not
    /// count: it may be waiting for a read, until whoever asks this has gone.
    pub fn has_sandboxes(&self) -> bool {
        let any_lives = |pids: Vec<Pid>| pids.into_iter().filter_map(Status::of).any(|it| !it.is_ending());
        self.list_agents().is_ok_and(any_lives)
            || threads_beneath(&self.0.unified.join("sandboxes")).is_ok_and(any_lives)
    }

    /// The name of each sandbox or slot that has a cgroup in any hierarchy, once for each.
    pub fn list_sandboxes(&self) -> Result<Vec<String>> {
        let (sandboxes, mut names) = (self.0.unified.join("sandboxes"), Vec::new());
        for parent in self.0.distinct_legacy().into_iter().chain([&*sandboxes]) {
            let children = tree::children(parent)?;
            names.extend(children.iter().filter_map(|child| Some(child.file_name()?.to_str()?.to_owned())));
        }
        Ok(names)
    }

    /// `None` if there is no such process, or it is not one of this node's.
    pub fn member(&self, pid: Pid) -> Option<Member> {
        // Opened first: if the number changes hands after this, the descriptor leads to a dead process.
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let field = |file: &str, key: &str| {
            let text = fs::read(format!("/proc/{pid}/{file}")).ok()?;
            String::from_utf8_lossy(&text).lines().find_map(|line| line.strip_prefix(key).map(str::to_owned))
        };
        let number = |key| field("status", key)?.split_whitespace().next()?.parse::<u32>().ok();
        let (cgroup, name) = (field("cgroup", "0::")?, self.0.unified.file_name()?);
        Path::new(&cgroup).iter().find(|part| *part == name)?;
        Some(Member { parent: Pid::from_raw(number("PPid:")?.cast_signed()), user: number("Uid:")?, process })
    }
}
