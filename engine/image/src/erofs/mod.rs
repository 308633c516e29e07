//! The EROFS on-disk format, in the subset that every kernel with EROFS mounts. Only sparse files need a feature.
//!
//! ```text
//! │ superblock │ file data, in archive order │ inodes, small bodies inline │ large bodies │
//!   block 0                                   └───────────────── metadata ───────────────┘
//! ```
//!
//! A body is the content of a directory or symlink. Metadata comes last because only the end of the
//! archive completes it. File data is never inlined, as DAX maps whole blocks.

mod directory;
mod holes;
mod inode;
mod metadata;
mod read;
pub(crate) mod xattr;

pub(crate) use holes::Holes;
pub(crate) use metadata::Metadata;
pub(crate) use read::read_tree;

pub(crate) const BLOCK_BYTES: usize = 4096;

/// The block at a byte offset.
pub(crate) fn block_at(offset: u64) -> u32 {
    u32::try_from(offset / BLOCK_BYTES as u64).expect("the limits keep a layer far below 16 TiB")
}

pub(crate) struct Superblock {
    pub root_nid: u16,
    pub inodes: u64,
    pub blocks: u32,
    pub first_metadata_block: u32,
    pub uuid: [u8; 16],
    pub has_holes: bool,
}

impl Superblock {
    /// Returns block 0.
    pub fn encode(&self) -> Vec<u8> {
        const OFFSET: usize = 1024;
        const MAGIC: u32 = 0xe0f5_e1e2;
        const COMPAT_MTIME: u32 = 0x2;
        const INCOMPAT_CHUNKED_FILE: u32 = 0x4;
        const BLOCK_BITS: u8 = 12;

        let mut block = vec![0; OFFSET];
        block.extend(MAGIC.to_le_bytes());
        block.extend([0; 4]); // No checksum: the blob has one for every chunk.
        block.extend(COMPAT_MTIME.to_le_bytes());
        block.extend([BLOCK_BITS, 0]);
        block.extend(self.root_nid.to_le_bytes());
        block.extend(self.inodes.to_le_bytes());
        block.extend([0; 12]); // No build time, so that equal archives give equal layers.
        block.extend(self.blocks.to_le_bytes());
        block.extend(self.first_metadata_block.to_le_bytes());
        block.extend([0; 4]); // No shared xattrs.
        block.extend(self.uuid);
        block.extend([0; 16]); // No name.
        block.extend(if self.has_holes { INCOMPAT_CHUNKED_FILE } else { 0 }.to_le_bytes());
        block.resize(BLOCK_BYTES, 0);
        block
    }
}
