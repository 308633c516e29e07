//! A file as a block device.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    loop_config, loop_info64,
};

use crate::error::checked;
use crate::ioctl::ioctl;
use crate::{Context, Error, Result};

/// Other programs may take a free device before we do.
const ATTEMPTS: usize = 64;

/// The kernel releases the device once this and every mount of it are gone, after a crash too.
#[derive(Debug)]
pub struct LoopDevice {
    path: PathBuf,
    _held_open: File,
}

impl LoopDevice {
    /// The device is read-only if `backing` was opened so.
    pub fn attach(backing: &File) -> Result<Self> {
        let control = File::open("/dev/loop-control").step("open /dev/loop-control")?;
        for _ in 0..ATTEMPTS {
            // SAFETY: the request ignores its argument.
            let number =
                unsafe { ioctl(&control, LOOP_CTL_GET_FREE, |(): &mut ()| ()) }.step("find a loop device")?;
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let device =
                File::options().read(true).write(true).open(&path).step(format_args!("open {path:?}"))?;
            let fill = |config: &mut loop_config| {
                config.fd = backing.as_raw_fd().cast_unsigned();
                config.block_size = 4096;
                // Direct I/O keeps each page out of a second cache. The kernel drops it where it cannot be had.
                config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
            };
            // SAFETY: the request takes this structure of integers and names.
            match unsafe { ioctl(&device, LOOP_CONFIGURE, fill) } {
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
                outcome => {
                    return outcome.map(|_| Self { path, _held_open: device }).step("set up a loop device");
                }
            }
        }
        Err(Error::new("set up a loop device", "other programs took every free one"))
    }

    /// Holds on to the device at `path`, provided that `backing` is the file behind it.
    pub fn find(path: &Path, backing: &Metadata) -> Result<Self> {
        let step = format!("take over {path:?}");
        let device = File::open(path).step(&step)?;
        // SAFETY: zeros are valid in this structure of integers and names, which is the one that the request fills.
        let status = unsafe {
            let mut status: loop_info64 = std::mem::zeroed();
            checked(libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64.into(), &raw mut status))
                .map(|_| status)
        };
        let status = status.step(&step)?;
        if (status.lo_device, status.lo_inode) != (backing.dev(), backing.ino()) {
            return Err(Error::new(step, "another file is behind it"));
        }
        Ok(Self { path: path.into(), _held_open: device })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
