//! The structures of `linux/fuse.h`, as of protocol 7.31.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use dsec_proto::fuse::MAX_DATA_BYTES;
use rustix::fs::{StatVfs, Statx};
use rustix::io::{Errno, Result};

use super::owner::Owner;

/// Reads a request's body from its start.
#[derive(Debug)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or(Errno::INVAL)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes(4)?.try_into().map(u32::from_le_bytes).or(Err(Errno::INVAL))
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes(8)?.try_into().map(u64::from_le_bytes).or(Err(Errno::INVAL))
    }

    pub fn skip(&mut self, count: usize) -> Result<&mut Self> {
        self.bytes(count).map(|_| self)
    }

    pub fn text(&mut self) -> Result<&'a OsStr> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        Ok(OsStr::from_bytes(&self.bytes(length + 1)?[..length]))
    }

    /// Of an entry in a folder, and never a way out of it.
    pub fn name(&mut self) -> Result<&'a OsStr> {
        let name = self.text()?;
        let is_plain = !matches!(name.as_bytes(), b"" | b"." | b"..") && !name.as_bytes().contains(&b'/');
        if is_plain { Ok(name) } else { Err(Errno::INVAL) }
    }
}

#[derive(Debug, Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    pub fn u64s(mut self, values: impl IntoIterator<Item = u64>) -> Self {
        self.0.extend(values.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    pub fn u32s(mut self, values: impl IntoIterator<Item = u32>) -> Self {
        self.0.extend(values.into_iter().flat_map(u32::to_le_bytes));
        self
    }

    /// Valid for no time, like its attributes. The time of birth tells a file from an earlier one of its number.
    pub fn entry(self, node: u64, stat: &Statx, owner: Owner) -> Self {
        let generation = stat.stx_btime.tv_sec.cast_unsigned() ^ u64::from(stat.stx_btime.tv_nsec);
        self.u64s([node, generation & u64::from(u32::MAX), 0, 0, 0]).attributes(node, stat, owner)
    }

    pub fn attributes(self, node: u64, stat: &Statx, Owner { uid, gid, mode }: Owner) -> Self {
        let times = [stat.stx_atime, stat.stx_mtime, stat.stx_ctime];
        self.u64s([node, stat.stx_size, stat.stx_blocks])
            .u64s(times.map(|time| time.tv_sec.cast_unsigned()))
            .u32s(times.map(|time| time.tv_nsec))
            .u32s([mode, stat.stx_nlink, uid, gid, 0, MAX_DATA_BYTES, 0])
    }

    pub fn handle(self, handle: u64) -> Self {
        self.u64s([handle, 0])
    }

    pub fn statistics(self, of: &StatVfs) -> Self {
        let narrow = |value: u64| value.try_into().unwrap_or(u32::MAX);
        self.u64s([of.f_blocks, of.f_bfree, of.f_bavail, of.f_files, of.f_ffree])
            .u32s([of.f_bsize, of.f_namemax, of.f_frsize].map(narrow))
            .u32s([0; 7])
    }

    /// Gives false, and adds nothing, if it would go over `most` bytes.
    pub fn add_folder_entry(
        &mut self,
        most: usize,
        (node, next, kind): (u64, u64, u32),
        name: &[u8],
    ) -> bool {
        let end = self.0.len() + (24 + name.len()).next_multiple_of(8);
        let Some(length) = u32::try_from(name.len()).ok().filter(|_| end <= most) else { return false };
        *self = std::mem::take(self).u64s([node, next]).u32s([length, kind]);
        self.0.extend(name);
        self.0.resize(end, 0);
        true
    }

    pub fn welcome(self, offered: u32) -> Self {
        const ASYNC_READ: u32 = 1;
        const POSIX_LOCKS: u32 = 1 << 1;
        const BIG_WRITES: u32 = 1 << 5;
        const FLOCK_LOCKS: u32 = 1 << 10;
        const AUTO_INVAL_DATA: u32 = 1 << 12;
        const PARALLEL_DIROPS: u32 = 1 << 18;
        let wanted = ASYNC_READ | POSIX_LOCKS | BIG_WRITES | FLOCK_LOCKS | AUTO_INVAL_DATA | PARALLEL_DIROPS;
        self.u32s([7, 31, MAX_DATA_BYTES, offered & wanted, 0, MAX_DATA_BYTES, 1]).u32s([0; 9])
    }
}

pub fn reply(unique: u64, outcome: Result<Writer>) -> Vec<u8> {
    let (error, body) = outcome.map_or_else(|errno| (-errno.raw_os_error(), Vec::new()), |body| (0, body.0));
    let length = u32::try_from(16 + body.len()).expect("no reply is longer than a read");
    [Writer::default().u32s([length, error.cast_unsigned()]).u64s([unique]).0, body].concat()
}
