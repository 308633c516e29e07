//! A new layer whose files are copies of those in other layers.

use std::collections::HashMap;

use crate::blob::{Blob, BlobWriter};
use crate::erofs::{self, BLOCK_BYTES};
use crate::tree::{Content, Node, NodeId, ROOT, Tree};
use crate::window::Window;
use crate::{Digest, Error, Layer, Limit};

/// A node of one of the other layers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Origin {
    pub layer: usize,
    pub node: NodeId,
}

/// Its tree, from the leaves up.
pub(super) struct Nodes {
    all: Vec<Node>,
    /// Names of one file stay names of one file.
    copies: HashMap<Origin, NodeId>,
    metadata_bytes: usize,
}

pub(crate) struct Derived {
    pub(super) tree: Tree,
    /// The files whose `first_block` is still that in the layer they come from, in the order of their data.
    files: Vec<(Digest, NodeId)>,
}

impl Nodes {
    pub fn new() -> Self {
        Self { all: vec![Node::implied_directory()], copies: HashMap::new(), metadata_bytes: 0 }
    }

    pub fn add(&mut self, node: Node) -> Result<NodeId, Error> {
        let names = node.children().into_iter().flatten().map(|(name, _)| name.len());
        let target = if let Content::Symlink(target) = &node.content { target.len() } else { 0 };
        self.metadata_bytes += node.xattrs.len() + names.sum::<usize>() + target;
        Limit::Entries.check(self.all.len()).and(Limit::MetadataBytes.check(self.metadata_bytes))?;
        self.all.push(node);
        Ok(self.all.len() - 1)
    }

    /// For anything but a directory.
    pub fn copy(&mut self, origin: Origin, node: &Node) -> Result<NodeId, Error> {
        match self.copies.get(&origin) {
            Some(id) => Ok(*id),
            None => self.add(node.clone()).inspect(|id| _ = self.copies.insert(origin, *id)),
        }
    }

    pub fn finish(self, root: Node, layers: &[Layer]) -> Derived {
        let Self { mut all, copies, .. } = self;
        all[ROOT] = root;
        let locate = |(origin, id): (Origin, NodeId)| Some((origin.layer, all[id].data()?.start, id));
        let mut files: Vec<_> = copies.into_iter().filter_map(locate).collect();
        files.sort_unstable();
        let files = files.into_iter().map(|(layer, _, id)| (layers[layer].digest, id)).collect();
        Derived { tree: Tree::of_nodes(all), files }
    }
}

impl Derived {
    pub(super) fn data_bytes(&self) -> u64 {
        let sizes = self.tree.nodes.iter().filter_map(Node::data).map(|data| data.end - data.start);
        sizes.fold(0, u64::saturating_add)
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
                let node = &mut self.tree.nodes[id];
                let mut data = node.data().filter(|data| data.end <= blob.size_bytes()).ok_or_else(|| {
                    Error::corrupt(digest.to_string().as_ref(), "a file lies outside of the layer")
                })?;
                Limit::TotalBytes.check(out.position() + (data.end - data.start))?;
                if let Content::File { first_block, .. } = &mut node.content {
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
        Ok(self.tree)
    }
}
