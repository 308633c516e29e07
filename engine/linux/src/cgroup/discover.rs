//! Finds the cgroups that this process is in.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::CONTROLLERS;
use crate::{Context, Error, Result};

/// One cgroup in each hierarchy that dsec uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Paths {
    pub unified: PathBuf,
    /// Present where the controllers are on version 1.
    pub legacy: Option<Legacy>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Legacy {
    pub cpu: PathBuf,
    pub memory: PathBuf,
    pub pids: PathBuf,
}

impl Paths {
    pub fn of_this_process() -> Result<Self> {
        let [memberships, mounts] = read_own()?;
        Self::parse(&memberships, &mounts)
    }

    fn parse(memberships: &str, mounts: &str) -> Result<Self> {
        let unified = locate(memberships, mounts, "")
            .ok_or_else(|| Error::new("find cgroup version 2", "it is not mounted"))?;
        let legacy = match CONTROLLERS.map(|controller| locate(memberships, mounts, controller)) {
            [None, None, None] => None,
            [Some(cpu), Some(memory), Some(pids)] => Some(Legacy { cpu, memory, pids }),
            found => {
                let absent = CONTROLLERS.into_iter().zip(found).filter(|(_, path)| path.is_none());
                let absent: Vec<_> = absent.map(|(name, _)| name).collect();
                let reason = format!("version 1 has the other controllers, but not {}", absent.join(" or "));
                return Err(Error::new("use cgroups", reason));
            }
        };
        Ok(Self { unified, legacy })
    }

    /// The version 1 cgroups, each once even where controllers share a hierarchy.
    pub fn distinct_legacy(&self) -> Vec<&Path> {
        let mut paths: Vec<&Path> =
            self.legacy.iter().flat_map(|legacy| [&*legacy.cpu, &legacy.memory, &legacy.pids]).collect();
        paths.sort();
        paths.dedup();
        paths
    }

    pub(super) fn join(&self, unified: impl AsRef<Path>, legacy: &str) -> Self {
        let below = |parent: &Legacy| Legacy {
            cpu: parent.cpu.join(legacy),
            memory: parent.memory.join(legacy),
            pids: parent.pids.join(legacy),
        };
        Self { unified: self.unified.join(unified), legacy: self.legacy.as_ref().map(below) }
    }
}

/// This process's cgroup in version 1's `cpuacct`, if that has a hierarchy of its own.
pub(super) fn separate_cpuacct() -> Option<&'static Path> {
    static FOUND: LazyLock<Option<PathBuf>> = LazyLock::new(|| apart_from_cpu("cpuacct"));
    FOUND.as_deref()
}

/// This process's cgroup for a version 1 `controller`, unless that shares the hierarchy of `cpu`.
pub fn apart_from_cpu(controller: &str) -> Option<PathBuf> {
    let [memberships, mounts] = read_own().ok()?;
    let [cpu, other] = ["cpu", controller].map(|controller| locate(&memberships, &mounts, controller));
    other.filter(|other| cpu.is_some_and(|cpu| cpu != *other))
}

fn read_own() -> Result<[String; 2]> {
    let read = |path| fs::read(path).step(format_args!("read {path}"));
    Ok([read("/proc/self/cgroup")?, read("/proc/self/mountinfo")?]
        .map(|bytes| String::from_utf8_lossy(&bytes).into()))
}

/// The folder of our cgroup in the hierarchy of a version 1 `controller`, or of version 2 if that is empty.
fn locate(memberships: &str, mounts: &str, controller: &str) -> Option<PathBuf> {
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let cgroup = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        lists(controllers).then_some(Path::new(path))
    })?;
    mounts.lines().rev().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let matches = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => controller.is_empty(),
            ["cgroup", _, options] => lists(options),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3);
        let (root, point) = (fields.next()?, fields.next()?);
        let below = cgroup.strip_prefix(root).ok().filter(|_| matches)?;
        Some(Path::new(point).components().chain(below.components()).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unified_host_has_no_legacy_paths() {
        let mounts = "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n";
        let paths = Paths::parse("0::/system.slice/a:b.service\n", mounts).unwrap();
        assert_eq!(paths, Paths { unified: "/sys/fs/cgroup/system.slice/a:b.service".into(), legacy: None });
    }

    #[test]
    fn a_hybrid_container_sees_its_cgroups_at_the_mount_points() {
        let memberships = "4:cpuset:/\n3:pids:/pod\n2:memory:/pod/app\n1:cpu,cpuacct:/pod\n0::/\n";
        let mounts = "1 0 0:1 / /cg/unified rw - cgroup2 none rw\n\
                      2 0 0:2 /pod /cg/cpu,cpuacct rw - cgroup none rw,cpu,cpuacct\n\
                      3 0 0:3 /pod /cg/memory rw - cgroup none rw,memory\n\
                      4 0 0:4 /pod /cg/pids rw - cgroup none rw,pids\n\
                      5 0 0:5 / /cg/cpuset rw - cgroup none rw,cpuset\n";
        let legacy = Legacy {
            cpu: "/cg/cpu,cpuacct".into(),
            memory: "/cg/memory/app".into(),
            pids: "/cg/pids".into(),
        };
        assert_eq!(Paths::parse(memberships, mounts).unwrap().legacy, Some(legacy));
    }

    #[test]
    fn a_host_without_version_2_is_refused() {
        let error =
            Paths::parse("2:memory:/\n", "3 0 0:3 / /cg/memory rw - cgroup none rw,memory\n").unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }
}
