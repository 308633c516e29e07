//! One pass from a tar to a layer. File data goes straight out; only the tree stays in memory.

use std::io::Read;

use crate::archive::Reader;
use crate::blob::{BlobWriter, Sections};
use crate::entry::{Entry, Kind};
use crate::erofs::{self, BLOCK_BYTES, Holes, Metadata};
use crate::notation::{self, Deletions, Notation};
use crate::tree::{Children, Content, Node, Tree};
use crate::{Error, Layer, Limit};

/// `copy_files` writes the files' data, and returns the tree that points at it.
pub(crate) fn write_layer(
    mut out: BlobWriter,
    copy_files: impl FnOnce(&mut BlobWriter) -> Result<Tree, Error>,
) -> Result<(Layer, Tree), Error> {
    out.pad_to(BLOCK_BYTES as u64)?; // Room for the superblock.
    let tree = copy_files(&mut out)?;

    let metadata_start = out.position();
    let metadata = Metadata::write(&tree, &mut out)?;
    let implied_start = out.position();
    out.write(&tree.implied_directories())?;
    let implied_directories = implied_start..out.position();
    out.align(BLOCK_BYTES)?;
    let size_bytes = out.position();
    Limit::TotalBytes.check(size_bytes)?;

    let sections = Sections { metadata: metadata_start..size_bytes, implied_directories };
    let layer = out.finish(sections, |content| metadata.superblock(size_bytes, uuid(content)).encode())?;
    Ok((layer, tree))
}

/// `plain` comes from [`crate::archive::decompress`].
pub(crate) fn copy_files(plain: impl Read, notation: Notation, out: &mut BlobWriter) -> Result<Tree, Error> {
    let mut archive = Reader::new(plain, notation)?;
    let (mut tree, mut deletions) = (Tree::new(), Deletions::default());
    while let Some(Entry { path, kind, attributes, mut xattrs }) = archive.next_entry()? {
        if notation == Notation::Oci && deletions.note(&path, &mut tree)? {
            archive.copy_data([], |_| Ok(()))?;
            continue;
        }
        let content = match kind {
            Kind::HardLink { target } if notation == Notation::Oci && tree.find(&target)?.is_none() => {
                tree.insert(&path, Node::link_below(&target)?)?;
                continue;
            }
            Kind::HardLink { target } => {
                tree.hard_link(&path, &target)?;
                continue;
            }
            Kind::File { size_bytes } => {
                let holes = Holes::plan(size_bytes, archive.extents());
                let stored_bytes = holes.as_ref().map_or(size_bytes, |holes| holes.stored_bytes(size_bytes));
                Limit::TotalBytes.check(out.position().saturating_add(stored_bytes))?;
                let first_block = erofs::block_at(out.position());
                match &holes {
                    Some(holes) => archive.copy_data(holes.stored(size_bytes), |piece| out.write(piece)),
                    None => archive.copy_data(Some(0..size_bytes), |piece| out.write(piece)),
                }?;
                out.align(BLOCK_BYTES)?;
                Content::File { first_block, size_bytes, holes: holes.map(Box::new) }
            }
            Kind::Directory => Content::Directory { children: Children::new(), implied: false },
            Kind::Symlink { target } => Content::Symlink(target.into()),
            Kind::CharDevice(device) => Content::CharDevice(device),
            Kind::BlockDevice(device) => Content::BlockDevice(device),
            Kind::Fifo => Content::Fifo,
        };
        xattrs.retain(|name, _| notation.allows(name));
        tree.insert(&path, Node { content, attributes, xattrs: erofs::xattr::encode(&xattrs)? })?;
    }
    if notation != Notation::Root {
        deletions.apply(&mut tree)?;
        notation::hide_whiteouts(&mut tree)?;
    }
    Ok(tree)
}

/// A version 8 UUID. It is never null, which overlayfs needs to tell one lower layer from another.
fn uuid(content: blake3::Hash) -> [u8; 16] {
    let mut uuid = std::array::from_fn(|index| content.as_bytes()[index]);
    uuid[6] = uuid[6] & 0x0f | 0x80;
    uuid[8] = uuid[8] & 0x3f | 0x80;
    uuid
}
