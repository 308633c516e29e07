//! Open layers as files. The kernel mounts EROFS on them.
//!
//! The process that serves these must never wait for one of them: killed meanwhile, it could not die,
//! for its connection closes only with its last thread. So it is the engine that mounts and unmounts layers.

use std::ffi::OsStr;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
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
use rustix::io::DupFlags;

use crate::cache::Cache;

/// The library starts them all at once. They wait for the cache's disk at worst.
const CORES_PER_THREAD: usize = 4;
const MIN_THREADS: usize = 4;
const MAX_THREADS: usize = 32;
/// EROFS reads ahead by itself. Where it reads through this file's page cache, the two add up.
const READ_AHEAD_BYTES: u32 = 32 << 10;
const FOR_EVER: Duration = Duration::from_hours(24 * 365);

/// The kernel's first request, as its `fuse.h` lays that out: a header, and the protocol's version with its flags.
const INIT: [u32; 14] = [56, 26, 1, 0, 0, 0, 0, 0, 0, 0, 7, 31, READ_AHEAD_BYTES, 1 << 15];
/// Has the kernel send again each request that has had no answer.
const RESEND: [u32; 4] = [16, 7, 0, 0];

/// The connection to the kernel. The process serves it until it ends, which fails every read, so nothing waits for a
/// server that has gone.
#[derive(Debug)]
pub struct Connection(OwnedFd);

impl Connection {
    pub fn mount(cache: Arc<Cache>, mount_point: &Path) -> Result<Self> {
        // Reads come in the name of sandboxes' users. The folder above keeps everybody else out.
        let (fuse, device) = Filesystem::fuse()?;
        fuse.flag("ro")?.mount(INERT)?.attach(mount_point)?;
        let start = || run(session(cache, device.try_clone()?.into())?);
        start().map(|()| Self(device.into())).step("start FUSE")
    }

    /// Takes over from the last build of this process.
    pub fn resume(cache: Arc<Cache>, device: OwnedFd) -> io::Result<Self> {
        // The library begins with a greeting that the kernel sends only once, so it gets that from a socket.
        let (kernel, library) = UnixDatagram::pair()?;
        kernel.send(INIT.map(u32::to_ne_bytes).as_flattened())?;
        let session = session(cache, library.into())?;
        // SAFETY: the session's descriptor stays open and its own, and only comes to stand for another file.
        let mut number = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(session.as_fd().as_raw_fd()) });
        rustix::io::dup3(&device, &mut number, DupFlags::CLOEXEC)?;
        let connection = Self(device);
        connection.notify(RESEND).and_then(|()| run(session)).map(|()| connection)
    }

    /// Whether a next build could get the requests that this one has taken. Linux 6.8 cannot send them again.
    pub fn is_resumable(&self) -> bool {
        // The answer to a request that is sent twice is that to the second, and the first is dropped.
        self.notify(RESEND).is_ok()
    }

    fn notify(&self, notice: [u32; 4]) -> io::Result<()> {
        Ok(rustix::io::write(&self.0, notice.map(u32::to_ne_bytes).as_flattened()).map(drop)?)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn session(cache: Arc<Cache>, device: OwnedFd) -> io::Result<Session<Files>> {
    let mut config = fuser::Config::default();
    config.n_threads = Some((crate::cores() / CORES_PER_THREAD).clamp(MIN_THREADS, MAX_THREADS));
    Session::from_fd(Files(cache), device, SessionACL::All, config)
}

fn run(session: Session<Files>) -> io::Result<()> {
    std::thread::Builder::new().name("fuse".into()).spawn(|| session.run()).map(drop)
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
