//! Reads back the tree of a layer that this crate wrote. It is no reader of EROFS in general.

use std::collections::HashMap;

use super::inode::{self, INODE_BYTES};
use super::metadata::{FIRST_INODE_OFFSET, SLOT_BYTES};
use super::{BLOCK_BYTES, Holes, directory, xattr};
use crate::entry::{Attributes, Timestamp};
use crate::tree::{Children, Content, Node, ROOT, Tree};

/// `metadata` starts at `first_block` of the layer, and `implied` is the layer's list of implied directories.
pub(crate) fn read_tree(metadata: &[u8], first_block: u32, implied: &[u8]) -> Option<Tree> {
    let mut nids = vec![(FIRST_INODE_OFFSET / SLOT_BYTES) as u64];
    let mut ids = HashMap::new();
    let mut nodes = Vec::new();
    while let Some(&nid) = nids.get(nodes.len()) {
        let (mut node, body) = read_inode(metadata, first_block, nid)?;
        if let Content::Directory { children, .. } = &mut node.content {
            for (name, nid) in directory::decode(body)? {
                let id = *ids.entry(nid).or_insert_with(|| {
                    nids.push(nid);
                    nids.len() - 1
                });
                children.insert(name.into(), id);
            }
        }
        nodes.push(node);
    }

    let mut tree = Tree::of_nodes(nodes);
    for path in implied.split(|&byte| byte == 0).filter(|path| !path.is_empty()) {
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let id = names.try_fold(ROOT, |directory, name| tree.child(directory, name))?;
        let Content::Directory { implied, .. } = &mut tree.nodes[id].content else { return None };
        *implied = true;
    }
    Some(tree)
}

/// Also returns the body of a directory.
fn read_inode(metadata: &[u8], first_block: u32, nid: u64) -> Option<(Node, &[u8])> {
    let record = metadata.get(usize::try_from(nid).ok()?.checked_mul(SLOT_BYTES)?..)?;
    let (inode, rest) = record.split_at_checked(INODE_BYTES)?;
    let (xattrs, inline_body) =
        rest.split_at_checked(xattr::area_bytes(u16::from_le_bytes(field(inode, 2)?)))?;
    let mode = u16::from_le_bytes(field(inode, 4)?);
    let size_bytes = u64::from_le_bytes(field(inode, 8)?);
    let block_or_device = u32::from_le_bytes(field(inode, 16)?);
    let layout = u16::from_le_bytes(field(inode, 0)?);
    let body = || {
        let start = match layout & inode::INLINE {
            0 => metadata.get(block_or_device.checked_sub(first_block)? as usize * BLOCK_BYTES..)?,
            _ => inline_body,
        };
        start.get(..usize::try_from(size_bytes).ok()?)
    };
    let content = match mode & 0o170_000 {
        0o100_000 if layout & inode::CHUNKED != 0 => {
            let (holes, first_block) = Holes::read(block_or_device, size_bytes, inline_body)?;
            Content::File { first_block, size_bytes, holes: Some(holes.into()) }
        }
        0o100_000 => Content::File { first_block: block_or_device, size_bytes, holes: None },
        0o040_000 => Content::Directory { children: Children::new(), implied: false },
        0o020_000 => Content::CharDevice(inode::decode_device(block_or_device)),
        0o060_000 => Content::BlockDevice(inode::decode_device(block_or_device)),
        0o010_000 => Content::Fifo,
        0o120_000 => Content::Symlink(body()?.into()),
        _ => return None,
    };
    let attributes = Attributes {
        permissions: mode & 0o7777,
        uid: u32::from_le_bytes(field(inode, 24)?),
        gid: u32::from_le_bytes(field(inode, 28)?),
        mtime: Timestamp {
            seconds: i64::from_le_bytes(field(inode, 32)?),
            nanoseconds: u32::from_le_bytes(field(inode, 40)?),
        },
    };
    let node = Node { content, attributes, xattrs: xattrs.into() };
    let body = if node.children().is_some() { body()? } else { &[] };
    Some((node, body))
}

pub(super) fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
