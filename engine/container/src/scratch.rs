//! The file system that holds every container's writable layer: btrfs in one sparse file, with a
//! limited subvolume each. It works on any host file system, and needs no `mkfs` per sandbox.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use dsec_linux::loop_device::LoopDevice;
use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::{Context, Error, Result, btrfs};
use dsec_sandbox::rootfs;
use rustix::fs::{FallocateFlags, StatVfsMountFlags};
use rustix::io::Errno;

/// The smallest in which btrfs has room for both its own trees and data.
pub const MIN_SCRATCH_BYTES: u64 = 256 << 20;

/// With less than this free, writes may be failing: btrfs counts as free what it has promised to dirty pages.
const FULL_BELOW_BYTES: u64 = 48 << 20;

/// Makes `image` anew, and mounts it. If it `is_reserved`, it takes all its space on the host for good.
pub fn create(image: &Path, size_bytes: u64, is_reserved: bool, mount_point: &Path) -> Result<LoopDevice> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(image);
    let file = file
        .and_then(|file| file.set_len(size_bytes).map(|()| file))
        .step(format_args!("create {image:?}"))?;
    let mkfs =
        Command::new("mkfs.btrfs").args(["--quiet", "--nodiscard", "--metadata=single"]).arg(image).output();
    let mkfs = mkfs.step("run mkfs.btrfs, which is in the package btrfs-progs")?;
    if !mkfs.status.success() {
        return Err(Error::new(
            format_args!("format {image:?}"),
            String::from_utf8_lossy(&mkfs.stderr).trim(),
        ));
    }

    if is_reserved {
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size_bytes)
            .step(format_args!("reserve {} MiB for {image:?}", size_bytes >> 20))?;
    }

    let device = LoopDevice::attach(&file)?;
    mount(&device, is_reserved)?.attach(mount_point)?;
    btrfs::enable_simple_quotas(open(mount_point)?).map(|()| device)
}

/// If containers have the device mounted, this gives the very file system that they see, with its options.
pub fn mount(device: &LoopDevice, is_reserved: bool) -> Result<Mount> {
    // No sandbox outlives a reboot, so nothing here needs checksums or barriers. Frequent commits
    // return a stopped sandbox's blocks to the host soon.
    let btrfs = Filesystem::new("btrfs")?.set("source", device.path().display())?;
    if is_reserved { btrfs.flag("nodiscard") } else { btrfs.set("discard", "sync") }?
        .flag("nodatacow")?
        .flag("nobarrier")?
        .set("commit", 3)?
        .mount(Attributes::MOUNT_ATTR_NODEV | Attributes::MOUNT_ATTR_NOATIME)
}

/// Makes a sandbox's volume.
pub fn create_volume(scratch: &Path, name: &str, limit_bytes: u64) -> Result<()> {
    btrfs::create_subvolume(open(scratch)?, name)?;
    let volume = scratch.join(name);
    rootfs::prepare_volume(&volume)?;
    btrfs::limit_subvolume(open(&volume)?, limit_bytes)
}

pub fn remove_volume(scratch: &Path, name: &str) -> Result<()> {
    match btrfs::delete_subvolume(open(scratch)?, name) {
        Err(error) if error.errno() == Some(Errno::NOENT) => Ok(()),
        outcome => outcome,
    }
}

/// Whether the file system of `path` takes no more writes. btrfs turns read-only when the disk under it fills.
pub fn is_full(path: &Path) -> Result<bool> {
    let usage = rustix::fs::statvfs(path).step(format_args!("measure {path:?}"))?;
    Ok(usage.f_bavail * usage.f_frsize < FULL_BELOW_BYTES || usage.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Whether btrfs has given up on `image`, which it never takes back, and a new one would have room.
pub fn needs_replacing(image: &Path, mount_point: &Path) -> bool {
    let is_broken =
        rustix::fs::statvfs(mount_point).is_ok_and(|usage| usage.f_flag.contains(StatVfsMountFlags::RDONLY));
    let room_bytes = || {
        let host = rustix::fs::statvfs(image).ok()?;
        Some(host.f_bavail * host.f_frsize + 512 * image.metadata().ok()?.blocks())
    };
    is_broken && room_bytes().is_some_and(|bytes| bytes >= 2 * MIN_SCRATCH_BYTES)
}

fn open(directory: &Path) -> Result<File> {
    File::open(directory).step(format_args!("open {directory:?}"))
}
