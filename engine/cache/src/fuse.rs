//! Open layers as files. The kernel mounts EROFS on them.
//!
//! The process that serves these must never wait for one of them: killed meanwhile, it could not die,
//! for its connection closes only with its last thread. So it is the engine that mounts and unmounts layers.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use dsec_linux::mount::{Filesystem, INERT};
use dsec_linux::{Context, Result};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, Request, RequestId,
    Session, SessionACL,
};

use crate::cache::Cache;

/// They wait for the cache's disk at worst.
const THREADS: usize = 4;
/// EROFS reads ahead by itself. Where it reads through this file's page cache, the two add up.
const READ_AHEAD_BYTES: u32 = 32 << 10;
const FOR_EVER: Duration = Duration::from_hours(24 * 365);

/// Mounts them, and serves them until the process ends. That fails every read, so nothing waits for a server that has
/// gone.
pub fn serve(cache: Arc<Cache>, mount_point: &Path) -> Result<()> {
    // Reads come in the name of sandboxes' users. The folder above keeps everybody else out.
    let (fuse, device) = Filesystem::fuse()?;
    fuse.flag("ro")?.mount(INERT)?.attach(mount_point)?;

    let mut config = fuser::Config::default();
    config.n_threads = Some(THREADS);
    let session =
        Session::from_fd(Files(cache), device.into(), SessionACL::All, config).step("start FUSE")?;
    std::thread::Builder::new().name("fuse".into()).spawn(|| session.run()).map(drop).step("start FUSE")
}

struct Files(Arc<Cache>);

impl Files {
    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = match ino {
            INodeNo::ROOT => (FileType::Directory, 0o500, 0),
            INodeNo(number) => (FileType::RegularFile, 0o400, self.0.numbered(number)?.size_bytes),
        };
        Some(FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }
}

impl fuser::Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // A reader then waits for a page, where it can be killed, and not for our answer, where it cannot.
        config.add_capabilities(InitFlags::FUSE_ASYNC_DIO).map_err(|_| io::ErrorKind::Unsupported)?;
        // Past these limits the kernel holds requests back, and hits would wait behind stalled misses.
        let _ = config.set_max_background(u16::MAX);
        let _ = config.set_congestion_threshold(u16::MAX);
        let _ = config.set_max_readahead(READ_AHEAD_BYTES);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let number =
            name.to_str().and_then(|name| name.parse().ok()).filter(|number| *number > INodeNo::ROOT.0);
        match number.and_then(|number| self.attributes(INodeNo(number))) {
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

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        // Or each microVM that starts would drop the pages that the others have mapped.
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.0.numbered(ino.0) {
            Some(layer) => layer.read(offset, size, request.pid(), reply),
            None => reply.error(Errno::EIO),
        }
    }

    // The defaults of these two give the same answer, and log a warning.

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn interrupt(&self, _: &Request, _: RequestId) -> Result<(), Errno> {
        Err(Errno::ENOSYS)
    }
}
