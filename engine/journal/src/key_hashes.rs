//! The hashes of keys, by which a gateway asks every node about many keys at little cost.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

/// It is part of the protocol, and must be the same in every version.
pub fn key_hash(key: &str) -> u64 {
    u64::from_le_bytes(*blake3::hash(key.as_bytes()).as_bytes().first_chunk().expect("it has 32 bytes"))
}

/// Each is counted, since two keys may share one.
#[derive(Debug, Default)]
pub struct KeyHashes(HashMap<u64, u32>);

impl KeyHashes {
    pub fn add(&mut self, key: &str) {
        *self.0.entry(key_hash(key)).or_default() += 1;
    }

    pub fn remove(&mut self, key: &str) {
        match self.0.entry(key_hash(key)) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(count) => _ = count.remove(),
            Entry::Vacant(_) => {}
        }
    }

    pub fn contains(&self, hash: u64) -> bool {
        self.0.contains_key(&hash)
    }
}
