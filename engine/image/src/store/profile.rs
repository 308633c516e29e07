//! Which chunks a layer's first users read. A profile is a hint: a wrong one costs only useless reads.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::{Digest, Error, record};

const PROFILES: &str = "profiles";

/// That is 1 GiB of a layer.
pub const MAX_PROFILE_CHUNKS: usize = 4096;
const MAX_PROFILE_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Profile {
    chunks: Vec<usize>,
}

impl Store {
    /// Chunk numbers in the order of their first use, which the layer need not have.
    /// A profile that cannot be used, for whatever reason, counts as none.
    pub fn profile(&self, layer: &Digest) -> Option<Vec<usize>> {
        let key = profile_key(layer);
        let json = self.objects.get(&key, MAX_PROFILE_BYTES).ok()??;
        let Profile { chunks } = record::decode(&json, &self.objects.locate(&key)).ok()?;
        (chunks.len() <= MAX_PROFILE_CHUNKS).then_some(chunks)
    }

    pub fn save_profile(&self, layer: &Digest, chunks: &[usize]) -> Result<(), Error> {
        let profile = Profile { chunks: chunks.iter().copied().take(MAX_PROFILE_CHUNKS).collect() };
        self.write_record(&profile_key(layer), &profile)
    }

    pub(super) fn remove_stray_profiles(&self) -> Result<(), Error> {
        let profiled = self.objects.list(PROFILES)?;
        let layers = HashSet::<Digest>::from_iter(self.objects.layers()?);
        let stray =
            profiled.iter().filter_map(|name| name.parse().ok()).filter(|layer| !layers.contains(layer));
        self.for_each(stray, |layer| self.objects.delete(&profile_key(&layer))).map(drop)
    }
}

fn profile_key(layer: &Digest) -> String {
    format!("{PROFILES}/{layer}")
}
