//! Tests through the public API. Those that mount need root.

mod archives;
mod bad_archives;
mod disks;
mod folders;
mod kernel;
mod layers;
mod stacks;
mod store;
mod trees;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use dsec_image::{Config, Error, Image, Store};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use tempfile::TempDir;

const PROJECT: &str = "default";

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0xd5ec);
    ProptestConfig { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..Default::default() }
}

/// A store of its own, with room beside it for other files.
struct Fixture {
    directory: TempDir,
    store: Store,
}

impl Fixture {
    fn new() -> Self {
        Self::inside(&std::env::temp_dir())
    }

    fn inside(parent: &Path) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        Self { store: Store::open(&directory.path().join("store")).unwrap(), directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn import(&self, name: &str, tar: impl Read) -> Result<Image, Error> {
        self.store.import(PROJECT, name, tar, Config::default())
    }

    fn extract(&self, image: &Image) -> Result<PathBuf, Error> {
        let path = self.path("layer.erofs");
        self.store.extract(&image.layers[0].digest, &path).map(|()| path)
    }

    fn count(&self, directory: &str) -> usize {
        fs::read_dir(self.path(directory)).unwrap().count()
    }

    #[track_caller]
    fn assert_empty(&self) {
        assert_eq!(self.store.images(PROJECT).unwrap(), []);
        assert_eq!(["store/layers", "store/condemned", "store/tmp"].map(|name| self.count(name)), [0; 3]);
    }
}
