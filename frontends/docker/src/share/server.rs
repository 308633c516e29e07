//! What is done for each of FUSE's requests. All of it blocks.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use dsec_proto::fuse::{MAX_DATA_BYTES, MAX_PENDING, Request, op};
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RawDir, RenameFlags, SeekFrom, Timespec,
    Timestamps,
};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::locks::{Lock, Locks};
use super::owner::{Owner, PERMISSIONS, path_of};
use super::tree::{Found, Tree};
use super::wire::{self, Reader, Writer};

/// Of one mount. Each takes a descriptor of the daemon's.
const MAX_OPEN_FILES: usize = 16_384;

/// A handle says how its file was opened, so that the next daemon can open it again.
const ACCESS_MODE: u32 = 0b11;

#[derive(Debug)]
pub struct Server {
    tree: Tree,
    is_read_only: bool,
    /// By their nodes and handles.
    open: HashMap<u64, HashMap<u64, OwnedFd>>,
    open_count: usize,
    next_handle: u64,
    locks: Locks,
    waiters: Vec<(u64, Lock)>,
    /// The latest to requests that must not be done twice, for when they come again after a lost connection.
    replies: VecDeque<(u64, Vec<u8>)>,
    failure: Option<String>,
}

impl Server {
    pub fn new(root: PathBuf, is_read_only: bool) -> Self {
        // Clear of those of any earlier daemon.
        let next_handle = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() << 30;
        let (open, open_count, locks, waiters, replies, failure) = Default::default();
        Self {
            tree: Tree::new(root),
            is_read_only,
            open,
            open_count,
            next_handle,
            locks,
            waiters,
            replies,
            failure,
        }
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// How a program has been failed in a way that is not the files' doing.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Gives the reply to `request`, unless that has none yet, and those to earlier requests for locks that are now free.
    pub fn answer(&mut self, request: Option<&[u8]>) -> Vec<Vec<u8>> {
        let mut replies: Vec<_> =
            request.and_then(Request::parse).and_then(|it| self.reply_to(&it)).into_iter().collect();
        for (unique, lock) in std::mem::take(&mut self.waiters) {
            match self.locks.set(lock, || Err(Errno::BADF)) {
                Err(Errno::AGAIN) => self.waiters.push((unique, lock)),
                outcome => replies.push(wire::reply(unique, outcome)),
            }
        }
        replies
    }

    fn reply_to(&mut self, request: &Request) -> Option<Vec<u8>> {
        let (&Request { opcode, unique, node, .. }, body) = (request, &mut Reader(request.body));
        match opcode {
            op::FORGET => self.tree.forget(node, body.u64().ok()?),
            op::BATCH_FORGET => {
                body.skip(8).ok()?;
                while let (Ok(node), Ok(lookups)) = (body.u64(), body.u64()) {
                    self.tree.forget(node, lookups);
                }
            }
            op::INTERRUPT => {
                let wanted = body.u64().ok()?;
                self.waiters.remove(self.waiters.iter().position(|(unique, _)| *unique == wanted)?);
                return Some(wire::reply(wanted, Err(Errno::INTR)));
            }
            _ if self.waiters.iter().any(|(own, _)| *own == unique) => {}
            _ if request.is_idempotent() => match self.execute(request, body) {
                Err(Errno::AGAIN) if opcode == op::SETLKW && self.waiters.len() < MAX_PENDING / 2 => {
                    self.waiters.push((unique, Lock::read(node, &mut Reader(request.body)).ok()?));
                }
                outcome => return Some(self.conclude(unique, outcome)),
            },
            _ => {
                if let Some((_, reply)) = self.replies.iter().find(|(own, _)| *own == unique) {
                    return Some(reply.clone());
                }
                let outcome = self.execute(request, body);
                let reply = self.conclude(unique, outcome);
                self.replies.truncate(MAX_PENDING);
                self.replies.push_front((unique, reply.clone()));
                return Some(reply);
            }
        }
        None
    }

    fn conclude(&mut self, unique: u64, outcome: Result<Writer>) -> Vec<u8> {
        if let Err(errno @ (Errno::NFILE | Errno::NOMEM | Errno::IO)) = outcome {
            self.failure = Some(format!("the machine of `dsec docker` gave the error: {errno}"));
        }
        wire::reply(unique, outcome)
    }

    fn execute(&mut self, request: &Request, body: &mut Reader) -> Result<Writer> {
        let (&Request { opcode, node, .. }, out) = (request, Writer::default());
        let changes = matches!(opcode, op::SETATTR | op::WRITE | op::FALLOCATE) || !request.is_idempotent();
        if changes && self.is_read_only {
            return Err(Errno::ROFS);
        }
        let outcome = match opcode {
            op::INIT => {
                self.tree.note_start();
                Ok(out.welcome(body.skip(12)?.u32()?))
            }
            op::LOOKUP => {
                let (folder, name) = (self.tree.find(node)?, body.name()?);
                self.entry(node, name, &Found::at(&folder.file, name)?)
            }
            op::GETATTR => self.attributes(node),
            op::SETATTR => self.set_attributes(node, body).and_then(|()| self.attributes(node)),
            op::READLINK => Ok(Writer(fs::readlinkat(&self.find(node)?.file, "", Vec::new())?.into_bytes())),
            op::STATFS => Ok(out.statistics(&fs::fstatvfs(&self.find(node)?.file)?)),
            op::SYMLINK | op::MKNOD | op::MKDIR | op::CREATE => self.make(request, body),
            op::LINK => {
                let (source, folder, name) = (self.find(body.u64()?)?, self.tree.find(node)?, body.name()?);
                fs::linkat(CWD, path_of(&source.file), &folder.file, name, AtFlags::SYMLINK_FOLLOW)?;
                self.entry(node, name, &Found::at(&folder.file, name)?)
            }
            op::UNLINK => {
                fs::unlinkat(&self.tree.find(node)?.file, body.name()?, AtFlags::empty()).map(|()| out)
            }
            op::RMDIR => {
                fs::unlinkat(&self.tree.find(node)?.file, body.name()?, AtFlags::REMOVEDIR).map(|()| out)
            }
            op::RENAME | op::RENAME2 => self.rename(request, body).map(|()| out),
            op::OPEN | op::OPENDIR => {
                let (found, access) = (self.find(node)?, body.u32()? & ACCESS_MODE);
                let file = self.reopen(&found, access)?;
                Ok(out.handle(self.hold(node, access, file)))
            }
            op::RELEASE | op::RELEASEDIR => {
                self.release(node, body.u64()?);
                Ok(out)
            }
            op::FLUSH => {
                self.locks.release_owner(node, body.skip(16)?.u64()?);
                Ok(out)
            }
            op::GETLK | op::SETLK | op::SETLKW => {
                let (lock, found) = (Lock::read(node, body)?, self.find(node)?);
                let is_read_only = self.is_read_only;
                let open = || reopen(&found, 2, is_read_only).or_else(|_| reopen(&found, 0, true));
                if opcode == op::GETLK { self.locks.test(lock, open) } else { self.locks.set(lock, open) }
            }
            op::READDIR => self.list(node, body),
            op::READ | op::WRITE | op::FSYNC | op::FSYNCDIR | op::FALLOCATE => {
                transfer(opcode, self.file(node, body.u64()?)?, body)
            }
            _ => Err(Errno::NOSYS),
        };
        // Below the mount's own limit, this is the daemon's shortage and not the program's.
        outcome.map_err(|errno| {
            if errno == Errno::MFILE && self.open_count < MAX_OPEN_FILES { Errno::NFILE } else { errno }
        })
    }

    /// One that has no name any more may still be open.
    fn find(&mut self, node: u64) -> Result<Found> {
        self.tree.find(node).or_else(|errno| {
            let open = self.open.get(&node).and_then(|handles| handles.values().next()).ok_or(errno)?;
            Found::new(rustix::io::fcntl_dupfd_cloexec(open, 0)?)
        })
    }

    fn entry(&mut self, parent: u64, name: &OsStr, Found { file, stat }: &Found) -> Result<Writer> {
        Ok(Writer::default().entry(self.tree.remember(parent, name, stat)?, stat, Owner::of(file, stat)))
    }

    fn attributes(&mut self, node: u64) -> Result<Writer> {
        let Found { file, stat } = self.find(node)?;
        Ok(Writer::default().u64s([0, 0]).attributes(
            self.tree.number_of(&stat),
            &stat,
            Owner::of(file, &stat),
        ))
    }

    fn set_attributes(&mut self, node: u64, body: &mut Reader) -> Result<()> {
        let (valid, size) = (body.u32()?, body.skip(12)?.u64()?);
        let (seconds, nanoseconds) =
            ([body.skip(8)?.u64()?, body.u64()?], [body.skip(8)?.u32()?, body.u32()?]);
        let (mode, uid, gid) = (body.skip(4)?.u32()?, body.skip(4)?.u32()?, body.u32()?);
        let [has_mode, has_uid, has_gid, has_size] = [0, 1, 2, 3].map(|bit| valid & 1 << bit != 0);
        let found = self.find(node)?;
        if has_mode || has_uid || has_gid {
            let old = Owner::of(&found.file, &found.stat);
            let mode = if has_mode { old.mode & !PERMISSIONS | mode & PERMISSIONS } else { old.mode };
            let new = Owner {
                mode,
                uid: if has_uid { uid } else { old.uid },
                gid: if has_gid { gid } else { old.gid },
            };
            if new != old {
                new.give(&found.file, &found.stat)?;
            }
        }
        if has_size {
            fs::ftruncate(self.reopen(&found, 1)?, size)?;
        }
        // Each of the two times has a bit that says to set it, and three further on one that says to now.
        let time = |index: usize| match valid >> (4 + index) & 0b1001 {
            0 => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
            1 => Timespec { tv_sec: seconds[index].cast_signed(), tv_nsec: nanoseconds[index].into() },
            _ => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        };
        if valid & 0b11_0000 != 0 {
            let times = Timestamps { last_access: time(0), last_modification: time(1) };
            fs::utimensat(CWD, path_of(&found.file), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    fn make(&mut self, request: &Request, body: &mut Reader) -> Result<Writer> {
        let (parent, private) = (self.tree.find(request.node)?, Mode::from_raw_mode(0o600));
        let (folder, mut opened) = (&parent.file, None);
        let (name, mode) = match request.opcode {
            op::SYMLINK => {
                let name = body.name()?;
                fs::symlinkat(body.text()?, folder, name).map(|()| (name, 0o777))?
            }
            op::MKDIR => {
                let (mode, name) = (body.u32()?, body.skip(4)?.name()?);
                fs::mkdirat(folder, name, Mode::RWXU).map(|()| (name, mode))?
            }
            op::MKNOD => {
                let (mode, name) = (body.u32()?, body.skip(12)?.name()?);
                let kind = Some(FileType::from_raw_mode(mode))
                    .filter(|it| it.is_file() || it.is_fifo() || it.is_socket());
                fs::mknodat(folder, name, kind.ok_or(Errno::PERM)?, private, 0).map(|()| (name, mode))?
            }
            _ => {
                let (flags, mode, name) = (body.u32()?, body.u32()?, body.skip(8)?.name()?);
                self.check_room()?;
                let may_exist = !OFlags::from_bits_retain(flags).contains(OFlags::EXCL);
                match fs::openat(
                    folder,
                    name,
                    OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC,
                    private,
                ) {
                    // The user has made it since the kernel looked.
                    Err(Errno::EXIST) if may_exist => return Err(Errno::STALE),
                    file => opened = Some((flags & ACCESS_MODE, file?)),
                }
                (name, mode)
            }
        };
        let (Found { file, stat }, above) = (Found::at(folder, name)?, Owner::of(folder, &parent.stat));
        let (kind, shares_group) = (u32::from(stat.stx_mode) & !PERMISSIONS, above.mode & libc::S_ISGID);
        let mode = kind | mode & PERMISSIONS | if kind == libc::S_IFDIR { shares_group } else { 0 };
        // On a file system with no extended attributes, it stays the user's.
        let _ =
            Owner { uid: request.uid, gid: if shares_group == 0 { request.gid } else { above.gid }, mode }
                .give(&file, &stat);
        let entry = self.entry(request.node, name, &Found::new(file)?)?;
        Ok(match opened {
            Some((access, file)) => entry.handle(self.hold(self.tree.number_of(&stat), access, file)),
            None => entry,
        })
    }

    fn rename(&mut self, request: &Request, body: &mut Reader) -> Result<()> {
        let (new_parent, mut flags) = (body.u64()?, RenameFlags::empty());
        if request.opcode == op::RENAME2 {
            flags = RenameFlags::from_bits_retain(body.u32()?);
            body.skip(4)?;
        }
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (from, to) = (self.tree.find(request.node)?.file, self.tree.find(new_parent)?.file);
        let (old_name, new_name) = (body.name()?, body.name()?);
        fs::renameat_with(&from, old_name, &to, new_name, flags)?;
        for (parent, folder, name) in [(request.node, from, old_name), (new_parent, to, new_name)] {
            Found::at(folder, name)
                .into_iter()
                .for_each(|found| self.tree.note_move(parent, name, &found.stat));
        }
        Ok(())
    }

    fn list(&mut self, node: u64, body: &mut Reader) -> Result<Writer> {
        let (handle, offset, most) = (body.u64()?, body.u64()?, body.u32()?.min(MAX_DATA_BYTES) as usize);
        self.file(node, handle)?;
        let (folder, mut buffer) = (&self.open[&node][&handle], vec![MaybeUninit::uninit(); most.max(1024)]);
        fs::seek(folder, SeekFrom::Start(offset))?;
        let (device, mut entries, mut out) =
            (fs::fstat(folder)?.st_dev, RawDir::new(folder, &mut buffer), Writer::default());
        while let Some(entry) = entries.next().transpose()? {
            let kind = Some(entry.file_type())
                .filter(|kind| *kind != FileType::Unknown)
                .map_or(0, FileType::as_raw_mode);
            let facts = (self.tree.number(device, entry.ino()), entry.next_entry_cookie(), kind >> 12);
            if !out.add_folder_entry(most, facts, entry.file_name().to_bytes()) {
                break;
            }
        }
        Ok(out)
    }

    /// A handle of an earlier daemon is opened again.
    fn file(&mut self, node: u64, handle: u64) -> Result<&OwnedFd> {
        if !self.open.get(&node).is_some_and(|handles| handles.contains_key(&handle)) {
            let access = u32::try_from(handle & u64::from(ACCESS_MODE)).unwrap_or_default();
            let file = self.find(node).and_then(|found| self.reopen(&found, access));
            if file.is_err() && !self.tree.is_from_start() {
                self.failure = Some("a file that was open did not outlast a restart of `dsec docker`".into());
            }
            self.open.entry(node).or_default().insert(handle, file?);
            self.open_count += 1;
        }
        Ok(&self.open[&node][&handle])
    }

    fn hold(&mut self, node: u64, access: u32, file: OwnedFd) -> u64 {
        self.next_handle += u64::from(ACCESS_MODE) + 1;
        self.open.entry(node).or_default().insert(self.next_handle | u64::from(access), file);
        self.open_count += 1;
        self.next_handle | u64::from(access)
    }

    fn release(&mut self, node: u64, handle: u64) {
        self.locks.release_handle(handle);
        if let Some(handles) = self.open.get_mut(&node) {
            self.open_count -= usize::from(handles.remove(&handle).is_some());
            if handles.is_empty() {
                self.open.remove(&node);
            }
        }
    }

    fn reopen(&self, found: &Found, access: u32) -> Result<OwnedFd> {
        self.check_room().and_then(|()| reopen(found, access, self.is_read_only))
    }

    fn check_room(&self) -> Result<()> {
        if self.open_count < MAX_OPEN_FILES { Ok(()) } else { Err(Errno::MFILE) }
    }
}

/// No device or pipe of this machine is ever opened.
fn reopen(found: &Found, access: u32, is_read_only: bool) -> Result<OwnedFd> {
    match FileType::from_raw_mode(found.stat.stx_mode.into()) {
        _ if access != 0 && is_read_only => Err(Errno::ROFS),
        FileType::RegularFile | FileType::Directory => {
            fs::open(path_of(&found.file), OFlags::from_bits_retain(access) | OFlags::CLOEXEC, Mode::empty())
        }
        _ => Err(Errno::ACCESS),
    }
}

fn transfer(opcode: u32, file: &OwnedFd, body: &mut Reader) -> Result<Writer> {
    const FROM_A_MAPPING: u32 = 1;
    let out = Writer::default();
    match opcode {
        op::READ => {
            let (offset, mut filled) = (body.u64()?, 0);
            let mut data = vec![0; body.u32()?.min(MAX_DATA_BYTES) as usize];
            // The kernel takes a short read for the end of the file.
            while let more @ 1.. =
                rustix::io::pread(file, &mut data[filled..], offset.saturating_add(filled as u64))?
            {
                filled += more;
            }
            data.truncate(filled);
            Ok(Writer(data))
        }
        op::WRITE => {
            let (offset, length, origin, flags) =
                (body.u64()?, body.u32()?, body.u32()?, body.skip(8)?.u32()?);
            // Only this machine knows where the end is.
            let appends =
                OFlags::from_bits_retain(flags).contains(OFlags::APPEND) && origin & FROM_A_MAPPING == 0;
            let how = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
            let written = rustix::io::pwritev2(
                file,
                &[IoSlice::new(body.skip(4)?.bytes(length as usize)?)],
                offset,
                how,
            )?;
            Ok(out.u32s([written.try_into().unwrap_or(length), 0]))
        }
        op::FALLOCATE => {
            let (offset, length, mode) =
                (body.u64()?, body.u64()?, FallocateFlags::from_bits_retain(body.u32()?));
            fs::fallocate(file, mode, offset, length).map(|()| out)
        }
        _ => fs::fsync(file).map(|()| out),
    }
}
