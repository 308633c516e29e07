//! One pass from a root tar to a layer. File data goes straight out; only the tree stays in memory.

use std::io::Read;

use crate::archive::Reader;
use crate::blob::{BlobWriter, Sections};
use crate::entry::{Entry, Kind};
use crate::erofs::{self, BLOCK_BYTES, Metadata};
use crate::tree::{Children, Content, Node, ROOT, Tree};
use crate::{ArchiveError, Error, Layer, Limit};

/// How a tar says what it does to the layers below it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notation {
    /// It does not: it is a whole file system.
    Root,
    /// As overlayfs does. Only for tars that dsec made.
    Overlay,
}

impl Notation {
    /// overlayfs obeys its xattrs, so an archive could use them to hide or redirect other layers' files.
    fn allows(self, xattr: &[u8]) -> bool {
        let is_marker = matches!(xattr, b"trusted.overlay.opaque" | b"trusted.overlay.redirect");
        !xattr.starts_with(b"trusted.overlay.") || (self == Self::Overlay && is_marker)
    }
}

pub(crate) fn tar_to_layer(tar: impl Read, notation: Notation, mut out: BlobWriter) -> Result<Layer, Error> {
    out.pad_to(BLOCK_BYTES as u64)?; // Room for the superblock.
    let tree = match Reader::new(tar) {
        Err(Error::BadArchive(ArchiveError::Empty)) if notation == Notation::Overlay => Tree::new(),
        archive => copy_files(&mut archive?, notation, &mut out)?,
    };
    if notation == Notation::Root
        && let Some(format) = tree.nodes[ROOT].children().and_then(image_archive_format)
    {
        return Err(ArchiveError::NotRootFileSystem(format).into());
    }

    let metadata_start = out.position();
    let metadata = Metadata::write(&tree, &mut out)?;
    let implied_start = out.position();
    out.write(&tree.implied_directories())?;
    let implied_directories = implied_start..out.position();
    out.align(BLOCK_BYTES)?;
    let size_bytes = out.position();
    Limit::TotalBytes.check(size_bytes)?;

    let sections = Sections { metadata: metadata_start..size_bytes, implied_directories };
    out.finish(sections, |content| metadata.superblock(size_bytes, uuid(content)).encode())
}

fn copy_files(archive: &mut Reader, notation: Notation, out: &mut BlobWriter) -> Result<Tree, Error> {
    let mut tree = Tree::new();
    while let Some(Entry { path, kind, attributes, mut xattrs }) = archive.next_entry()? {
        xattrs.retain(|name, _| notation.allows(name));
        let content = match kind {
            Kind::HardLink { target } => {
                tree.hard_link(&path, &target)?;
                continue;
            }
            Kind::File { size_bytes } => {
                Limit::TotalBytes.check(out.position().saturating_add(size_bytes))?;
                let first_block = erofs::block_at(out.position());
                archive.copy_data(|piece| out.write(piece))?;
                out.align(BLOCK_BYTES)?;
                Content::File { first_block, size_bytes }
            }
            Kind::Directory => Content::Directory { children: Children::new(), implied: false },
            Kind::Symlink { target } => Content::Symlink(target.into()),
            Kind::CharDevice(device) => Content::CharDevice(device),
            Kind::BlockDevice(device) => Content::BlockDevice(device),
            Kind::Fifo => Content::Fifo,
        };
        tree.insert(&path, Node { content, attributes, xattrs: erofs::xattr::encode(&xattrs)? })?;
    }
    Ok(tree)
}

/// Recognises, by its top level, a tar that holds an image's manifest and layers instead of its files.
fn image_archive_format(root: &Children) -> Option<&'static str> {
    let has = |name: &str| root.contains_key(name.as_bytes());
    let is_digest = |name: &[u8]| {
        let name = name.strip_prefix(b"sha256:").unwrap_or(name);
        name.get(..64).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
    };
    let is_oci_layout = has("oci-layout") && has("index.json");
    if has("manifest.json")
        && (is_oci_layout || has("repositories") || root.keys().any(|name| is_digest(name)))
    {
        Some("a `docker save` archive")
    } else {
        is_oci_layout.then_some("an OCI image layout")
    }
}

/// A version 8 UUID. It is never null, which overlayfs needs to tell one lower layer from another.
fn uuid(content: blake3::Hash) -> [u8; 16] {
    let mut uuid = std::array::from_fn(|index| content.as_bytes()[index]);
    uuid[6] = uuid[6] & 0x0f | 0x80;
    uuid[8] = uuid[8] & 0x3f | 0x80;
    uuid
}
