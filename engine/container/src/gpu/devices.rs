//! A GPU's device files. A sandbox can make none itself, so it reaches only those that it is given.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use dsec_linux::{Context, Error, Result};
use dsec_sandbox::ids;
use rustix::fs::{AtFlags, FileType, Gid, Mode, Uid, chmodat, chownat, makedev, mkdirat, mknodat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::cdi::DeviceNode;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceFile {
    /// From `/dev`.
    pub(super) path: PathBuf,
    number: u64,
    is_read_only: bool,
}

/// Numbers are looked up each time, since some change whenever a module is loaded.
pub(super) fn find<'a>(nodes: impl Iterator<Item = &'a DeviceNode>) -> Result<Vec<DeviceFile>> {
    let find_one = |DeviceNode { path, host_path, kind, major, minor, permissions }: &DeviceNode| {
        let source = host_path.as_ref().unwrap_or(path);
        let step = format_args!("use the device {source:?}");
        let (is_character, number) = match rustix::fs::stat(source) {
            // A spec may give the number alone.
            Err(Errno::NOENT) if host_path.is_none() && *major > 0 => {
                (matches!(kind.as_deref(), None | Some("c" | "u")), makedev(*major, *minor))
            }
            found => found
                .map(|it| (FileType::from_raw_mode(it.st_mode) == FileType::CharacterDevice, it.st_rdev))
                .step(step)?,
        };
        if !is_character {
            return Err(Error::new(step, "it is no character device"));
        }
        let is_read_only = !permissions.is_empty() && !permissions.contains('w');
        Ok(DeviceFile { path: path.strip_prefix("/dev").unwrap_or(path).into(), number, is_read_only })
    };
    nodes.filter(|node| node.permissions != "none").map(find_one).collect()
}

/// Nothing of a workload's may have been able to write in `dev`.
pub fn make_device_files(dev: impl AsFd, files: &[DeviceFile]) -> Result<()> {
    files.iter().try_for_each(|file| file.make(&dev).step(format_args!("make the device {:?}", file.path)))
}

impl DeviceFile {
    fn make(&self, dev: impl AsFd) -> rustix::io::Result<()> {
        let set_mode = |path: &Path, mode| chmodat(&dev, path, Mode::from_raw_mode(mode), AtFlags::empty());
        let mut folder = PathBuf::new();
        for name in self.path.parent().into_iter().flatten() {
            folder.push(name);
            match mkdirat(&dev, &folder, Mode::empty()) {
                Err(Errno::EXIST) => {}
                made => made.and_then(|()| set_mode(&folder, 0o755))?,
            }
        }
        match mknodat(&dev, &self.path, FileType::CharacterDevice, Mode::empty(), self.number) {
            // Slices of one GPU have a file in common.
            Err(Errno::EXIST) => return Ok(()),
            made => made?,
        }
        // NVIDIA's libraries expect root to own them. Only the host's root keeps the sandbox's from changing a mode.
        let (owner, mode) = if self.is_read_only { (0, 0o444) } else { (ids::ROOT, 0o666) };
        chownat(&dev, &self.path, Some(Uid::from_raw(owner)), Some(Gid::from_raw(owner)), AtFlags::empty())?;
        set_mode(&self.path, mode)
    }
}
