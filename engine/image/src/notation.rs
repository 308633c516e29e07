//! How a layer says what it does to the layers below it, in a tar and in a tree.
//!
//! | Meaning | In an OCI tar | In a layer, as overlayfs reads it |
//! |---|---|---|
//! | `x` is deleted | `.wh.x` | A character device 0:0 |
//! | What was in `d` is deleted | `d/.wh..wh..opq` | The xattr [`OPAQUE`] on `d` |
//! | `d` was renamed | | The xattr [`REDIRECT`] on `d` |
//! | A hard link to a file below | A hard link | A symlink with the xattr [`LINK_BELOW`], for a fix-up to cover |

use crate::entry::{Attributes, Device, Xattrs};
use crate::erofs::xattr;
use crate::tree::{Content, Node, NodeId, Tree};
use crate::{ArchiveError, Error};

const OVERLAY_XATTRS: &[u8] = b"trusted.overlay.";
const OPAQUE: &[u8] = b"trusted.overlay.opaque";
const REDIRECT: &[u8] = b"trusted.overlay.redirect";
/// Without this, overlayfs lists the whiteouts of a directory that no other layer has.
const ORIGIN: &[u8] = b"trusted.overlay.origin";
/// Ours. Its prefix keeps it out of reach of both archives and sandboxes.
const LINK_BELOW: &[u8] = b"trusted.overlay.dsec-link";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notation {
    /// The tar is a whole file system, and says nothing of other layers.
    Root,
    Oci,
    /// Only for tars that dsec made.
    Overlay,
}

impl Notation {
    /// overlayfs obeys its xattrs, so an archive could use them to hide or redirect other layers' files.
    pub fn allows(self, xattr: &[u8]) -> bool {
        !xattr.starts_with(OVERLAY_XATTRS) || (self == Self::Overlay && matches!(xattr, OPAQUE | REDIRECT))
    }
}

/// The `.wh.` entries of an OCI tar. They delete only what is below, wherever in the tar they come.
#[derive(Default)]
pub(crate) struct Deletions {
    names: Vec<(NodeId, Box<[u8]>)>,
    emptied: Vec<NodeId>,
}

impl Deletions {
    /// Takes note of `path` if it is a marker, and says whether it is.
    pub fn note(&mut self, path: &[u8], tree: &mut Tree) -> Result<bool, ArchiveError> {
        let name = path.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
        let Some(deleted) = name.and_then(|name| name.strip_prefix(b".wh.")) else { return Ok(false) };
        if matches!(deleted, b"" | b"." | b"..") {
            return Err(ArchiveError::bad_entry(path, "it is a whiteout of no name"));
        }
        tree.charge(deleted.len())?;
        match tree.locate(path) {
            Ok((directory, _)) if deleted == b".wh..opq" => self.emptied.push(directory),
            // The other `.wh..wh.` names are the bookkeeping of AUFS.
            Ok(_) if deleted.starts_with(b".wh.") => {}
            Ok((directory, _)) => self.names.push((directory, deleted.into())),
            // Some builders list the former children of a directory that became a file.
            Err(ArchiveError::BadEntry { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    pub fn apply(mut self, tree: &mut Tree) -> Result<(), Error> {
        for (directory, name) in self.names {
            let Some(id) = tree.child(directory, &name) else {
                tree.add(directory, &name, Node::whiteout());
                continue;
            };
            // Deleted and made anew: nothing of the old directory is left, not even its mode.
            if let Content::Directory { implied, .. } = &mut tree.nodes[id].content {
                *implied = false;
                self.emptied.push(id);
            }
        }
        self.emptied.sort_unstable();
        self.emptied.dedup();
        self.emptied.into_iter().try_for_each(|id| tree.nodes[id].set_xattr(OPAQUE, b"y"))
    }
}

pub(crate) fn hide_whiteouts(tree: &mut Tree) -> Result<(), Error> {
    for id in 0..tree.nodes.len() {
        let mut children = tree.nodes[id].children().into_iter().flat_map(|children| children.values());
        if children.any(|&child| tree.nodes[child].is_whiteout()) {
            tree.nodes[id].set_xattr(ORIGIN, b"")?;
        }
    }
    Ok(())
}

impl Node {
    pub fn whiteout() -> Self {
        let content = Content::CharDevice(Device { major: 0, minor: 0 });
        Self { content, attributes: Attributes::default(), xattrs: Box::default() }
    }

    pub fn link_below(target: &[u8]) -> Result<Self, Error> {
        let mut node = Self { content: Content::Symlink(target.into()), ..Self::whiteout() };
        node.set_xattr(LINK_BELOW, b"").map(|()| node)
    }

    pub fn is_whiteout(&self) -> bool {
        matches!(self.content, Content::CharDevice(Device { major: 0, minor: 0 }))
    }

    pub fn is_opaque(&self) -> bool {
        self.xattr(OPAQUE).is_some_and(|value| value == b"y")
    }

    /// Where the layers below have this directory: a path from the root, or a name in the same parent.
    pub fn redirect(&self) -> Option<Vec<u8>> {
        self.xattr(REDIRECT)
    }

    /// Has the directory at this path of the layers below show through this one, or else none.
    pub fn set_lower(&mut self, path: Option<&[u8]>) -> Result<(), Error> {
        match path {
            Some(path) => self.set_xattr(REDIRECT, path),
            None => self.set_xattr(OPAQUE, b"y"),
        }
    }

    pub fn target_below(&self) -> Option<&[u8]> {
        let Content::Symlink(target) = &self.content else { return None };
        self.xattr(LINK_BELOW).map(|_| &target[..])
    }

    /// The xattrs that a sandbox can see.
    pub fn visible_xattrs(&self) -> Xattrs {
        let mut xattrs = xattr::decode(&self.xattrs);
        xattrs.retain(|name, _| !name.starts_with(OVERLAY_XATTRS));
        xattrs
    }

    fn xattr(&self, name: &[u8]) -> Option<Vec<u8>> {
        xattr::decode(&self.xattrs).remove(name)
    }

    fn set_xattr(&mut self, name: &[u8], value: &[u8]) -> Result<(), Error> {
        let mut xattrs = xattr::decode(&self.xattrs);
        xattrs.insert(name.into(), value.into());
        self.xattrs = xattr::encode(&xattrs)?;
        Ok(())
    }
}
