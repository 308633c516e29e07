//! What a node writes down of the things that outlive it if it is killed, for the next one on its root.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use dsec_linux::cgroup::Tree;
use dsec_linux::loop_device::LoopDevice;
use dsec_linux::mount::Mount;
use dsec_linux::{Context, Error, Result, unless_absent};
use serde::{Deserialize, Serialize};

use crate::scratch;

pub const SCRATCH_IMAGE: &str = "scratch.img";
const RECORD: &str = "cgroups.json";
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub cgroups: Tree,
    /// The loop device of the scratch disk, once that is ready.
    #[serde(default)]
    pub scratch_device: Option<PathBuf>,
}

impl Record {
    pub fn new(cgroups: Tree) -> Self {
        Self { version: VERSION, cgroups, scratch_device: None }
    }

    pub fn read(root: &Path) -> Result<Option<Self>> {
        // Only a loss of power cuts a record short, and that leaves nothing for it to name.
        match fs::read(root.join(RECORD)).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok()) {
            Some(record) if record.version != VERSION => {
                Err(Error::new(format_args!("use {root:?}"), "a newer dsec left it"))
            }
            record => Ok(record),
        }
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let (path, draft) = (root.join(RECORD), root.join(RECORD).with_extension("new"));
        serde_json::to_vec(self)
            .map_err(Into::into)
            .and_then(|bytes| fs::write(&draft, bytes))
            .and_then(|()| fs::rename(&draft, path))
            .step(format_args!("write in {root:?}"))
    }

    /// The scratch disk and its size, if sandboxes still run on it, or the cache holds it for paused VMs.
    ///
    /// The kernel is asked about all that is recorded. After a reboot the cgroups have gone, and the device
    /// is free or another's.
    pub fn live_scratch(&self, root: &Path) -> Result<Option<(Mount, u64)>> {
        let Some(device) = &self.scratch_device else { return Ok(None) };
        let take = || {
            let image = File::open(root.join(SCRATCH_IMAGE)).and_then(|image| image.metadata());
            let image = image.step("find the scratch disk")?;
            Ok((scratch::mount(&LoopDevice::find(device, &image)?)?, image.len()))
        };
        if self.cgroups.has_sandboxes() {
            return take().map(Some);
        }
        let path = |mount: &Mount| PathBuf::from(format!("/proc/self/fd/{}", mount.as_fd().as_raw_fd()));
        Ok(take().ok().filter(|(mount, _)| scratch::has_paused_vms(&path(mount))))
    }
}

/// Ends and removes all that a node has on `root`, or has left there.
pub fn remove_all(root: &Path) -> Result<()> {
    Record::read(root)?.map_or(Ok(()), |record| record.cgroups.remove())?;
    crate::apparmor::remove_all(root, |_| false)?;
    [RECORD, SCRATCH_IMAGE].iter().try_for_each(|name| {
        unless_absent(fs::remove_file(root.join(name))).step(format_args!("remove {name} from {root:?}"))
    })
}
