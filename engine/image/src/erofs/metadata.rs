//! Lays out and writes the metadata of a finished tree.

use std::borrow::Cow;

use super::directory::{self, Dirent};
use super::inode::{self, Body, INODE_BYTES};
use super::{BLOCK_BYTES, Holes, Superblock, block_at};
use crate::Error;
use crate::blob::BlobWriter;
use crate::tree::{Content, NodeId, ROOT, Tree};

/// An inode's number, its nid, is its offset from the start of the metadata in units of this size.
pub(super) const SLOT_BYTES: usize = 32;
/// Inode number 0 is left unused: some `readdir`s take it for a deleted entry.
pub(super) const FIRST_INODE_OFFSET: usize = INODE_BYTES;

pub(crate) struct Metadata<'a> {
    tree: &'a Tree,
    first_block: u32,
    /// The nodes that have a name, breadth first, so that a directory's inodes are neighbours.
    order: Vec<NodeId>,
    /// By node.
    positions: Vec<Position>,
}

#[derive(Clone, Copy, Default)]
struct Position {
    offset: usize,
    parent: NodeId,
    links: u32,
    body_bytes: usize,
    inline: bool,
}

impl<'a> Metadata<'a> {
    /// Appends the metadata to `out`, which must be at a block boundary.
    pub fn write(tree: &'a Tree, out: &mut BlobWriter) -> Result<Self, Error> {
        let positions = vec![Position::default(); tree.nodes.len()];
        let mut metadata = Self { tree, first_block: block_at(out.position()), order: vec![ROOT], positions };
        metadata.count_links();
        let inode_area_bytes = metadata.place_inodes();
        metadata.write_inodes(inode_area_bytes, out)?;
        metadata.write_large_bodies(out)?;
        Ok(metadata)
    }

    pub fn superblock(&self, size_bytes: u64, uuid: [u8; 16]) -> Superblock {
        Superblock {
            root_nid: u16::try_from(self.nid(ROOT)).expect("the root inode comes first"),
            inodes: self.order.len() as u64,
            blocks: block_at(size_bytes),
            first_metadata_block: self.first_block,
            uuid,
            has_holes: self.order.iter().any(|id| self.tree.nodes[*id].holes().is_some()),
        }
    }

    fn count_links(&mut self) {
        self.positions[ROOT].links = 1; // Its own `..`.
        let mut visited = 0;
        while let Some(&id) = self.order.get(visited) {
            visited += 1;
            let Some(children) = self.tree.nodes[id].children() else { continue };
            self.positions[id].links += 1; // Its own `.`.
            for &child in children.values() {
                if self.positions[child].links == 0 {
                    self.order.push(child);
                }
                self.positions[child].links += 1;
                if self.tree.nodes[child].children().is_some() {
                    self.positions[child].parent = id;
                    self.positions[id].links += 1; // The child's `..`.
                }
            }
        }
    }

    /// Returns the size of the inode area, in whole blocks.
    fn place_inodes(&mut self) -> usize {
        let mut offset = FIRST_INODE_OFFSET;
        for &id in &self.order {
            // The nids in this body are not final yet, but its size is.
            let body_bytes = self.body(id).len();
            let node = &self.tree.nodes[id];
            let inode_bytes = INODE_BYTES + node.xattrs.len() + node.holes().map_or(0, Holes::table_bytes);
            let inline = inode_bytes + body_bytes <= BLOCK_BYTES;
            let record_bytes = inode_bytes + if inline { body_bytes } else { 0 };
            // An inline body may not cross a block boundary.
            if offset % BLOCK_BYTES + record_bytes > BLOCK_BYTES {
                offset = offset.next_multiple_of(BLOCK_BYTES);
            }
            self.positions[id] = Position { offset, body_bytes, inline, ..self.positions[id] };
            offset = (offset + record_bytes).next_multiple_of(SLOT_BYTES);
        }
        offset.next_multiple_of(BLOCK_BYTES)
    }

    fn write_inodes(&self, area_bytes: usize, out: &mut BlobWriter) -> Result<(), Error> {
        let start = out.position();
        let mut next_body = start + area_bytes as u64;
        for (serial, &id) in (1..).zip(&self.order) {
            let Position { offset, links, body_bytes: size_bytes, inline, .. } = self.positions[id];
            let node = &self.tree.nodes[id];
            out.pad_to(start + offset as u64)?;
            if inline {
                out.write(&inode::encode(node, serial, links, Body::Inline { size_bytes }))?;
                out.write(&self.body(id))?;
            } else {
                let body = Body::Blocks { first: block_at(next_body), size_bytes };
                out.write(&inode::encode(node, serial, links, body))?;
                next_body += size_bytes.next_multiple_of(BLOCK_BYTES) as u64;
            }
        }
        out.align(BLOCK_BYTES)
    }

    fn write_large_bodies(&self, out: &mut BlobWriter) -> Result<(), Error> {
        for &id in self.order.iter().filter(|&&id| !self.positions[id].inline) {
            out.write(&self.body(id))?;
            out.align(BLOCK_BYTES)?;
        }
        Ok(())
    }

    fn body(&self, id: NodeId) -> Cow<'a, [u8]> {
        match &self.tree.nodes[id].content {
            Content::Symlink(target) => Cow::Borrowed(target),
            Content::Directory { children, .. } => {
                let dots = [(&b"."[..], id), (b"..", self.positions[id].parent)];
                let named = children.iter().map(|(name, &child)| (&name[..], child));
                let entries = dots.into_iter().chain(named).map(|(name, id)| {
                    let (_, file_type) = inode::file_type(&self.tree.nodes[id].content);
                    Dirent { name, nid: self.nid(id), file_type }
                });
                Cow::Owned(directory::encode(entries.collect()))
            }
            _ => Cow::Borrowed(&[]),
        }
    }

    fn nid(&self, id: NodeId) -> u64 {
        (self.positions[id].offset / SLOT_BYTES) as u64
    }
}
