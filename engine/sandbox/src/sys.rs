//! A container's `/sys`: the few parts of `sysfs` by which programs size themselves, in a tree of empty folders.
//!
//! The rest tells of the host's firmware, devices, modules and power use, and of other sandboxes' disks. To show
//! these takes fewer mounts than to mask those, and what a later kernel adds stays hidden.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dsec_linux::mount::{Filesystem, Mount, READ_ONLY};
use dsec_linux::{Context, Result};
use rustix::mount::UnmountFlags;

const SHOWN: [&str; 3] = ["devices/system", "devices/virtual/net", "kernel/mm"];

/// Programs such as `lsblk` take a missing one for a broken machine.
const EMPTY: [&str; 9] =
    ["block", "bus", "class/block", "class/net", "dev/block", "dev/char", "firmware", "fs/cgroup", "module"];

/// Makes `sys` in the working directory, with the caller's network.
pub fn make() -> Result<()> {
    let (sys, whole) = (Path::new("sys"), Path::new("sysfs"));
    (SHOWN.iter().chain(&EMPTY).try_for_each(|folder| fs::create_dir_all(sys.join(folder))))
        .and_then(|()| symlink("../../devices/virtual/net/lo", sys.join("class/net/lo")))
        .and_then(|()| fs::create_dir(whole))
        .step("lay out /sys")?;
    Filesystem::pseudo("sysfs")?.mount(READ_ONLY)?.attach(whole)?;
    SHOWN.iter().try_for_each(|part| Mount::bind(&whole.join(part), READ_ONLY)?.attach(sys.join(part)))?;
    rustix::mount::unmount(whole, UnmountFlags::DETACH).step("put away the rest of sysfs")
}
