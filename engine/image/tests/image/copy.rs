//! Copying a store.

use std::time::Duration;

use dsec_image::store::{Checkpoint, CheckpointPart};
use dsec_image::{Config, Store};

use crate::bucket::on_s3;
use crate::store::{import, tar};
use crate::{Fixture, PROJECT};

fn copy(from: &Store, to: &Store) -> (u64, u64) {
    let copied = from.copy_to(to).unwrap();
    assert!(copied.kept.is_empty() && copied.damaged.is_empty(), "{copied:?}");
    (copied.records, copied.layers)
}

#[test]
fn a_store_goes_to_a_bucket_and_back_whole() {
    on_s3(|bucket| {
        let (first, last) = (Fixture::new(), Fixture::new());
        let base = import(&first, "example.com/base:1", 600_000);
        let pack =
            first.store.add_layer("a/b", "pack", &base.layers, &tar(7)[..], Config::default()).unwrap();
        first.store.save_profile(&base.layers[0].digest, &[2, 1]).unwrap();
        let checkpoint = first.store.add_checkpoint("a/b", "point", |draft| {
            let files = draft.add(&base.layers, Some(&tar(9)[..]))?;
            let parts = vec![CheckpointPart { own: files[1..].into(), files, state: Vec::new() }];
            Ok(Checkpoint { expires_unix_s: 1e12, ends_with_sandbox: false, parts, manifest: vec![1, 2] })
        });
        checkpoint.unwrap();

        assert_eq!(copy(&first.store, &bucket.store), (3, 3));
        assert_eq!(copy(&first.store, &bucket.store), (0, 0));
        assert_eq!(copy(&bucket.other, &last.store), (3, 3));

        assert_eq!(last.store.images("a/b").unwrap(), [base.clone(), pack]);
        assert_eq!(last.store.checkpoint("a/b", "point").unwrap().unwrap().manifest, [1, 2]);
        assert_eq!(last.store.profile(&base.layers[0].digest), Some(vec![2, 1]));
        for layer in first.objects.layers().unwrap() {
            assert!(last.read_layer(&layer) == first.read_layer(&layer));
        }
    });
}

#[test]
fn a_damaged_image_is_named_and_a_newer_one_is_kept() {
    let (from, to) = (Fixture::new(), Fixture::new());
    let [whole, damaged, _] =
        [("whole", 1), ("damaged", 600_000), ("both", 2)].map(|(name, size)| import(&from, name, size));
    let mut bytes = from.read_layer(&damaged.layers[0].digest);
    bytes[1000] ^= 1;
    from.write_layer(&damaged.layers[0].digest, &bytes);
    // Records have times in whole seconds.
    std::thread::sleep(Duration::from_secs(1));
    let newer = import(&to, "both", 3);

    let copied = from.store.copy_to(&to.store).unwrap();
    assert_eq!(copied.kept, ["images/default/both.json"]);
    assert_eq!(Vec::from_iter(copied.damaged.iter().map(|(key, _)| key)), ["images/default/damaged.json"]);
    assert_eq!(to.store.images(PROJECT).unwrap(), [newer, whole]);
}
