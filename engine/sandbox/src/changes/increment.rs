//! A folder as an earlier snapshot of the same subvolume has it. Snapshots keep inode numbers and times.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, StatxTimestamp};
use rustix::io::Errno;

/// File times move in ticks, so a file that changed this close to the snapshot may have changed again unseen.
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
        let (now, then) = match (look(folder)?, look(std::os::fd::AsFd::as_fd(&self.handle))) {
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
        } else if time(now.stx_ctime) == time(then.stx_ctime) && time(then.stx_ctime) + TICK < self.taken {
            Since::Unchanged
        } else {
            Since::Replaced
        })
    }
}

fn time(stamp: StatxTimestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(stamp.tv_sec.try_into().unwrap_or(0), stamp.tv_nsec)
}
