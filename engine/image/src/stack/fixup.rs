//! The layer that turns what overlayfs would show into what unpacking gives.

use super::derived::{Derived, Nodes, Origin};
use super::merge::{Directory, Item, Merged};
use crate::erofs;
use crate::tree::{Children, Content, Node, NodeId};
use crate::{ArchiveError, Error, Layer, Limit};

pub(super) fn between(wanted: &Merged, shown: &Merged, layers: &[Layer]) -> Result<Option<Derived>, Error> {
    let mut difference = Difference { wanted, nodes: Nodes::new(), all_path_bytes: 0 };
    let children = difference.compare(&wanted.root, Some(&shown.root), 0)?;
    let is_needed = !children.is_empty();
    let root = Node { content: Content::Directory { children, implied: true }, ..Node::implied_directory() };
    Ok(is_needed.then(|| difference.nodes.finish(root, layers)))
}

struct Difference<'a> {
    wanted: &'a Merged<'a>,
    nodes: Nodes,
    all_path_bytes: usize,
}

impl Difference<'_> {
    /// What the fix-up must have in a directory.
    fn compare(
        &mut self,
        wanted: &Directory,
        shown: Option<&Directory>,
        path_bytes: usize,
    ) -> Result<Children, Error> {
        let mut children = Children::new();
        for &name in shown.iter().flat_map(|shown| shown.children.keys()) {
            if !wanted.children.contains_key(name) {
                children.insert(name.into(), self.nodes.add(Node::whiteout())?);
            }
        }
        for (&name, item) in &wanted.children {
            let id = match item {
                Item::Leaf(origin) => self.leaf(*origin, shown.and_then(|shown| shown.children.get(name)))?,
                Item::Directory(wanted) => {
                    let shown = shown.and_then(|shown| shown.subdirectory(name));
                    self.directory(wanted, shown.map(AsRef::as_ref), path_bytes + 1 + name.len())?
                }
            };
            children.extend(id.map(|id| (name.into(), id)));
        }
        Ok(children)
    }

    fn leaf(&mut self, origin: Origin, shown: Option<&Item>) -> Result<Option<NodeId>, Error> {
        let node = self.wanted.node(origin);
        if let Some(target) = node.target_below() {
            return Err(
                ArchiveError::bad_entry(target, "a hard link names it, but it is no earlier file").into()
            );
        }
        if matches!(shown, Some(Item::Leaf(shown)) if *shown == origin)
            && !self.wanted.relinked.contains(&origin)
        {
            return Ok(None);
        }
        self.nodes.copy(origin, node).map(Some)
    }

    fn directory(
        &mut self,
        wanted: &Directory,
        shown: Option<&Directory>,
        path_bytes: usize,
    ) -> Result<Option<NodeId>, Error> {
        let children = self.compare(wanted, shown, path_bytes)?;
        // A directory's time alone is not worth a layer.
        let looks = |directory: &Directory| {
            let node = self.wanted.node(directory.origin);
            (node.attributes.permissions, node.attributes.uid, node.attributes.gid, node.visible_xattrs())
        };
        if children.is_empty() && shown.map(looks) == Some(looks(wanted)) {
            return Ok(None);
        }
        self.all_path_bytes += path_bytes;
        Limit::MetadataBytes.check(self.all_path_bytes)?;
        let node = self.wanted.node(wanted.origin);
        let xattrs = erofs::xattr::encode(&node.visible_xattrs())?;
        // Implied, as these attributes only repeat what is below. On another base, they are worked out anew.
        let content = Content::Directory { children, implied: true };
        self.nodes.add(Node { content, attributes: node.attributes, xattrs }).map(Some)
    }
}
