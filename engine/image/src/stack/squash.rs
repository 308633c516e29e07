//! Consecutive layers as one, which does to any layers below just what they did.
//!
//! So it keeps their whiteouts, and each directory knows which one of the layers below shows through it. Those layers
//! are never read.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::derived::{Derived, Nodes, Origin};
use super::merge::names;
use crate::notation::hide_whiteouts;
use crate::tree::{Children, Content, Node, ROOT, Tree};
use crate::{ArchiveError, Error, Layer, Limit, erofs};

/// Directories are copied on write, since a rename names its source as it was before the whole layer.
#[derive(Clone)]
enum Item<'a> {
    Whiteout,
    Leaf(Origin),
    Directory(Rc<Directory<'a>>),
}

#[derive(Clone)]
struct Directory<'a> {
    /// Whose attributes it has.
    origin: Origin,
    is_implied: bool,
    /// The path of the directory below that shows through it, if one does. The root's is empty.
    lower: Option<Vec<u8>>,
    children: BTreeMap<&'a [u8], Item<'a>>,
    height: usize,
    /// In it and beneath it.
    entries: usize,
}

struct Squash<'a> {
    trees: &'a [Tree],
    /// While a layer is applied, this is still what is below it.
    root: Rc<Directory<'a>>,
    /// How many entries this layer has had copied. A forged layer can rename one directory any number of times.
    copied: Cell<usize>,
}

/// `trees` are those of `layers`, lowest first.
pub(super) fn squash(trees: &[Tree], layers: &[Layer]) -> Result<Derived, Error> {
    let mut squash = Squash { trees, root: Directory::untouched(Some(Vec::new())), copied: Cell::new(0) };
    for layer in 0..trees.len() {
        squash.copied.set(0);
        squash.root = squash.apply(&squash.root, Origin { layer, node: ROOT })?;
    }
    let mut nodes = Nodes::new();
    let root = squash.write(&squash.root, &mut nodes)?;
    let mut derived = nodes.finish(root, layers);
    hide_whiteouts(&mut derived.tree).map(|()| derived)
}

impl<'a> Squash<'a> {
    fn node(&self, origin: Origin) -> &'a Node {
        &self.trees[origin.layer].nodes[origin.node]
    }

    /// A layer's directory `origin`, over what the earlier layers have made of it.
    fn apply(&self, earlier: &Directory<'a>, origin: Origin) -> Result<Rc<Directory<'a>>, ArchiveError> {
        let own = self.node(origin);
        self.copied.update(|copied| copied + earlier.children.len());
        Limit::StackEntries.check(self.copied.get())?;
        let mut children = earlier.children.clone();
        for (name, &node) in own.children().into_iter().flatten() {
            let origin = Origin { node, ..origin };
            let item = match self.node(origin) {
                child if child.is_whiteout() => Item::Whiteout,
                child if child.children().is_none() => Item::Leaf(origin),
                child => Item::Directory(self.apply(&*self.beneath(child, earlier, name)?, origin)?),
            };
            children.insert(name, item);
        }
        let (mut height, mut entries) = (0, children.len());
        for item in children.values() {
            if let Item::Directory(it) = item {
                (height, entries) = (height.max(it.height + 1), entries + it.entries);
            }
        }
        Limit::Depth.check(height).and(Limit::StackEntries.check(entries))?;
        let is_implied = own.is_implied() && earlier.is_implied;
        Ok(Directory { origin, is_implied, lower: earlier.lower.clone(), children, height, entries }.into())
    }

    /// What overlayfs would find beneath the directory `node`, which is called `name` in `parent`.
    fn beneath(
        &self,
        node: &Node,
        parent: &Directory<'a>,
        name: &[u8],
    ) -> Result<Rc<Directory<'a>>, ArchiveError> {
        match node.redirect().as_deref() {
            _ if node.is_opaque() => Ok(Directory::untouched(None)),
            Some([b'/', path @ ..]) => names(path).try_fold(self.root.clone(), |at, name| at.look_up(name)),
            old_name => parent.look_up(old_name.unwrap_or(name)),
        }
    }

    fn write(&self, directory: &Directory, nodes: &mut Nodes) -> Result<Node, Error> {
        let mut children = Children::new();
        for (&name, item) in &directory.children {
            let id = match item {
                Item::Whiteout if directory.lower.is_none() => continue,
                Item::Whiteout => nodes.add(Node::whiteout())?,
                Item::Leaf(origin) => nodes.copy(*origin, self.node(*origin))?,
                Item::Directory(child) => {
                    let mut node = self.write(child, nodes)?;
                    if child.lower != directory.lower_path_of(name) {
                        node.set_lower(child.lower.as_deref())?;
                    }
                    nodes.add(node)?
                }
            };
            children.insert(name.into(), id);
        }
        let node = self.node(directory.origin);
        let content = Content::Directory { children, implied: directory.is_implied };
        Ok(Node {
            content,
            attributes: node.attributes,
            xattrs: erofs::xattr::encode(&node.visible_xattrs())?,
        })
    }
}

impl Directory<'_> {
    /// One that none of the layers so far has.
    fn untouched(lower: Option<Vec<u8>>) -> Rc<Self> {
        let origin = Origin { layer: 0, node: ROOT };
        Self { origin, is_implied: lower.is_some(), lower, children: BTreeMap::new(), height: 0, entries: 0 }
            .into()
    }

    fn look_up(&self, name: &[u8]) -> Result<Rc<Self>, ArchiveError> {
        let lower = match self.children.get(name) {
            Some(Item::Directory(directory)) => return Ok(directory.clone()),
            Some(Item::Whiteout | Item::Leaf(_)) => None,
            None => self.lower_path_of(name),
        };
        Limit::PathBytes.check(lower.as_ref().map_or(0, Vec::len))?;
        Ok(Self::untouched(lower))
    }

    fn lower_path_of(&self, name: &[u8]) -> Option<Vec<u8>> {
        self.lower.as_ref().map(|path| [path, &b"/"[..], name].concat())
    }
}
