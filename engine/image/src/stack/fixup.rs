//! The layer that turns what overlayfs would show into what unpacking gives.

use std::collections::HashMap;

use super::merge::{Directory, Item, Merged, Origin};
use crate::blob::{Blob, BlobWriter};
use crate::erofs::{self, BLOCK_BYTES};
use crate::tree::{Children, Content, Node, NodeId, ROOT, Tree};
use crate::window::Window;
use crate::{ArchiveError, Digest, Error, Layer, Limit};

pub(crate) struct Fixup {
    nodes: Vec<Node>,
    /// The files whose `first_block` is still that in the layer they come from, in the order of their data.
    files: Vec<(Digest, NodeId)>,
}

impl Fixup {
    pub(super) fn between(wanted: &Merged, shown: &Merged, layers: &[Layer]) -> Result<Option<Self>, Error> {
        let nodes = vec![Node::implied_directory()];
        let mut difference = Difference { wanted, nodes, copies: HashMap::new(), all_path_bytes: 0 };
        let children = difference.compare(&wanted.root, Some(&shown.root), 0)?;
        if children.is_empty() {
            return Ok(None);
        }
        let Difference { mut nodes, copies, .. } = difference;
        nodes[ROOT].content = Content::Directory { children, implied: true };
        let locate = |(origin, id): (Origin, NodeId)| Some((origin.layer, nodes[id].data()?.start, id));
        let mut files: Vec<_> = copies.into_iter().filter_map(locate).collect();
        files.sort_unstable();
        let files = files.into_iter().map(|(layer, _, id)| (layers[layer].digest, id)).collect();
        Ok(Some(Self { nodes, files }))
    }

    pub fn copy_files(
        mut self,
        open: impl Fn(&Digest) -> Result<Blob, Error>,
        out: &mut BlobWriter,
    ) -> Result<Tree, Error> {
        for files in self.files.chunk_by(|a, b| a.0 == b.0) {
            let blob = open(&files[0].0)?;
            let mut window = Window::new(&blob);
            for &(digest, id) in files {
                let mut data =
                    self.nodes[id].data().filter(|data| data.end <= blob.size_bytes()).ok_or_else(|| {
                        Error::corrupt(digest.to_string().as_ref(), "a file lies outside of the layer")
                    })?;
                Limit::TotalBytes.check(out.position() + (data.end - data.start))?;
                if let Content::File { first_block, .. } = &mut self.nodes[id].content {
                    *first_block = erofs::block_at(out.position());
                }
                while !data.is_empty() {
                    let piece = window.start_of(&data)?;
                    out.write(piece)?;
                    data.start += piece.len() as u64;
                }
                out.align(BLOCK_BYTES)?;
            }
        }
        Ok(Tree::of_nodes(self.nodes))
    }
}

struct Difference<'a> {
    wanted: &'a Merged<'a>,
    nodes: Vec<Node>,
    /// Names of one file stay names of one file.
    copies: HashMap<Origin, NodeId>,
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
                children.insert(name.into(), self.add(Node::whiteout())?);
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
        if !self.copies.contains_key(&origin) {
            let id = self.add(node.clone())?;
            self.copies.insert(origin, id);
        }
        Ok(self.copies.get(&origin).copied())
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
        self.add(Node { content, attributes: node.attributes, xattrs }).map(Some)
    }

    fn add(&mut self, node: Node) -> Result<NodeId, Error> {
        Limit::Entries.check(self.nodes.len())?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }
}
