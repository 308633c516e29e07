//! Tests through the public API. Those that mount need root.

mod archives;
mod bad_archives;
mod bucket;
mod copy;
mod disks;
mod folder_store;
mod folders;
mod housekeeping;
mod kernel;
mod layers;
mod stacks;
mod store;
mod threefs;
mod trees;

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsec_image::objects::{Folder, ObjectStore};
use dsec_image::{Config, Digest, Error, Image, Store};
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
    objects: Arc<dyn ObjectStore>,
    store: Store,
    /// The same store, as another node has it.
    other_objects: Arc<dyn ObjectStore>,
    other: Store,
}

impl Fixture {
    fn new() -> Self {
        Self::inside(&std::env::temp_dir())
    }

    fn inside(parent: &Path) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        let [here, there] = [(); 2].map(|()| Arc::new(Folder::new(&directory.path().join("store"))));
        Self::on(directory, here, there)
    }

    fn on(directory: TempDir, objects: Arc<dyn ObjectStore>, other_objects: Arc<dyn ObjectStore>) -> Self {
        let [store, other] = [&objects, &other_objects].map(|objects| Store::on(objects.clone()).unwrap());
        Self { directory, objects, store, other_objects, other }
    }

    fn read_layer(&self, layer: &Digest) -> Vec<u8> {
        let blob = self.objects.open_layer(layer).unwrap().unwrap();
        let mut bytes = vec![0; blob.size_bytes().unwrap().try_into().unwrap()];
        blob.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn write_layer(&self, layer: &Digest, bytes: &[u8]) {
        let blob = self.objects.stage("test").unwrap();
        blob.file().write_all(bytes).unwrap();
        self.objects.replace_layer(layer, blob).unwrap();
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

    /// How many layers are at their keys, and how many are condemned.
    fn layer_counts(&self) -> (usize, usize) {
        (self.objects.layers().unwrap().len(), self.objects.condemned(None).unwrap().len())
    }

    #[track_caller]
    fn assert_empty(&self) {
        assert_eq!(self.store.images(PROJECT).unwrap(), []);
        assert_eq!(self.layer_counts(), (0, 0));
        assert_eq!(self.objects.claimed().unwrap(), []);
        assert_eq!(self.count("store/tmp"), 0);
    }
}
