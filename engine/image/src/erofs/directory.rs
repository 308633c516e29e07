//! Directory bodies: each block holds fixed-size records, then their names.

use super::BLOCK_BYTES;
use super::read::field;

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

/// The names in a body, less `.` and `..`, each with its nid.
pub(super) fn decode(body: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let name_offset = |record: &[u8]| field(record, 8).map(|bytes| usize::from(u16::from_le_bytes(bytes)));
    let mut entries = Vec::new();
    for block in body.chunks(BLOCK_BYTES) {
        let mut end = block.iter().rposition(|&byte| byte != 0)? + 1;
        for record in block.get(..name_offset(block)?)?.rchunks(RECORD_BYTES) {
            let start = name_offset(record)?;
            entries.push((block.get(start..end)?, u64::from_le_bytes(field(record, 0)?)));
            end = start;
        }
    }
    entries.retain(|(name, _)| !matches!(*name, b"." | b".."));
    Some(entries)
}
