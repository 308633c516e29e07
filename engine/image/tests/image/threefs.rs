//! A stand-in for 3FS: two FUSE mounts of one folder, which answer as the source of its client does.
//!
//! - The kernel may keep a name and its attributes for 30 s, and a missing name for 5 s.
//! - An open asks no server, and a deleted file still reads.
//! - A list is taken whole, and a rename takes no flags.
//! - Locks do not reach the other mount.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dsec_image::objects::{Folder, ObjectStore};
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::{AtFlags, CWD};

use crate::Fixture;
use crate::kernel::with_private_mounts;

const NAME_TTL: Duration = Duration::from_secs(30);
const MISSING_TTL: Duration = Duration::from_secs(5);

pub fn on_3fs(test: impl FnOnce(&Fixture) + Send) {
    with_private_mounts(|| {
        let (directory, mount_points) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mount = |name| {
            let (point, client) = (mount_points.path().join(name), Client::new(directory.path()));
            fs::create_dir(&point).unwrap();
            let objects: Arc<dyn ObjectStore> = Arc::new(Folder::new(&point.join("store")));
            (fuser::spawn_mount(client, &point, &fuser::Config::default()).unwrap(), objects)
        };
        let [(_here, here), (_there, there)] = ["here", "there"].map(mount);
        fs::create_dir(directory.path().join("store")).unwrap();
        test(&Fixture::on(directory, here, there));
    });
}

/// Shows that the stand-in has the faults that the store must not pass on.
#[test]
fn plain_reads_through_another_mount_are_stale() {
    on_3fs(|fixture| {
        let [here, there] = [&fixture.objects, &fixture.other_objects].map(|objects| objects.locate(""));
        fs::write(here.join("deleted"), "old").unwrap();
        assert!(there.join("deleted").exists() && !there.join("new").exists());
        fs::remove_file(here.join("deleted")).unwrap();
        fs::write(here.join("new"), "").unwrap();
        assert_eq!(fs::read(there.join("deleted")).unwrap(), b"old");
        assert!(!there.join("new").exists());
    });
}

struct Client {
    /// Every file that it has seen stays open, so none loses its data or its number.
    files: Mutex<HashMap<INodeNo, File>>,
    lists: Mutex<HashMap<FileHandle, Vec<OsString>>>,
}

impl Client {
    fn new(server: &Path) -> Self {
        Self {
            files: Mutex::new([(INodeNo::ROOT, File::open(server).unwrap())].into()),
            lists: Mutex::default(),
        }
    }

    fn with<T>(&self, ino: INodeNo, work: impl FnOnce(&File) -> T) -> T {
        work(&self.files.lock().unwrap()[&ino])
    }

    fn path(&self, ino: INodeNo) -> PathBuf {
        self.with(ino, |file| format!("/proc/self/fd/{}", file.as_raw_fd()).into())
    }

    fn find(&self, parent: INodeNo, name: &OsStr) -> io::Result<FileAttr> {
        let path = self.path(parent).join(name);
        let file = File::options().read(true).write(!path.is_dir()).open(path)?;
        let ino = INodeNo(file.metadata()?.ino());
        self.files.lock().unwrap().entry(ino).or_insert(file);
        Ok(self.attributes(ino))
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let file = self.with(ino, File::metadata).unwrap();
        let time = file.modified().unwrap();
        FileAttr {
            ino,
            size: file.len(),
            blocks: file.blocks(),
            atime: time,
            mtime: time,
            ctime: time,
            crtime: UNIX_EPOCH,
            kind: if file.is_dir() { FileType::Directory } else { FileType::RegularFile },
            perm: 0o777,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }

    fn reply_with_entry(&self, made: io::Result<()>, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match made.and_then(|()| self.find(parent, name)) {
            Ok(attributes) => reply.entry(&NAME_TTL, &attributes, Generation(0)),
            Err(error) => reply.error(error.into()),
        }
    }
}

fn answer(outcome: io::Result<()>, reply: ReplyEmpty) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

impl fuser::Filesystem for Client {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.add_capabilities(InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_AUTO_INVAL_DATA).unwrap();
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.find(parent, name) {
            Ok(attributes) => reply.entry(&NAME_TTL, &attributes, Generation(0)),
            Err(_) => reply.entry(
                &MISSING_TTL,
                &FileAttr { ino: INodeNo(0), ..self.attributes(parent) },
                Generation(0),
            ),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&NAME_TTL, &self.attributes(ino));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        size.into_iter().for_each(|size| self.with(ino, |file| file.set_len(size)).unwrap());
        reply.attr(&NAME_TTL, &self.attributes(ino));
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        self.reply_with_entry(fs::create_dir(self.path(parent).join(name)), parent, name, reply);
    }

    fn link(&self, _: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let linked = rustix::fs::linkat(
            CWD,
            self.path(ino),
            CWD,
            self.path(parent).join(name),
            AtFlags::SYMLINK_FOLLOW,
        );
        self.reply_with_entry(linked.map_err(Into::into), parent, name, reply);
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        _: u32,
        _: u32,
        _: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        match File::create(self.path(parent).join(name)).and_then(|_open| self.find(parent, name)) {
            Ok(attributes) => {
                reply.created(&NAME_TTL, &attributes, Generation(0), FileHandle(0), FopenFlags::empty())
            }
            Err(error) => reply.error(error.into()),
        }
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer(fs::remove_file(self.path(parent).join(name)), reply);
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !flags.is_empty() {
            return reply.error(Errno::ENOSYS);
        }
        answer(fs::rename(self.path(parent).join(name), self.path(new_parent).join(new_name)), reply);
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
        let mut bytes = vec![0; size as usize];
        let length = self.with(ino, |file| file.read_at(&mut bytes, offset)).unwrap();
        reply.data(&bytes[..length]);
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
        self.with(ino, |file| file.write_all_at(data, offset)).unwrap();
        reply.written(data.len().try_into().unwrap());
    }

    fn opendir(&self, _: &Request, ino: INodeNo, _: OpenFlags, reply: fuser::ReplyOpen) {
        let names = fs::read_dir(self.path(ino)).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        let mut lists = self.lists.lock().unwrap();
        let handle = FileHandle(lists.len() as u64);
        lists.insert(handle, names);
        reply.opened(handle, FopenFlags::empty());
    }

    fn readdirplus(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        for (next, name) in (1..).zip(&self.lists.lock().unwrap()[&handle]).filter(|(next, _)| *next > offset)
        {
            if self
                .find(ino, name)
                .is_ok_and(|it| reply.add(it.ino, next, name, &NAME_TTL, &it, Generation(0)))
            {
                break;
            }
        }
        reply.ok();
    }
}
