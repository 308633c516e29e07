//! One name in a layer, with the ids that it has inside the container.

use std::fs::File;
use std::ops::Range;

use rustix::fs::{Dev, Stat};

use super::xattrs::Xattrs;
use crate::ids;

#[derive(Debug)]
pub struct Entry {
    /// From the root, with no leading slash.
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    pub xattrs: Xattrs,
}

#[derive(Debug)]
pub enum Kind {
    File { content: File, size_bytes: u64, extents: Vec<Range<u64>> },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharDevice(Dev),
    BlockDevice(Dev),
    Fifo,
}

#[derive(Debug, Default)]
pub struct Attributes {
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime_ns: i128,
}

impl Entry {
    /// Hides whatever the layers below have at `path`.
    pub fn whiteout(path: Vec<u8>) -> Self {
        Self { path, kind: Kind::CharDevice(0), attributes: Attributes::default(), xattrs: Xattrs::new() }
    }
}

impl From<&Stat> for Attributes {
    fn from(status: &Stat) -> Self {
        Self {
            permissions: status.st_mode & 0o7777,
            uid: ids::inside(status.st_uid),
            gid: ids::inside(status.st_gid),
            mtime_ns: i128::from(status.st_mtime) * 1_000_000_000 + i128::from(status.st_mtime_nsec),
        }
    }
}
