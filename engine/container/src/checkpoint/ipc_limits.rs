//! CRIU sets the limits of the IPC namespace that it makes, which only the sandbox's root may. No sandbox can change
//! them, so they are right as they are, and CRIU writes to plain files. Both steps run in the sandbox's root.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

use dsec_linux::mount::{Filesystem, INERT};
use dsec_linux::{Context, Result};
use dsec_sandbox::ids::ROOT;
use rustix::mount::UnmountFlags;

use super::names_in;

const SETTINGS: &str = "/proc/sys";

pub fn cover() -> Result<()> {
    const STEP: &str = "cover the limits of IPC";
    let folder = Path::new(SETTINGS).join("kernel");
    let mut names = names_in(&folder).step(STEP)?;
    names.retain(|name| ["sem", "msg", "shm"].iter().any(|kind| name.contains(kind)));
    Filesystem::pseudo("tmpfs")?.mount(INERT)?.attach(SETTINGS)?;
    fs::create_dir(&folder).step(STEP)?;
    let mut paths = names.iter().map(|name| folder.join(name));
    paths
        .try_for_each(|path| fs::write(&path, "").and_then(|()| chown(&path, Some(ROOT), Some(ROOT))))
        .step(STEP)
}

pub fn uncover() -> Result<()> {
    rustix::mount::unmount(SETTINGS, UnmountFlags::DETACH).step("uncover the limits of IPC")
}
