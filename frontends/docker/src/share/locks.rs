//! A sandbox's locks on shared files. They are taken on the real files, so they hold against the user's programs and
//! against other containers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::FlockOperation;
use rustix::io::{Errno, Result};

use super::wire::{Reader, Writer};

/// Each takes a descriptor of the daemon's.
const MAX_HOLDERS: usize = 1024;

/// An open file for each node and each owner of locks on it, with the handle that it came by.
#[derive(Debug, Default)]
pub struct Locks(HashMap<(u64, u64), (u64, OwnedFd)>);

#[derive(Clone, Copy, Debug)]
pub struct Lock {
    node: u64,
    pub handle: u64,
    owner: u64,
    start: i64,
    end: i64,
    kind: i32,
    is_flock: bool,
}

impl Lock {
    pub fn read(node: u64, body: &mut Reader) -> Result<Self> {
        let (handle, owner, start, end) =
            (body.u64()?, body.u64()?, body.u64()?.cast_signed(), body.u64()?.cast_signed());
        let (kind, is_flock) = (body.u32()?.cast_signed(), body.skip(4)?.u32()? & 1 != 0);
        (0..=end)
            .contains(&start)
            .then_some(Self { node, handle, owner, start, end, kind, is_flock })
            .ok_or(Errno::INVAL)
    }
}

impl Locks {
    /// `EAGAIN` if another has it.
    pub fn set(&mut self, lock: Lock, open: impl FnOnce() -> Result<OwnedFd>) -> Result<Writer> {
        let file = self.holder(lock, open)?;
        match lock.kind {
            _ if !lock.is_flock => control(file, libc::F_OFD_SETLK, lock).map(drop),
            libc::F_RDLCK => rustix::fs::flock(file, FlockOperation::NonBlockingLockShared),
            libc::F_WRLCK => rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive),
            _ => rustix::fs::flock(file, FlockOperation::Unlock),
        }
        .map(|()| Writer::default())
    }

    /// The lock that is in its way, if any.
    pub fn test(&mut self, lock: Lock, open: impl FnOnce() -> Result<OwnedFd>) -> Result<Writer> {
        let found = control(self.holder(lock, open)?, libc::F_OFD_GETLK, lock)?;
        let end = if found.l_len == 0 { i64::MAX } else { found.l_start + found.l_len - 1 };
        let kind = i32::from(found.l_type).cast_unsigned();
        Ok(Writer::default().u64s([found.l_start, end].map(i64::cast_unsigned)).u32s([kind, 0]))
    }

    pub fn release_owner(&mut self, node: u64, owner: u64) {
        self.0.remove(&(node, owner));
    }

    pub fn release_handle(&mut self, handle: u64) {
        self.0.retain(|_, (own, _)| *own != handle);
    }

    fn holder(&mut self, lock: Lock, open: impl FnOnce() -> Result<OwnedFd>) -> Result<&OwnedFd> {
        let is_full = self.0.len() >= MAX_HOLDERS;
        match self.0.entry((lock.node, lock.owner)) {
            Entry::Occupied(known) => Ok(&known.into_mut().1),
            Entry::Vacant(_) if is_full => Err(Errno::NOLCK),
            Entry::Vacant(place) => Ok(&place.insert((lock.handle, open()?)).1),
        }
    }
}

fn control(file: &OwnedFd, command: libc::c_int, Lock { start, end, kind, .. }: Lock) -> Result<libc::flock> {
    let (l_type, l_len) =
        (kind.try_into().or(Err(Errno::INVAL))?, if end == i64::MAX { 0 } else { end - start + 1 });
    let mut range = libc::flock { l_type, l_whence: 0, l_start: start, l_len, l_pid: 0 };
    // SAFETY: both commands take one `flock`, and the descriptor is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        0 => Ok(range),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
