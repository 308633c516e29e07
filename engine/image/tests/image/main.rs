//! Tests through the public API. Those that mount need root.

mod archives;
mod bad_archives;
mod bucket;
mod disks;
mod folder_store;
mod folders;
mod kernel;
mod layers;
mod stacks;
mod store;
mod trees;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use dsec_image::objects::{Folder, LAYERS, ObjectStore};
use dsec_image::{Config, Error, Image, Store};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};
use tempfile::TempDir;

const PROJECT: &str = "default";

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0xd5ec);
    ProptestConfig { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..Default::default() }
}

fn an_hour_ago() -> SystemTime {
    SystemTime::now() - Duration::from_hours(1)
}

/// A store of its own, with room beside it for other files.
struct Fixture {
    directory: TempDir,
    objects: Arc<dyn ObjectStore>,
    store: Store,
    /// Makes the object with a key an hour old.
    make_old: Box<dyn Fn(&str) + Sync>,
}

impl Fixture {
    fn new() -> Self {
        Self::inside(&std::env::temp_dir())
    }

    fn inside(parent: &Path) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        let root = directory.path().join("store");
        let objects = Arc::new(Folder::new(&root));
        let make_old =
            move |key: &str| fs::File::open(root.join(key)).unwrap().set_modified(an_hour_ago()).unwrap();
        Self { directory, store: Store::on(objects.clone()).unwrap(), objects, make_old: Box::new(make_old) }
    }

    fn on_a_bucket() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let objects = Arc::new(bucket::BucketStore::new(directory.path().join("store/tmp")));
        let bucket = objects.bucket.clone();
        let make_old = move |key: &str| bucket.backdate(key, an_hour_ago());
        Self { directory, store: Store::on(objects.clone()).unwrap(), objects, make_old: Box::new(make_old) }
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
        let list = |page: Option<&str>| self.objects.list(LAYERS, page).unwrap();
        let pages = std::iter::successors(Some(list(None)), |page| Some(list(Some(page.next.as_ref()?))));
        (pages.map(|page| page.names.len()).sum(), self.objects.condemned().unwrap().len())
    }

    #[track_caller]
    fn assert_empty(&self) {
        assert_eq!(self.store.images(PROJECT).unwrap(), []);
        assert_eq!(self.layer_counts(), (0, 0));
        assert_eq!(self.objects.claimed().unwrap(), []);
        assert_eq!(self.count("store/tmp"), 0);
    }
}
