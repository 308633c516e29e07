//! One member of an archive, with the differences between tar dialects resolved.

use std::collections::BTreeMap;

/// Extended attributes by full name.
pub(crate) type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

pub(crate) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    pub xattrs: Xattrs,
}

pub(crate) enum Kind {
    File { size_bytes: u64 },
    Directory,
    Symlink { target: Vec<u8> },
    HardLink { target: Vec<u8> },
    CharDevice(Device),
    BlockDevice(Device),
    Fifo,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Attributes {
    /// The low twelve bits of the mode.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timestamp,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Timestamp {
    pub seconds: i64,
    /// Counts forward from `seconds`, before 1970 too.
    pub nanoseconds: u32,
}

/// A device number within Linux's range: 12 bits of major and 20 of minor.
#[derive(Clone, Copy)]
pub(crate) struct Device {
    pub major: u32,
    pub minor: u32,
}

/// The id that stands for `id` in a layer.
///
/// Not even a sandbox's root may change a file whose owner it does not map. So such an id becomes `nobody`.
pub(crate) fn sandbox_id(id: u64) -> u32 {
    const NOBODY: u32 = 65534;
    u32::try_from(id).ok().filter(|id| *id <= MAX_ID).unwrap_or(NOBODY)
}

/// The largest that a sandbox maps.
pub const MAX_ID: u32 = (1 << 31) - 2;
