//! The files that a sandbox knows, by their numbers.
//!
//! A node's number is its inode's, so the kernel's numbers still hold for the next daemon, which finds them by a walk.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use walkdir::WalkDir;

const ROOT: u64 = 1;

/// A path has at most 4,096 bytes, and so half as many parts.
const MAX_DEPTH: usize = 2048;

/// That one mount knows at a time.
const MAX_NODES: usize = 4_000_000;

/// A file, opened for its name alone.
#[derive(Debug)]
pub struct Found {
    pub file: OwnedFd,
    pub stat: Statx,
}

#[derive(Debug)]
pub struct Tree {
    root: PathBuf,
    device: u64,
    nodes: HashMap<u64, Node>,
    /// It has seen the mount begin, and so knows how often the kernel has looked each node up.
    is_from_start: bool,
    has_walked: bool,
}

#[derive(Debug)]
struct Node {
    parent: u64,
    name: OsString,
    lookups: u64,
}

impl Found {
    pub fn new(file: OwnedFd) -> Result<Self> {
        Ok(Self {
            stat: fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?,
            file,
        })
    }

    /// No link on the way is followed, and nor is one at the end.
    pub fn at(folder: impl AsFd, path: impl AsRef<Path>) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(fs::openat2(folder, path.as_ref(), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
    }
}

impl Tree {
    pub fn new(root: PathBuf) -> Self {
        let device = root.symlink_metadata().map_or(0, |root| root.dev());
        Self { root, device, nodes: HashMap::new(), is_from_start: false, has_walked: false }
    }

    pub fn note_start(&mut self) {
        self.is_from_start = true;
    }

    pub fn is_from_start(&self) -> bool {
        self.is_from_start
    }

    /// `ESTALE` has the kernel look its path up again.
    pub fn find(&mut self, node: u64) -> Result<Found> {
        if node != ROOT && !self.nodes.contains_key(&node) && !self.is_from_start && !self.has_walked {
            self.walk();
        }
        match Found::at(CWD, self.path(node).ok_or(Errno::STALE)?) {
            Ok(found) if node == ROOT || self.number_of(&found.stat) == node => Ok(found),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Errno::STALE),
            failed => failed,
        }
    }

    /// The kernel is about to be told of it.
    pub fn remember(&mut self, parent: u64, name: &OsStr, stat: &Statx) -> Result<u64> {
        let number = self.number_of(stat);
        let lookups = self.nodes.get(&number).map(|node| node.lookups);
        if lookups.is_none() && self.nodes.len() >= MAX_NODES {
            return Err(Errno::NOMEM);
        }
        self.nodes.insert(number, Node { parent, name: name.into(), lookups: lookups.unwrap_or(0) + 1 });
        Ok(number)
    }

    pub fn note_move(&mut self, parent: u64, name: &OsStr, stat: &Statx) {
        let number = self.number_of(stat);
        self.nodes.entry(number).and_modify(|node| (node.parent, node.name) = (parent, name.into()));
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&number).filter(|_| self.is_from_start) {
            node.lookups = node.lookups.saturating_sub(lookups);
            if node.lookups == 0 {
                self.nodes.remove(&number);
            }
        }
    }

    pub fn number_of(&self, stat: &Statx) -> u64 {
        self.number(fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino)
    }

    /// Another file system may be mounted inside.
    pub fn number(&self, device: u64, inode: u64) -> u64 {
        let other = (device ^ self.device).wrapping_mul(0x9e37_79b9_7f4a_7c15) & !0xffff_ffff;
        (inode ^ other).saturating_add(ROOT + 1)
    }

    fn path(&self, mut number: u64) -> Option<PathBuf> {
        let mut names = Vec::new();
        while number != ROOT {
            let node = self.nodes.get(&number).filter(|_| names.len() < MAX_DEPTH)?;
            names.push(node.name.as_os_str());
            number = node.parent;
        }
        Some(self.root.iter().chain(names.into_iter().rev()).collect())
    }

    fn walk(&mut self) {
        self.has_walked = true;
        let mut above = vec![ROOT];
        let entries = WalkDir::new(&self.root).follow_root_links(false).min_depth(1).into_iter().flatten();
        for entry in entries.take(MAX_NODES / 2) {
            above.truncate(entry.depth());
            let number =
                entry.path().symlink_metadata().map_or(0, |found| self.number(found.dev(), found.ino()));
            let parent = above.last().copied().unwrap_or(ROOT);
            self.nodes.insert(number, Node { parent, name: entry.file_name().into(), lookups: 0 });
            above.push(number);
        }
    }
}
