//! A folder as an earlier snapshot of the same subvolume has it. Snapshots keep inode numbers and times.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::io::Errno;

use super::xattrs;

/// File times move in ticks, so a file that changed this close to the snapshot may have changed again unseen, and is
/// read.
const TICK: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Earlier {
    pub handle: OwnedFd,
    taken: SystemTime,
}

/// What has become of one name.
#[derive(Debug)]
pub enum Since {
    Unchanged,
    /// The same folder, whose contents may differ.
    SameFolder(Earlier),
    Replaced,
    Added,
}

impl Earlier {
    pub fn new(handle: OwnedFd, taken: SystemTime) -> Self {
        Self { handle, taken }
    }

    /// `folder` is this one as it is now.
    pub fn compare(&self, folder: BorrowedFd, name: &[u8]) -> io::Result<Since> {
        let look = |at| {
            rustix::fs::statx(
                at,
                name,
                AtFlags::SYMLINK_NOFOLLOW,
                StatxFlags::BASIC_STATS | StatxFlags::BTIME,
            )
        };
        let (now, then) = match (look(folder)?, look(self.handle.as_fd())) {
            (_, Err(Errno::NOENT)) => return Ok(Since::Added),
            (now, then) => (now, then?),
        };
        let identity = |file: &Statx| (file.stx_ino, time(file.stx_btime));
        Ok(if identity(&now) != identity(&then) {
            Since::Replaced
        } else if FileType::from_raw_mode(now.stx_mode.into()).is_dir() {
            let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            Since::SameFolder(Self::new(
                rustix::fs::openat(&self.handle, name, flags, Mode::empty())?,
                self.taken,
            ))
        } else if time(now.stx_ctime) == time(then.stx_ctime)
            && (time(then.stx_ctime) + TICK < self.taken || self.is_same_file(folder, name, [&now, &then])?)
        {
            Since::Unchanged
        } else {
            Since::Replaced
        })
    }

    fn is_same_file(&self, folder: BorrowedFd, name: &[u8], [now, then]: [&Statx; 2]) -> io::Result<bool> {
        let about =
            |it: &Statx| (it.stx_mode, it.stx_uid, it.stx_gid, it.stx_nlink, it.stx_size, time(it.stx_mtime));
        if about(now) != about(then)
            || !FileType::from_raw_mode(now.stx_mode.into()).is_file()
            || xattrs::read(folder, name)? != xattrs::read(self.handle.as_fd(), name)?
        {
            return Ok(false);
        }
        let hash = |at| {
            let file = rustix::fs::openat(at, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            blake3::Hasher::new().update_reader(File::from(file)).map(|hasher| hasher.finalize())
        };
        // A sparse file may be far longer than any disk.
        Ok(now.stx_size <= 1024 * now.stx_blocks && hash(folder)? == hash(self.handle.as_fd())?)
    }
}

fn time(stamp: StatxTimestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stamp.tv_sec.try_into().unwrap_or(0), stamp.tv_nsec)
}
