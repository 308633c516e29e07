//! Directory bodies: each block holds fixed-size records, then their names.

use super::BLOCK_BYTES;

const RECORD_BYTES: usize = 12;

pub(super) struct Dirent<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub file_type: u8,
}

/// The last block is not padded.
pub(super) fn encode(mut entries: Vec<Dirent>) -> Vec<u8> {
    // Lookup is a binary search. Even `.` and `..` take their place in byte order, after names like `#a`.
    entries.sort_by_key(|entry| entry.name);
    let mut body = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used_bytes = 0;
        let fitting = rest.iter().take_while(|entry| {
            used_bytes += RECORD_BYTES + entry.name.len();
            used_bytes <= BLOCK_BYTES
        });
        let (block, later) = rest.split_at(fitting.count());
        body.resize(body.len().next_multiple_of(BLOCK_BYTES), 0);
        encode_block(block, &mut body);
        rest = later;
    }
    body
}

fn encode_block(entries: &[Dirent], body: &mut Vec<u8>) {
    let mut name_offset = entries.len() * RECORD_BYTES;
    for entry in entries {
        body.extend(entry.nid.to_le_bytes());
        body.extend(u16::try_from(name_offset).expect("the entries fit in a block").to_le_bytes());
        body.extend([entry.file_type, 0]);
        name_offset += entry.name.len();
    }
    body.extend(entries.iter().flat_map(|entry| entry.name));
}
