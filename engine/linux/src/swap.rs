//! A swap file of the node's own. No other swap is ever touched.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, IFlags};

use crate::error::checked;
use crate::{Context, Error, Result};

const PAGE_BYTES: usize = 4096;
/// The first page is a header: a version and the last page's number after the boot block, and a mark at its end.
const VERSION_OFFSET: usize = 1024;
const MARK: &[u8] = b"SWAPSPACE2";

/// The host's swap, of any origin.
pub fn total_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalswap * u64::from(host.mem_unit)
}

pub(crate) fn free_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    host.freeswap * u64::from(host.mem_unit)
}

/// Dropping it turns it off and removes it.
#[derive(Debug)]
pub struct SwapFile {
    path: PathBuf,
    /// Leave it on, for sandboxes that outlive this process.
    pub is_spared: bool,
}

impl SwapFile {
    /// Makes `path` a swap file of `size_bytes` that is in use, or with `None` no file at all. One that a killed
    /// node left is kept if it has that size, since it may hold the memory of sandboxes that live on.
    pub fn provide(path: &Path, size_bytes: Option<u64>) -> Result<Option<Self>> {
        if fs::symlink_metadata(path).is_ok_and(|file| Some(file.len()) == size_bytes)
            && turn_on(path).is_ok()
        {
            return Ok(Some(Self { path: path.into(), is_spared: false }));
        }
        remove(path)?;
        let Some(size_bytes) = size_bytes else { return Ok(None) };
        let file = Self { path: path.into(), is_spared: false };
        format(path, size_bytes)
            .step(format_args!("make a swap file of {} MiB at {path:?}", size_bytes >> 20))?;
        turn_on(path).map_err(|error| {
            let advice = "it needs a file system that can hold swap, such as ext4, XFS or btrfs";
            Error::new(format_args!("swap to {path:?}"), format!("{error}; {advice}"))
        })?;
        Ok(Some(file))
    }
}

impl Drop for SwapFile {
    fn drop(&mut self) {
        if !self.is_spared
            && let Err(error) = remove(&self.path)
        {
            eprintln!("dsec: {error}");
        }
    }
}

fn format(path: &Path, size_bytes: u64) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    // Btrfs swaps only to a file that it does not copy on write. Others have no such flag.
    let _ = rustix::fs::ioctl_getflags(&file)
        .and_then(|flags| rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW));
    // Otherwise the attempt would fill the disk for a moment, under whatever else writes there.
    let disk = rustix::fs::fstatvfs(&file)?;
    if disk.f_bavail * disk.f_frsize < size_bytes {
        return Err(rustix::io::Errno::NOSPC.into());
    }
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size_bytes)?;

    let last_page = u32::try_from(size_bytes / PAGE_BYTES as u64 - 1).map_err(io::Error::other)?;
    let mut header = [0; PAGE_BYTES];
    header[VERSION_OFFSET..][..8].copy_from_slice([1, last_page].map(u32::to_ne_bytes).as_flattened());
    header[PAGE_BYTES - MARK.len()..].copy_from_slice(MARK);
    file.write_all_at(&header, 0)?;
    file.sync_all()
}

fn turn_on(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel only reads the C string.
    match checked(unsafe { libc::swapon(path.as_ptr(), 0) }) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(()), // It is on already.
        outcome => outcome.map(drop),
    }
}

fn remove(path: &Path) -> Result<()> {
    let remove = || {
        // The kernel refuses to remove a file that it swaps to, and only then is there anything to turn off.
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            outcome => return outcome,
        }
        let name = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the kernel only reads the C string.
        checked(unsafe { libc::swapoff(name.as_ptr()) })?;
        fs::remove_file(path)
    };
    remove().step(format_args!("remove the swap file {path:?}"))
}
