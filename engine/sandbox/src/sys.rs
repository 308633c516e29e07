//! A container's `/sys`: the few parts of `sysfs` by which programs size themselves, in a tree of empty folders.
//!
//! The rest tells of the host's firmware, devices, modules and power use, and of other sandboxes' disks. To show
//! these takes fewer mounts than to mask those, and what a later kernel adds stays hidden.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use dsec_linux::mount::{Filesystem, Mount, READ_ONLY};
use dsec_linux::{Context, Result, cgroup};
use rustix::mount::UnmountFlags;

const SHOWN: [&str; 3] = ["devices/system", "devices/virtual/net", "kernel/mm"];

/// Programs such as `lsblk` take a missing one for a broken machine.
const EMPTY: [&str; 8] =
    ["block", "bus", "class/block", "class/net", "dev/block", "dev/char", "firmware", "module"];

/// One of those, to cover other folders with.
pub const NOTHING: &str = "sys/firmware";

const CGROUPS: &str = "sys/fs/cgroup";

/// The cgroup version 1 controllers that limit no sandbox, each with the caller's cgroup. The JVM heeds no limit at all
/// unless it finds them mounted.
pub fn other_hierarchies() -> Vec<(&'static str, PathBuf)> {
    ["cpuset", "cpuacct"].into_iter().filter_map(|name| Some((name, cgroup::apart_from_cpu(name)?))).collect()
}

/// Makes `sys` in the working directory, with the caller's network.
pub fn make(other_hierarchies: &[(&str, PathBuf)]) -> Result<()> {
    let (sys, whole, cgroups) = (Path::new("sys"), Path::new("sysfs"), Path::new(CGROUPS));
    let controllers =
        ["cpu", "memory", "pids"].into_iter().chain(other_hierarchies.iter().map(|(name, _)| *name));
    let mut folders =
        SHOWN.iter().chain(&EMPTY).map(|it| sys.join(it)).chain(controllers.map(|it| cgroups.join(it)));
    (folders.try_for_each(fs::create_dir_all))
        .and_then(|()| symlink("../../devices/virtual/net/lo", sys.join("class/net/lo")))
        .and_then(|()| {
            if cgroups.join("cpuacct").exists() { Ok(()) } else { symlink("cpu", cgroups.join("cpuacct")) }
        })
        .and_then(|()| fs::create_dir(whole))
        .step("lay out /sys")?;
    for (name, cgroup) in other_hierarchies {
        // The mount table is enough for that, and the files are the node's. So they go where `pids` will hide them.
        let hidden = cgroups.join("pids").join(name);
        fs::create_dir(&hidden).step("lay out /sys")?;
        Mount::bind(cgroup, READ_ONLY)?.attach(hidden)?;
    }
    Filesystem::pseudo("sysfs")?.mount(READ_ONLY)?.attach(whole)?;
    SHOWN.iter().try_for_each(|part| Mount::bind(&whole.join(part), READ_ONLY)?.attach(sys.join(part)))?;
    rustix::mount::unmount(whole, UnmountFlags::DETACH).step("put away the rest of sysfs")
}
