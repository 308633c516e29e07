//! What both ends of a `ServeMount` call know of the kernel's FUSE protocol.

/// The most data in one read or write.
pub const MAX_DATA_BYTES: u32 = 128 * 1024;

/// Room for such a write with its headers, as the kernel requires of each read of its device.
pub const MAX_REQUEST_BYTES: usize = MAX_DATA_BYTES as usize + 4096;

/// Those that may await their replies. Further ones stay in the kernel.
pub const MAX_PENDING: usize = 256;

pub const REQUEST_HEADER_BYTES: usize = 40;

/// The numbers of the requests, from `linux/fuse.h`.
pub mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const RENAME2: u32 = 45;
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    pub body: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = bytes.split_at_checked(REQUEST_HEADER_BYTES)?;
        let (opcode, unique, node) = (u32_at(header, 4)?, u64_at(header, 8)?, u64_at(header, 16)?);
        Some(Self { opcode, unique, node, uid: u32_at(header, 24)?, gid: u32_at(header, 28)?, body })
    }

    pub fn awaits_reply(&self) -> bool {
        !matches!(self.opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT)
    }

    /// Whether to do it twice is the same as to do it once.
    pub fn is_idempotent(&self) -> bool {
        const O_APPEND: u32 = 0o2000;
        match self.opcode {
            op::WRITE => u32_at(self.body, 32).is_some_and(|flags| flags & O_APPEND == 0),
            op::SYMLINK | op::MKNOD..=op::LINK | op::CREATE | op::RENAME2 => false,
            _ => true,
        }
    }
}

/// The request that a reply is to.
pub fn unique_of_reply(reply: &[u8]) -> Option<u64> {
    u64_at(reply, 8)
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

pub fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}
