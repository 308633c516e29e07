//! The file system that holds every container's writable layer: btrfs in one file, with a
//! limited subvolume each. It works on any host file system, and needs no `mkfs` per sandbox.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use dsec_linux::loop_device::LoopDevice;
use dsec_linux::mount::{Attributes, Filesystem, Mount};
use dsec_linux::{Context, Error, Result, btrfs};
use dsec_sandbox::rootfs;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

/// The smallest in which btrfs has room for both its own trees and data.
pub const MIN_SCRATCH_BYTES: u64 = 256 << 20;

pub const VMS: &str = ".machines";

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
    mount(&device)?.attach(mount_point)?;
    // `mkfs` gives metadata 8 MiB. Data could take all the rest, and then not even a file could be deleted.
    btrfs::balance_metadata(open(mount_point)?)?;
    btrfs::enable_simple_quotas(open(mount_point)?).map(|()| device)
}

/// If containers have the device mounted, this gives the very file system that they see, with its options.
pub fn mount(device: &LoopDevice) -> Result<Mount> {
    // No sandbox outlives a reboot, so nothing here needs checksums or barriers. Frequent commits
    // free a stopped sandbox's blocks soon. A discard would give the host space that btrfs still counts on.
    Filesystem::new("btrfs")?
        .set("source", device.path().display())?
        .flag("nodiscard")?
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

pub fn has_paused_vms(scratch: &Path) -> bool {
    scratch.join(VMS).read_dir().into_iter().flatten().flatten().any(|vm| vm.path().join("paused").exists())
}

pub fn open(directory: &Path) -> Result<File> {
    File::open(directory).step(format_args!("open {directory:?}"))
}
