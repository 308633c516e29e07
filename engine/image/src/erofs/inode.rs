//! Inodes, always in the 64-byte form: the 32-byte one has no time of its own on older kernels.

use super::xattr;
use crate::entry::Device;
use crate::tree::{Content, Node};

pub(super) const INODE_BYTES: usize = 64;

const EXTENDED: u16 = 1;
const PLAIN: u16 = 0 << 1;
pub(super) const INLINE: u16 = 2 << 1;
pub(super) const CHUNKED: u16 = 4 << 1;

/// Where the body of a directory or symlink is.
#[derive(Clone, Copy)]
pub(super) enum Body {
    /// Right after the inode and its xattrs, in the same block.
    Inline {
        size_bytes: usize,
    },
    Blocks {
        first: u32,
        size_bytes: usize,
    },
}

/// The type bits of the mode, and the type as a directory entry states it.
pub(super) fn file_type(content: &Content) -> (u16, u8) {
    match content {
        Content::File { .. } => (0o100_000, 1),
        Content::Directory { .. } => (0o040_000, 2),
        Content::CharDevice(_) => (0o020_000, 3),
        Content::BlockDevice(_) => (0o060_000, 4),
        Content::Fifo => (0o010_000, 5),
        Content::Symlink(_) => (0o120_000, 7),
    }
}

/// Returns the inode followed by its xattrs, and by the table of a sparse file.
pub(super) fn encode(node: &Node, serial: u32, links: u32, body: Body) -> Vec<u8> {
    let (layout, size_bytes, block_or_device) = match (&node.content, body) {
        (Content::File { size_bytes, holes: Some(holes), .. }, _) => (CHUNKED, *size_bytes, holes.shift),
        (&Content::File { first_block, size_bytes, .. }, _) => (PLAIN, size_bytes, first_block),
        (&(Content::CharDevice(device) | Content::BlockDevice(device)), _) => {
            (PLAIN, 0, encode_device(device))
        }
        (Content::Fifo, _) => (PLAIN, 0, 0),
        (_, Body::Inline { size_bytes }) => (INLINE, size_bytes as u64, 0),
        (_, Body::Blocks { first, size_bytes }) => (PLAIN, size_bytes as u64, first),
    };
    let attributes = node.attributes;
    let permissions = if let Content::Symlink(_) = node.content { 0o777 } else { attributes.permissions };

    let mut inode = Vec::with_capacity(INODE_BYTES + node.xattrs.len());
    inode.extend((EXTENDED | layout).to_le_bytes());
    inode.extend(xattr::size_field(&node.xattrs).to_le_bytes());
    inode.extend((file_type(&node.content).0 | permissions).to_le_bytes());
    inode.extend([0; 2]);
    inode.extend(size_bytes.to_le_bytes());
    inode.extend(block_or_device.to_le_bytes());
    inode.extend(serial.to_le_bytes());
    inode.extend(attributes.uid.to_le_bytes());
    inode.extend(attributes.gid.to_le_bytes());
    inode.extend(attributes.mtime.seconds.to_le_bytes());
    inode.extend(attributes.mtime.nanoseconds.to_le_bytes());
    inode.extend(links.to_le_bytes());
    inode.resize(INODE_BYTES, 0);
    inode.extend(&node.xattrs);
    if let Content::File { first_block, holes: Some(holes), .. } = &node.content {
        inode.extend(holes.table(*first_block));
    }
    inode
}

/// The kernel's 32-bit form puts the major between the low and the high bits of the minor.
fn encode_device(Device { major, minor }: Device) -> u32 {
    (minor & 0xff) | major << 8 | (minor >> 8) << 20
}

pub(super) fn decode_device(number: u32) -> Device {
    Device { major: number >> 8 & 0xfff, minor: (number & 0xff) | (number >> 20) << 8 }
}
