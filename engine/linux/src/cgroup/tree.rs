//! A node's cgroups, which all lie beneath the one that it started in.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::Pid;

use super::discover::separate_cpuacct;
use super::usage::number;
use super::{CONTROLLERS, Paths, make, set};
use crate::{Context, Error, Result, unless_absent};

/// How long killed processes may take to leave a cgroup. One with a large heap takes seconds.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a node's cgroups are. Any of its processes may hold one.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(transparent))]
pub struct Tree(pub(super) Paths);

impl Tree {
    pub fn beneath(own: &Paths, name: &str) -> Self {
        Self(own.join(name, name))
    }

    /// Where slots have their CPU time counted, if none of its hierarchies does that.
    pub(super) fn accounts(&self) -> Option<PathBuf> {
        Some(separate_cpuacct()?.join(self.0.unified.file_name()?))
    }

    pub fn open_agents(&self) -> Result<File> {
        File::open(self.0.unified.join("agents")).step("open the agents' cgroup")
    }

    /// Gives one of the supervisor's children a cgroup, by which it and all its descendants can be found.
    pub fn add_role(&self, role: &str, process: Pid) -> Result<()> {
        let cgroup = self.0.unified.join("node").join(role);
        make(&cgroup).and_then(|()| set(&cgroup, "cgroup.procs", process))
    }

    /// Kills whoever has `role`, and returns once they can do nothing more.
    pub fn kill_role(&self, role: impl AsRef<Path>) -> Result<()> {
        let cgroup = self.0.unified.join("node").join(role);
        if cgroup.exists() { set(&cgroup, "cgroup.kill", 1).and_then(|()| remove(&cgroup)) } else { Ok(()) }
    }

    pub fn kill_roles_except(&self, spared: Option<&str>) -> Result<()> {
        let roles = children(&self.0.unified.join("node"))?;
        let is_spared = |role: &&PathBuf| spared.is_some_and(|spared| role.ends_with(spared));
        roles.iter().filter(|role| !is_spared(role)).try_for_each(|role| self.kill_role(role))
    }

    /// Undoes `memory.oom.group` on the cgroup that the node started in. The kubelet sets it on every container, and a
    /// shortage of the host's would then kill the whole node with its one victim.
    pub fn forbid_group_kills(&self) -> Result<()> {
        const SWITCH: &str = "memory.oom.group";
        match self.0.unified.parent() {
            Some(start) if number(start, SWITCH).is_ok_and(|is_on| is_on == 1) => set(start, SWITCH, 0),
            _ => Ok(()),
        }
    }

    /// Kills every process but the supervisor, and removes the cgroups that they were in.
    fn clear(&self) -> Result<()> {
        self.kill_roles_except(None)?;
        let (agents, sandboxes) = (self.0.unified.join("agents"), self.0.unified.join("sandboxes"));
        for cgroup in [&agents, &sandboxes].into_iter().filter(|cgroup| cgroup.exists()) {
            set(cgroup, "cgroup.kill", 1)?;
        }
        self.0.distinct_legacy().into_iter().chain([&*sandboxes]).try_for_each(remove_children)?;
        [agents, sandboxes].into_iter().chain(self.accounts()).try_for_each(|cgroup| remove(&cgroup))
    }

    /// Makes the cgroups that [`Self::clear`] removes.
    fn create_cgroups(&self) -> Result<()> {
        let sandboxes = self.0.unified.join("sandboxes");
        make(&self.0.unified.join("agents"))?;
        make(&sandboxes)?;
        if self.0.legacy.is_none() { switch_controllers(&sandboxes, '+', &CONTROLLERS) } else { Ok(()) }
    }

    /// Removes all of it, which may be what a killed node left.
    pub fn remove(&self) -> Result<()> {
        let parent = self.0.unified.parent().filter(|_| self.0.legacy.is_none() && self.0.unified.exists());
        self.clear()?;
        self.0.distinct_legacy().into_iter().chain([&*self.0.unified]).try_for_each(remove)?;
        // A killed node leaves controllers on in the cgroup that it had to itself, where nothing can then start.
        match parent.filter(|parent| parent.join("cgroup.type").exists()) {
            Some(parent) if children(parent)?.is_empty() => _ = switch_controllers(parent, '-', &CONTROLLERS),
            _ => {}
        }
        Ok(())
    }
}

/// Owns a [`Tree`]. Dropping it puts the caller and its cgroup back as they were.
#[derive(Debug)]
pub struct Subtree {
    tree: Tree,
    /// The cgroup that the caller left, and the controllers that it turned on there.
    left: Option<(PathBuf, Vec<&'static str>)>,
}

impl Subtree {
    /// Agents, which run with `agent_gid`, may start processes in whichever sandbox cgroup they own.
    pub fn create(own: &Paths, tree: Tree, agent_gid: u32) -> Result<Self> {
        let mut subtree = Self { tree, left: None };
        let top = subtree.tree.0.unified.clone();
        subtree.tree.0.distinct_legacy().into_iter().chain([&*top, &top.join("node")]).try_for_each(make)?;

        // The kernel asks for write access to the common ancestor of a process and its destination.
        let procs = top.join("cgroup.procs");
        chown(&procs, None, Some(agent_gid))
            .and_then(|()| fs::set_permissions(&procs, Permissions::from_mode(0o664)))
            .step("delegate cgroups to agents")?;

        if own.legacy.is_none() {
            // A cgroup can hand controllers down only while it has no process of its own.
            own.check_delegated()?;
            let missing = absent_controllers(&own.unified, "cgroup.subtree_control")?;
            set(&top.join("node"), "cgroup.procs", 0)?;
            let (_, missing) = subtree.left.insert((own.unified.clone(), missing));
            switch_controllers(&own.unified, '+', missing)?;
            switch_controllers(&top, '+', &CONTROLLERS)?;
        }
        subtree.tree.create_cgroups()?;
        Ok(subtree)
    }

    /// For a supervisor that has executed itself anew, and so is inside `tree` already.
    pub fn take_back(own: &Paths, tree: &Tree) -> Option<Self> {
        let parent = tree.0.unified.parent().filter(|_| own.unified.starts_with(&tree.0.unified))?;
        // It had that cgroup to itself, unless that is the root.
        let turned_on = if parent.join("cgroup.type").exists() { CONTROLLERS.into() } else { Vec::new() };
        Some(Self { tree: tree.clone(), left: Some((parent.into(), turned_on)) })
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    fn tear_down(&self) -> Result<()> {
        self.tree.clear()?;
        if let Some((own, turned_on)) = &self.left {
            switch_controllers(&self.tree.0.unified, '-', &CONTROLLERS)?;
            switch_controllers(own, '-', turned_on)?;
            set(own, "cgroup.procs", 0)?;
        }
        self.tree.remove()
    }
}

impl Drop for Subtree {
    fn drop(&mut self) {
        if let Err(error) = self.tear_down() {
            eprintln!("dsec: {error}");
        }
    }
}

impl Paths {
    /// Whether this process can put limits on cgroups beneath these, its own.
    pub fn check_delegated(&self) -> Result<()> {
        if self.legacy.is_some() {
            return Ok(());
        }
        let step = format!("set limits beneath the cgroup {:?}", self.unified);
        let missing = absent_controllers(&self.unified, "cgroup.controllers")?;
        let is_root = !self.unified.join("cgroup.type").exists();
        let members = fs::read_to_string(self.unified.join("cgroup.procs")).step(&step)?;
        let problem = match (missing.is_empty(), is_root || members.lines().count() == 1) {
            (true, true) => return Ok(()),
            (false, _) => format!("it lacks the controllers {}", missing.join(", ")),
            (true, false) => "other processes are in it".to_owned(),
        };
        Err(Error::new(step, problem))
    }

    /// How many processes and threads may be in these cgroups, by the tightest limit on them or above them.
    pub fn task_limit(&self) -> Option<u64> {
        let own = self.legacy.as_ref().map_or(&self.unified, |legacy| &legacy.pids);
        own.ancestors()
            .filter_map(|cgroup| number(cgroup, "pids.max").ok())
            .min()
            .filter(|most| *most < u64::MAX)
    }
}

fn absent_controllers(cgroup: &Path, list: &str) -> Result<Vec<&'static str>> {
    let present = fs::read_to_string(cgroup.join(list)).step(format_args!("read {list} of {cgroup:?}"))?;
    Ok(CONTROLLERS.into_iter().filter(|name| !present.split_whitespace().any(|word| word == *name)).collect())
}

fn switch_controllers(cgroup: &Path, sign: char, controllers: &[&str]) -> Result<()> {
    controllers
        .iter()
        .try_for_each(|name| set(cgroup, "cgroup.subtree_control", format_args!("{sign}{name}")))
}

/// Removes a cgroup and those below it, waiting for processes that are still on their way out.
pub(super) fn remove(cgroup: &Path) -> Result<()> {
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    let mut pause = Duration::ZERO;
    loop {
        match unless_absent(fs::remove_dir(cgroup)) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                remove_children(cgroup)?;
                std::thread::sleep(pause);
                pause = (2 * pause).clamp(Duration::from_micros(100), Duration::from_millis(100));
            }
            outcome => return outcome.step(format_args!("remove the cgroup {cgroup:?}")),
        }
    }
}

fn remove_children(cgroup: &Path) -> Result<()> {
    children(cgroup)?.iter().try_for_each(|child| remove(child))
}

pub(super) fn children(cgroup: &Path) -> Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    let listed = fs::read_dir(cgroup).and_then(|mut entries| {
        entries.try_for_each(|entry| {
            let entry = entry?;
            children.extend(entry.file_type()?.is_dir().then(|| entry.path()));
            Ok(())
        })
    });
    unless_absent(listed).step(format_args!("list the cgroup {cgroup:?}")).map(|()| children)
}
