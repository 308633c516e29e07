//! What QEMU opens, as a FUSE file system that is mounted nowhere.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use dsec_linux::mount::{Filesystem, INERT, Mount};
use dsec_linux::{Context, Result};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags, ReplyAttr,
    ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, Session, SessionACL, WriteFlags,
};

use super::drive::Drive;
use crate::console;
use crate::window::Place;

/// Each has the inode number after the one before it.
const NAMES: [&str; 4] = ["disk", "window", "kernel", "initramfs"];
const DISK: u64 = 2;
const WINDOW: u64 = 3;
const KERNEL: u64 = 4;

const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// So that the disk does not wait behind a layer that waits for the store.
const THREADS: usize = 4;

pub struct Files {
    pub disk: Drive,
    pub layers: Vec<(Place, File)>,
    pub window_bytes: u64,
    /// The kernel and its initramfs.
    pub boot: Option<(File, Vec<u8>)>,
}

impl Files {
    /// Nothing is served until the second is called, which is for a thread of its own.
    pub fn mount(self) -> Result<(Mount, impl FnOnce() + Send)> {
        let (fuse, device) = Filesystem::fuse()?;
        let mount = fuse.mount(INERT)?;
        let mut config = fuser::Config::default();
        config.n_threads = Some(THREADS);
        let session = Session::from_fd(self, device.into(), SessionACL::All, config).step("start FUSE")?;
        Ok((mount, || drop(session.run())))
    }

    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        let size = match ino.0 {
            1 => 0,
            DISK => self.disk.size_bytes,
            WINDOW => self.window_bytes,
            KERNEL => self.boot.as_ref()?.0.metadata().ok()?.len(),
            _ => self.boot.as_ref()?.1.len() as u64,
        };
        let kind = if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile };
        let (atime, mtime, ctime, crtime) = (UNIX_EPOCH, UNIX_EPOCH, UNIX_EPOCH, UNIX_EPOCH);
        let (blocks, nlink, uid, gid, rdev, flags) = (size / 512, 1, 0, 0, 0, 0);
        #[rustfmt::skip]
        let attributes = FileAttr {
            ino, size, kind, perm: 0o777, blksize: 4096, atime, mtime, ctime, crtime, blocks, nlink, uid, gid, rdev, flags,
        };
        Some(attributes)
    }

    fn read_window(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        for (place, file) in &self.layers {
            let (from, to) = (offset.max(place.offset), end.min(place.offset + place.bytes));
            if from < to {
                let index = |at| usize::try_from(at - offset).expect("it is within the buffer");
                file.read_exact_at(&mut buffer[index(from)..index(to)], from - place.offset)?;
            }
        }
        Ok(())
    }
}

/// A failure of the host's ends the VM, so that the guest cannot take it for a result of its own.
impl fuser::Filesystem for Files {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let number = (DISK..).zip(NAMES).find(|(_, known)| name == *known);
        match number.and_then(|(number, _)| self.attributes(INodeNo(number))) {
            Some(attributes) => reply.entry(&FOR_EVER, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(ino) {
            Some(attributes) => reply.attr(&FOR_EVER, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // The files beneath the disk are cached already.
        reply.opened(
            FileHandle(0),
            if ino.0 == DISK { FopenFlags::FOPEN_DIRECT_IO } else { FopenFlags::empty() },
        );
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let left = self.attributes(ino).map_or(0, |file| file.size.saturating_sub(offset));
        let mut buffer = vec![0; size.min(left.try_into().unwrap_or(u32::MAX)) as usize];
        match (ino.0, &self.boot) {
            _ if buffer.is_empty() => {}
            (DISK, _) => self.disk.read(&mut buffer, offset),
            (KERNEL, Some((kernel, _))) => {
                kernel.read_exact_at(&mut buffer, offset).unwrap_or_else(|error| console::end(error));
            }
            (WINDOW, _) | (_, None) => {
                self.read_window(&mut buffer, offset).unwrap_or_else(|_| console::end(console::UNREADABLE));
            }
            (_, Some((_, initramfs))) => {
                buffer = initramfs
                    .iter()
                    .skip(offset.try_into().unwrap_or(usize::MAX))
                    .take(buffer.len())
                    .copied()
                    .collect();
            }
        }
        reply.data(&buffer);
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        if ino.0 != DISK {
            return reply.error(Errno::EROFS);
        }
        match self.disk.write(data, offset) {
            Ok(()) => reply.written(data.len().try_into().expect("a request is small")),
            Err(errno) => reply.error(Errno::from_i32(errno.raw_os_error())),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        if ino.0 != DISK || mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return reply.error(Errno::EINVAL);
        }
        match self.disk.discard(offset, bytes) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(Errno::from_i32(errno.raw_os_error())),
        }
    }
}
