//! The file tree that an archive describes, built in memory as unpacking it would build it on disk.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::entry::{Attributes, Device, Timestamp};
use crate::erofs::{BLOCK_BYTES, Holes};
use crate::{ArchiveError, Limit};

/// An index into [`Tree::nodes`].
pub(crate) type NodeId = usize;
pub(crate) type Children = BTreeMap<Box<[u8]>, NodeId>;

pub(crate) const ROOT: NodeId = 0;
/// The same bound as the kernel's.
pub(crate) const MAX_SYMLINKS_FOLLOWED: usize = 40;

#[derive(Clone)]
pub(crate) struct Node {
    pub content: Content,
    pub attributes: Attributes,
    /// Already in their on-disk form, which is the most compact.
    pub xattrs: Box<[u8]>,
}

#[derive(Clone)]
pub(crate) enum Content {
    File {
        first_block: u32,
        size_bytes: u64,
        holes: Option<Box<Holes>>,
    },
    Directory {
        children: Children,
        /// The archive has entries beneath this directory, but none for it.
        implied: bool,
    },
    Symlink(Box<[u8]>),
    CharDevice(Device),
    BlockDevice(Device),
    Fifo,
}

pub(crate) struct Tree {
    /// A node that a later entry replaced stays here, with no name that leads to it.
    pub nodes: Vec<Node>,
    entries: usize,
    metadata_bytes: usize,
}

impl Node {
    pub fn implied_directory() -> Self {
        Self {
            content: Content::Directory { children: Children::new(), implied: true },
            attributes: Attributes { permissions: 0o755, uid: 0, gid: 0, mtime: Timestamp::default() },
            xattrs: Box::default(),
        }
    }

    pub fn is_implied(&self) -> bool {
        matches!(self.content, Content::Directory { implied: true, .. })
    }

    /// Where in its layer a file's data is.
    pub fn data(&self) -> Option<Range<u64>> {
        let Content::File { first_block, size_bytes, .. } = self.content else { return None };
        let start = u64::from(first_block) * BLOCK_BYTES as u64;
        Some(
            start
                ..start
                    .saturating_add(self.holes().map_or(size_bytes, |holes| holes.stored_bytes(size_bytes))),
        )
    }

    pub fn holes(&self) -> Option<&Holes> {
        if let Content::File { holes, .. } = &self.content { holes.as_deref() } else { None }
    }

    pub fn children(&self) -> Option<&Children> {
        match &self.content {
            Content::Directory { children, .. } => Some(children),
            _ => None,
        }
    }

    fn children_mut(&mut self) -> Option<&mut Children> {
        match &mut self.content {
            Content::Directory { children, .. } => Some(children),
            _ => None,
        }
    }
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Node::implied_directory()], entries: 0, metadata_bytes: 0 }
    }

    /// The root comes first.
    pub fn of_nodes(nodes: Vec<Node>) -> Self {
        let entries = nodes.iter().filter_map(Node::children).map(Children::len).sum();
        Self { nodes, entries, metadata_bytes: 0 }
    }

    pub fn entries(&self) -> usize {
        self.entries
    }

    /// What is at `path`, other than the root. Its parents are implied if need be.
    pub fn find(&mut self, path: &[u8]) -> Result<Option<NodeId>, ArchiveError> {
        let (directory, name) = self.locate(path)?;
        Ok(name.and_then(|name| self.child(directory, name)))
    }

    /// Puts `node` at `path`. It replaces whatever is there, but a directory keeps a directory's children.
    pub fn insert(&mut self, path: &[u8], mut node: Node) -> Result<(), ArchiveError> {
        let target_bytes = if let Content::Symlink(target) = &node.content { target.len() } else { 0 };
        let (parent, name) = self.locate(path)?;
        self.charge(
            name.map_or(0, <[u8]>::len)
                + target_bytes
                + node.xattrs.len()
                + node.holes().map_or(0, Holes::table_bytes),
        )?;
        if let Some(id) = name.map_or(Some(ROOT), |name| self.child(parent, name))
            && let (Some(old), Some(new)) = (self.nodes[id].children_mut(), node.children_mut())
        {
            new.append(old);
            self.nodes[id] = node;
        } else {
            self.add(parent, name.ok_or_else(|| root_is_not_a_directory(path))?, node);
        }
        Ok(())
    }

    /// Gives what is now at `target` the further name `path`.
    pub fn hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<(), ArchiveError> {
        let id = self
            .find(target)?
            .filter(|&id| self.nodes[id].children().is_none())
            .ok_or_else(|| ArchiveError::bad_entry(path, "it is a hard link, but not to an earlier file"))?;
        let (parent, name) = self.locate(path)?;
        let name = name.ok_or_else(|| root_is_not_a_directory(path))?;
        self.charge(name.len())?;
        self.set_child(parent, name, id);
        Ok(())
    }

    /// The absolute path of each implied directory with a NUL after it, parents first.
    pub fn implied_directories(&self) -> Vec<u8> {
        let mut list = Vec::new();
        self.list_implied(ROOT, &mut Vec::new(), &mut list);
        list
    }

    fn list_implied(&self, id: NodeId, path: &mut Vec<u8>, list: &mut Vec<u8>) {
        let Content::Directory { children, implied } = &self.nodes[id].content else { return };
        if *implied {
            list.extend_from_slice(if path.is_empty() { b"/" } else { path });
            list.push(0);
        }
        let length = path.len();
        for (name, &child) in children {
            path.push(b'/');
            path.extend_from_slice(name);
            self.list_implied(child, path, list);
            path.truncate(length);
        }
    }

    /// Finds the directory that holds `path`, making it if need be, and the name within. The root has none.
    ///
    /// Symlinks on the way are followed as under `chroot`, so `lib/x` can land in `usr/lib`.
    pub fn locate<'p>(&mut self, path: &'p [u8]) -> Result<(NodeId, Option<&'p [u8]>), ArchiveError> {
        let mut names = clean(path)?;
        let last = names.pop();
        let mut walk = Walk { entry: path, trail: Vec::new(), symlinks_followed: 0 };
        for name in names {
            self.descend(&mut walk, name)?;
        }
        if let Some(name) = last {
            walk.check_room_for(name)?;
        }
        Ok((walk.directory(), last))
    }

    fn descend(&mut self, walk: &mut Walk, name: &[u8]) -> Result<(), ArchiveError> {
        match name {
            b"" | b"." => return Ok(()),
            b".." => {
                walk.trail.pop();
                return Ok(());
            }
            _ => {}
        }
        let path_bytes = walk.check_room_for(name)?;
        let id = match self.child(walk.directory(), name) {
            Some(id) => id,
            None => {
                self.charge(path_bytes)?;
                self.add(walk.directory(), name, Node::implied_directory())
            }
        };
        match &self.nodes[id].content {
            Content::Directory { .. } => walk.trail.push((id, path_bytes)),
            Content::Symlink(_) if walk.symlinks_followed == MAX_SYMLINKS_FOLLOWED => {
                return Err(ArchiveError::bad_entry(walk.entry, "its path runs through a loop of symlinks"));
            }
            Content::Symlink(target) => {
                walk.symlinks_followed += 1;
                if target.starts_with(b"/") {
                    walk.trail.clear();
                }
                target.clone().split(|&byte| byte == b'/').try_for_each(|name| self.descend(walk, name))?;
            }
            _ => return Err(ArchiveError::bad_entry(walk.entry, "one of its parents is not a directory")),
        }
        Ok(())
    }

    pub fn child(&self, directory: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes[directory].children()?.get(name).copied()
    }

    pub fn add(&mut self, directory: NodeId, name: &[u8], node: Node) -> NodeId {
        let id = self.nodes.len();
        self.nodes.push(node);
        self.set_child(directory, name, id);
        id
    }

    fn set_child(&mut self, directory: NodeId, name: &[u8], id: NodeId) {
        self.nodes[directory].children_mut().expect("a walk ends in a directory").insert(name.into(), id);
    }

    /// Accounts for one more entry, which holds `bytes` of memory beyond its fixed size.
    pub fn charge(&mut self, bytes: usize) -> Result<(), ArchiveError> {
        self.entries += 1;
        self.metadata_bytes += bytes;
        Limit::Entries.check(self.entries)?;
        Limit::MetadataBytes.check(self.metadata_bytes)
    }
}

/// A path being resolved.
struct Walk<'a> {
    entry: &'a [u8],
    /// The directories entered below the root, each with the length of its absolute path.
    trail: Vec<(NodeId, usize)>,
    symlinks_followed: usize,
}

impl Walk<'_> {
    fn directory(&self) -> NodeId {
        self.trail.last().map_or(ROOT, |&(id, _)| id)
    }

    /// Checks that `name` fits in the current directory, and returns the length of its absolute path.
    fn check_room_for(&self, name: &[u8]) -> Result<usize, ArchiveError> {
        let path_bytes = self.trail.last().map_or(0, |&(_, bytes)| bytes) + 1 + name.len();
        Limit::NameBytes.check(name.len())?;
        Limit::Depth.check(self.trail.len() + 1)?;
        Limit::PathBytes.check(path_bytes)?;
        Ok(path_bytes)
    }
}

/// Splits a path into names, resolving `.` and `..` by the text alone.
fn clean(path: &[u8]) -> Result<Vec<&[u8]>, ArchiveError> {
    if path.contains(&0) {
        return Err(ArchiveError::bad_entry(path, "its path contains a NUL byte"));
    }
    let climbs_out = || ArchiveError::ClimbsOut(String::from_utf8_lossy(path).into_owned());
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => _ = names.pop().ok_or_else(climbs_out)?,
            _ => names.push(name),
        }
    }
    Ok(names)
}

fn root_is_not_a_directory(path: &[u8]) -> ArchiveError {
    ArchiveError::bad_entry(path, "it names the root, but is not a directory")
}

/// Reaching these two limits through an archive would take gigabytes, so the tests start next to them.
#[cfg(test)]
mod tests {
    use super::*;

    fn just_below(limit: Limit, room: u64) -> usize {
        usize::try_from(limit.max() - room).unwrap()
    }

    #[test]
    fn implied_directories_count_as_entries() {
        let mut tree = Tree { entries: just_below(Limit::Entries, 3), ..Tree::new() };
        tree.insert(b"a/b/c", Node::implied_directory()).unwrap();
        let refused = tree.insert(b"d", Node::implied_directory());
        assert!(matches!(refused, Err(ArchiveError::OverLimit(Limit::Entries))));
    }

    #[test]
    fn names_and_xattrs_count_as_metadata() {
        let mut tree = Tree { metadata_bytes: just_below(Limit::MetadataBytes, 20), ..Tree::new() };
        tree.insert(b"name", Node { xattrs: [0; 16].into(), ..Node::implied_directory() }).unwrap();
        let refused = tree.insert(b"x", Node::implied_directory());
        assert!(matches!(refused, Err(ArchiveError::OverLimit(Limit::MetadataBytes))));
    }
}
