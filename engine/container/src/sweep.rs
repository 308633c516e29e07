//! What a new engine does about the containers of the last one.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::fd::OwnedFd;

use dsec_linux::{Context, Result};
use rustix::mount::UnmountFlags;
use rustix::process::Pid;

use crate::containers::{AGENTS, CALL_ROOTS, SCRATCH, WORKERS};
use crate::{Containers, apparmor, gpu};

impl Containers {
    /// Kills and removes every container, fork server, slot and snapshot but the sandboxes in `keep`, which come
    /// with their agents, if those are the host's processes. Nothing may be launched meanwhile. What cannot be removed
    /// does not save the rest.
    pub fn sweep(&self, keep: &[(String, Option<Pid>)]) -> Result<()> {
        let agents: HashSet<Pid> = keep.iter().filter_map(|(_, agent)| *agent).collect();
        let strays = self.cgroups.list_agents()?.into_iter().filter(|pid| !agents.contains(pid));
        for stray in strays.filter_map(|pid| self.cgroups.member(pid)) {
            if !stray.parent.is_some_and(|parent| agents.contains(&parent)) {
                stray.kill();
            }
        }

        let run = self.run();
        let mut names = BTreeSet::from_iter(self.cgroups.list_sandboxes()?);
        for folder in [SCRATCH, AGENTS, WORKERS, CALL_ROOTS].map(|folder| run.join(folder)) {
            for entry in fs::read_dir(&folder).step(format_args!("list {folder:?}"))? {
                let entry = entry.step(format_args!("list {folder:?}"))?;
                names.insert(entry.file_name().to_string_lossy().into_owned());
            }
        }
        keep.iter().for_each(|(id, _)| _ = names.remove(id));
        let remove = |name: &String| {
            // An engine may have died while it made a call container's root.
            let _ = rustix::mount::unmount(run.join(CALL_ROOTS).join(name), UnmountFlags::DETACH);
            // CRIU may have been restoring it.
            let _ = self.cgroups.kill_sandbox(name);
            self.remove_slot(name).and(self.remove_container(name))
        };
        let profiles = apparmor::remove_all(&self.root, |id| keep.iter().any(|(kept, _)| kept == id));
        let others = profiles.and(gpu::sweep(self));
        names.iter().filter(|name| !name.starts_with('.')).map(remove).fold(others, Result::and)
    }

    /// A pidfd of an agent that is not the caller's child, unless its number has come to mean another process.
    pub fn open_adopted(&self, agent: Pid, user: u32) -> Option<OwnedFd> {
        self.cgroups.member(agent).filter(|found| found.user == user).map(|found| found.process)
    }
}
