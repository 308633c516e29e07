//! Which chunks a layer's first users read. A profile is a hint: a wrong one costs only useless reads.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::temp::Temp;
use super::{Store, TMP};
use crate::error::IoResultExt;
use crate::{Digest, Error, record};

const PROFILES: &str = "profiles";

/// That is 1 GiB of a layer.
pub const MAX_PROFILE_CHUNKS: usize = 4096;
const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Profile {
    chunks: Vec<usize>,
}

impl Store {
    /// Chunk numbers in the order of their first use, which the layer need not have.
    /// A profile that cannot be used, for whatever reason, counts as none.
    pub fn profile(&self, layer: &Digest) -> Option<Vec<usize>> {
        let (path, mut json) = (self.profile_path(layer), Vec::new());
        File::open(&path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut json).ok()?;
        let Profile { chunks } = record::decode(&json, &path).ok()?;
        (chunks.len() <= MAX_PROFILE_CHUNKS).then_some(chunks)
    }

    pub fn save_profile(&self, layer: &Digest, chunks: &[usize]) -> Result<(), Error> {
        self.create_directory(PROFILES)?;
        let profile = Profile { chunks: chunks.iter().copied().take(MAX_PROFILE_CHUNKS).collect() };
        Temp::with_content(&self.root.join(TMP), &record::encode(&profile))?
            .publish(&self.profile_path(layer))
    }

    pub(super) fn remove_stray_profiles(&self) -> Result<(), Error> {
        for (_, layer) in self.labelled(PROFILES)? {
            let path = self.profile_path(&layer);
            if self.layer_path(&layer).try_exists().is_ok_and(|exists| !exists) {
                fs::remove_file(&path).if_found().during("delete", &path)?;
            }
        }
        Ok(())
    }

    fn profile_path(&self, layer: &Digest) -> PathBuf {
        self.root.join(PROFILES).join(layer.to_string())
    }
}
