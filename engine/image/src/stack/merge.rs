//! The one tree that a stack of layers makes.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::derived::Origin;
use crate::tree::{Content, MAX_SYMLINKS_FOLLOWED, Node, ROOT, Tree};
use crate::{ArchiveError, Limit};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rules {
    Unpack,
    Overlay,
}

/// Directories are copied on write, so the tree as it was before a layer costs little to keep.
#[derive(Clone)]
pub(super) enum Item<'a> {
    Leaf(Origin),
    Directory(Rc<Directory<'a>>),
}

#[derive(Clone)]
pub(super) struct Directory<'a> {
    /// Whose attributes it has.
    pub origin: Origin,
    pub children: BTreeMap<&'a [u8], Item<'a>>,
}

type Path<'a> = Vec<&'a [u8]>;

pub(super) struct Merged<'a> {
    trees: &'a [Tree],
    rules: Rules,
    /// While a layer is applied, this is still what is below it.
    pub root: Rc<Directory<'a>>,
    /// Files that a higher layer gave another name.
    pub relinked: HashSet<Origin>,
    /// Implied directories that met a symlink. Their content goes where it leads.
    displaced: Vec<(Path<'a>, Origin)>,
    /// The entries that this layer has renamed. A forged layer can rename one directory any number of times.
    moved: usize,
}

impl<'a> Merged<'a> {
    /// `order` holds indexes into `trees`, lowest first.
    pub fn new(
        trees: &'a [Tree],
        order: impl Iterator<Item = usize>,
        rules: Rules,
    ) -> Result<Self, ArchiveError> {
        let root = Directory::empty(Origin { layer: 0, node: ROOT });
        let mut merged =
            Self { trees, rules, root, relinked: HashSet::new(), displaced: Vec::new(), moved: 0 };
        for layer in order {
            merged.apply(layer)?;
        }
        Ok(merged)
    }

    pub fn node(&self, origin: Origin) -> &'a Node {
        &self.trees[origin.layer].nodes[origin.node]
    }

    fn apply(&mut self, layer: usize) -> Result<(), ArchiveError> {
        let below = self.root.clone();
        let mut root = Directory::clone(&below);
        self.merge(&mut root, Some(&below), Origin { layer, node: ROOT }, &mut Path::new())?;
        while let Some((link, origin)) = self.displaced.pop() {
            let mut path = self.resolve(&root, &link).ok_or_else(|| {
                ArchiveError::bad_entry(
                    &link.join(&b'/'),
                    "below, it is a symlink that leads to no directory",
                )
            })?;
            let directory = path.iter().fold(&mut root, |parent, name| parent.enter(name, origin));
            self.merge(directory, None, origin, &mut path)?;
        }
        if std::mem::take(&mut self.moved) > 0 {
            root.measure(&mut 0)?;
        }
        self.root = Rc::new(root);
        Ok(())
    }

    /// Applies the layer's directory `origin` to `directory`, which was `below` before this layer.
    fn merge(
        &mut self,
        directory: &mut Directory<'a>,
        mut below: Option<&Directory<'a>>,
        origin: Origin,
        path: &mut Path<'a>,
    ) -> Result<(), ArchiveError> {
        Limit::Depth.check(path.len())?;
        let (node, unpacking) = (self.node(origin), self.rules == Rules::Unpack);
        if !(unpacking && node.is_implied()) {
            directory.origin = origin;
        }
        if node.is_opaque() && (unpacking || origin.node != ROOT) {
            directory.children.clear();
            below = None;
        }
        for (name, &id) in node.children().into_iter().flatten() {
            let origin = Origin { node: id, ..origin };
            let child = self.node(origin);
            path.push(name);
            if child.is_whiteout() {
                directory.children.remove(&name[..]);
            } else if child.children().is_none() {
                directory.children.insert(name, Item::Leaf(self.follow_hard_link(origin)));
            } else if unpacking
                && child.is_implied()
                && self.symlink(directory.children.get(&name[..])).is_some()
            {
                self.displaced.push((path.clone(), origin));
            } else {
                let below = match child.redirect() {
                    None => below.and_then(|below| below.subdirectory(name)).cloned(),
                    Some(from) => {
                        let moved = self.redirected(below, &from).unwrap_or_else(|| Directory::empty(origin));
                        Limit::Depth.check(path.len() + moved.measure(&mut self.moved)?)?;
                        directory.children.insert(name, Item::Directory(moved.clone()));
                        Some(moved)
                    }
                };
                self.merge(directory.enter(name, origin), below.as_deref(), origin, path)?;
            }
            path.pop();
        }
        Ok(())
    }

    fn redirected(&self, parent: Option<&Directory<'a>>, from: &[u8]) -> Option<Rc<Directory<'a>>> {
        match from {
            [b'/', path @ ..] => names(path).try_fold(&self.root, |parent, name| parent.subdirectory(name)),
            name => parent?.subdirectory(name),
        }
        .cloned()
    }

    /// The file below that `origin` is a hard link to. Failing that, `origin` itself.
    fn follow_hard_link(&mut self, origin: Origin) -> Origin {
        let find = |target| {
            let mut path: Path = names(target).collect();
            let name = path.pop()?;
            let parents = self.resolve(&self.root, &path)?;
            let parent = parents.iter().try_fold(&self.root, |parent, name| parent.subdirectory(name))?;
            if let Item::Leaf(file) = parent.children.get(name)? { Some(*file) } else { None }
        };
        let Some(file) = self.node(origin).target_below().and_then(find) else { return origin };
        self.relinked.insert(file);
        file
    }

    /// Follows the symlinks in `path` as under `chroot`. What it leads to is a directory, or does not exist.
    fn resolve(&self, root: &Directory<'a>, path: &[&'a [u8]]) -> Option<Path<'a>> {
        let mut pending: Path = path.iter().rev().copied().collect();
        let mut trail: Vec<(&[u8], Option<&Directory>)> = Vec::new();
        let mut followed = 0;
        while let Some(name) = pending.pop() {
            if name == b".." {
                trail.pop();
                continue;
            }
            let parent = trail.last().map_or(Some(root), |&(_, directory)| directory);
            match parent.and_then(|parent| parent.children.get(name)) {
                None => trail.push((name, None)),
                Some(Item::Directory(directory)) => trail.push((name, Some(directory))),
                leaf => {
                    let target = self.symlink(leaf).filter(|_| followed < MAX_SYMLINKS_FOLLOWED)?;
                    followed += 1;
                    if target.starts_with(b"/") {
                        trail.clear();
                    }
                    pending.extend(names(target).rev());
                }
            }
            Limit::NameBytes.check(name.len()).and(Limit::Depth.check(trail.len())).ok()?;
        }
        Some(trail.into_iter().map(|(name, _)| name).collect())
    }

    fn symlink(&self, item: Option<&Item>) -> Option<&'a [u8]> {
        let Item::Leaf(origin) = item? else { return None };
        if let Content::Symlink(target) = &self.node(*origin).content { Some(target) } else { None }
    }
}

impl<'a> Directory<'a> {
    fn empty(origin: Origin) -> Rc<Self> {
        Rc::new(Self { origin, children: BTreeMap::new() })
    }

    pub fn subdirectory(&self, name: &[u8]) -> Option<&Rc<Self>> {
        if let Item::Directory(directory) = self.children.get(name)? { Some(directory) } else { None }
    }

    /// The subdirectory `name`. If there is none, one like `origin` takes the place of whatever is there.
    fn enter(&mut self, name: &'a [u8], origin: Origin) -> &mut Self {
        if self.subdirectory(name).is_none() {
            self.children.insert(name, Item::Directory(Self::empty(origin)));
        }
        match self.children.get_mut(name) {
            Some(Item::Directory(directory)) => Rc::make_mut(directory),
            _ => unreachable!("it was just made"),
        }
    }

    /// Gives its height, and adds to `entries` all that are in it and beneath it.
    fn measure(&self, entries: &mut usize) -> Result<usize, ArchiveError> {
        *entries += self.children.len();
        Limit::StackEntries.check(*entries)?;
        self.children.values().try_fold(0, |height, item| match item {
            Item::Directory(directory) => Ok(height.max(directory.measure(entries)? + 1)),
            Item::Leaf(_) => Ok(height),
        })
    }
}

pub(super) fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}
