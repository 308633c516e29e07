//! The entries of an untrusted tree, parents first and in sorted order.
//!
//! Each step is one name in a directory that is already open. No link is followed, and only directories
//! and regular files are opened.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use super::entry::{Entry, Kind};
use super::increment::{Earlier, Since};
use super::xattrs::{self, OPAQUE, ORIGIN, REDIRECT};
use super::{Limit, Selection, extents};
use crate::rootfs;

#[derive(Debug)]
pub struct Walk {
    root: OwnedFd,
    /// The next is last.
    pending: Vec<Step>,
    /// For each file with several names, by device and inode, the name that carried its content.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    entries: u64,
    name_bytes: u64,
    file_bytes: u64,
    max_file_bytes: u64,
    is_increment: bool,
}

#[derive(Debug)]
enum Step {
    Selected(Vec<String>),
    Child {
        parent: Rc<Directory>,
        name: Vec<u8>,
    },
    /// A path that only the earlier snapshot has.
    Removed(Vec<u8>),
}

#[derive(Debug)]
struct Directory {
    handle: OwnedFd,
    /// Empty, or with a slash at its end.
    path: Vec<u8>,
    /// Whether the layers below can show through it.
    merged: bool,
    /// In an increment, if the earlier snapshot has this very folder.
    earlier: Option<Earlier>,
}

impl Walk {
    /// All that is in an overlay's upper folder and differs from `earlier`. `None` if both are empty.
    pub fn changes(
        upper: OwnedFd,
        earlier: Option<Earlier>,
        max_file_bytes: u64,
    ) -> io::Result<Option<Self>> {
        let mut walk = Self::new(upper.try_clone()?, Vec::new(), max_file_bytes);
        walk.is_increment = earlier.is_some();
        let root = Rc::new(Directory { handle: upper, path: Vec::new(), merged: true, earlier });
        if walk.list(&root)? == 0 {
            return Ok(None);
        }
        walk.pending.push(Step::Child { parent: root, name: b".".into() });
        Ok(Some(walk))
    }

    /// The selected paths of a merged tree, each of which replaces what another tree has there.
    pub fn view(root: OwnedFd, selection: Selection, max_file_bytes: u64) -> Self {
        Self::new(root, selection.0.into_iter().rev().map(Step::Selected).collect(), max_file_bytes)
    }

    fn new(root: OwnedFd, pending: Vec<Step>, max_file_bytes: u64) -> Self {
        let first_names = HashMap::new();
        Self {
            root,
            pending,
            first_names,
            entries: 0,
            name_bytes: 0,
            file_bytes: 0,
            max_file_bytes,
            is_increment: false,
        }
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        while let Some(step) = self.pending.pop() {
            let (path, entry) = match step {
                Step::Selected(names) => (names.join("/").into(), self.visit_selected(&names).map(Some)),
                Step::Removed(path) => return Ok(Some(Entry::whiteout(path))),
                Step::Child { parent, name } => {
                    ([parent.path.as_slice(), &name].concat(), self.visit(&parent, &name))
                }
            };
            let name_path = |error: io::Error| {
                io::Error::new(error.kind(), format!("/{:.256}: {error}", String::from_utf8_lossy(&path)))
            };
            if let Some(entry) = entry.map_err(name_path)? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    fn visit_selected(&mut self, names: &[String]) -> io::Result<Entry> {
        let missing = || Entry::whiteout(names.join("/").into());
        let (name, parents) = names.split_last().expect("the root cannot be selected");
        let path: String = parents.iter().flat_map(|name| [name, "/"]).collect();
        let handle = match open(self.root.as_fd(), format!("./{path}").as_bytes(), OFlags::DIRECTORY) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(missing()),
            // To follow it would let the sandbox choose what the layer replaces, such as a grader's tests.
            Err(Errno::LOOP) => return Err(refusal("a folder on the way to it is a symbolic link")),
            opened => opened?,
        };
        let entry = match self
            .visit(&Directory { handle, path: path.into(), merged: false, earlier: None }, name.as_bytes())
        {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            visited => visited?,
        };
        let mut entry = entry.unwrap_or_else(missing);
        if matches!(entry.kind, Kind::Directory) {
            entry.xattrs.insert(OPAQUE.into(), b"y".into());
        }
        Ok(entry)
    }

    fn visit(&mut self, parent: &Directory, name: &[u8]) -> io::Result<Option<Entry>> {
        let (at, path) = (parent.handle.as_fd(), [&parent.path, name].concat());
        check(Limit::PathBytes, path.len() as u64 + 1)?;
        check(Limit::Depth, path.split(|&byte| byte == b'/').count() as u64)?;
        let status = rustix::fs::statat(at, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let file_type = FileType::from_raw_mode(status.st_mode);
        let since = parent.earlier.as_ref().map_or(Ok(Since::Added), |earlier| earlier.compare(at, name))?;
        let hides = parent.merged || matches!(since, Since::Replaced);
        match file_type {
            _ if matches!(since, Since::Unchanged) => return Ok(None),
            // Overlayfs makes its whiteouts hard links of each other, which a layer need not know.
            FileType::CharacterDevice if status.st_rdev == 0 => return Ok(Some(Entry::whiteout(path))),
            // A socket is nothing without its process, but what it replaced must stay hidden.
            FileType::Socket | FileType::Unknown => return Ok(hides.then(|| Entry::whiteout(path))),
            _ => {}
        }

        let mut xattrs = xattrs::read(at, name)?;
        let kind = match file_type {
            FileType::Directory if name == b"." => Kind::Directory,
            FileType::Directory => {
                let (handle, path) = (open(at, name, OFlags::DIRECTORY)?, [&path, &b"/"[..]].concat());
                let (merged, earlier) = (xattrs.contains_key(ORIGIN), self.stack_on(since, &mut xattrs)?);
                self.list(&Rc::new(Directory { handle, path, merged, earlier }))?;
                Kind::Directory
            }
            _ if let Some(first) = self.earlier_name(&status, &path)? => Kind::HardLink(first),
            FileType::Symlink => Kind::Symlink(rustix::fs::readlinkat(at, name, Vec::new())?.into_bytes()),
            FileType::CharacterDevice => Kind::CharDevice(status.st_rdev),
            FileType::BlockDevice => Kind::BlockDevice(status.st_rdev),
            FileType::Fifo => Kind::Fifo,
            _ => {
                let size_bytes = status.st_size.cast_unsigned();
                let content = open(at, name, OFlags::empty())?.into();
                let extents = extents::of(&content, size_bytes)?;
                self.count_data(extents::stored_bytes(&extents, size_bytes))?;
                Kind::File { content, size_bytes, extents }
            }
        };
        xattrs::make_portable(&mut xattrs);
        Ok(Some(Entry { path, kind, attributes: (&status).into(), xattrs }))
    }

    /// Makes a folder's `xattrs` right for a layer that goes over the earlier snapshot's. Gives the folder as it was
    /// then.
    fn stack_on(&self, since: Since, xattrs: &mut xattrs::Xattrs) -> io::Result<Option<Earlier>> {
        let shows_image = xattrs.contains_key(ORIGIN) && !xattrs.contains_key(OPAQUE);
        match since {
            // The earlier layer says already what shows through.
            Since::SameFolder(earlier) => {
                xattrs.retain(|name, _| name != OPAQUE && name != REDIRECT);
                return Ok(Some(earlier));
            }
            // That layer may hide the folder of the image that this one shows.
            _ if self.is_increment && xattrs.contains_key(REDIRECT) => {
                return Err(io::ErrorKind::Unsupported.into());
            }
            Since::Replaced if shows_image => return Err(io::ErrorKind::Unsupported.into()),
            Since::Replaced => _ = xattrs.insert(OPAQUE.into(), b"y".into()),
            Since::Added | Since::Unchanged => {}
        }
        Ok(None)
    }

    /// Makes the directory's children the next steps, and counts them.
    fn list(&mut self, directory: &Rc<Directory>) -> io::Result<usize> {
        let (names, before) = (self.names(&directory.handle, &directory.path)?, self.pending.len());
        if let Some(earlier) = &directory.earlier {
            let removed = self.names(&earlier.handle, &directory.path)?.into_iter();
            let removed = removed.filter(|name| names.binary_search(name).is_err());
            self.pending.extend(removed.map(|name| Step::Removed([&directory.path[..], &name].concat())));
        }
        self.pending
            .extend(names.into_iter().rev().map(|name| Step::Child { parent: directory.clone(), name }));
        Ok(self.pending.len() - before)
    }

    /// In order.
    fn names(&mut self, directory: &OwnedFd, path: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        for child in Dir::read_from(directory)? {
            let name = child?.file_name().to_bytes().to_vec();
            if name != b"." && name != b".." && !rootfs::is_provided(&[path, &name].concat()) {
                self.entries += 1;
                check(Limit::Entries, self.entries)?;
                self.count_name(&name)?;
                names.push(name);
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    fn earlier_name(&mut self, status: &Stat, path: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let file = (status.st_dev, status.st_ino);
        let first = self.first_names.get(&file).cloned();
        if first.is_none() && status.st_nlink > 1 {
            self.count_name(path)?;
            self.first_names.insert(file, path.into());
        }
        Ok(first)
    }

    fn count_name(&mut self, name: &[u8]) -> io::Result<()> {
        self.name_bytes += name.len() as u64;
        check(Limit::MetadataBytes, self.name_bytes)
    }

    /// Files that share their blocks can hold far more than the disk does.
    fn count_data(&mut self, size_bytes: u64) -> io::Result<()> {
        self.file_bytes = self.file_bytes.saturating_add(size_bytes);
        if self.file_bytes > self.max_file_bytes {
            let limit_mib = self.max_file_bytes >> 20;
            return Err(refusal(format_args!("over the limit of {limit_mib} MiB of data in files")));
        }
        Ok(())
    }
}

pub fn open(directory: BorrowedFd, path: &[u8], flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    rustix::fs::openat2(directory, path, flags | OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), confined)
}

fn check(limit: Limit, value: u64) -> io::Result<()> {
    if value > limit.max() { Err(refusal(format_args!("over the limit of {limit}"))) } else { Ok(()) }
}

fn refusal(why: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.to_string())
}
