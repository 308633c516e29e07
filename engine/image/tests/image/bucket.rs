//! A real SeaweedFS, which all the tests share, and what only a store in a bucket has.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::thread;

use dsec_image::objects::{Bucket, BucketName, ObjectStore};
use dsec_image::{Config, Store};

use crate::archives::{Tar, noise};
use crate::kernel::skip;
use crate::store::{import, tar};
use crate::{Fixture, PROJECT};

/// With its URL. It ends with this process, which holds its standard input.
static SERVER: LazyLock<Option<(Child, String)>> = LazyLock::new(|| {
    Command::new("weed").arg("version").output().ok()?;
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/seaweedfs"));
    let mut child =
        script.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let url = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("SeaweedFS starts").unwrap();
    Some((child, url))
});

/// Runs `test` on a prefix of its own, through two clients.
pub fn on_s3(test: impl FnOnce(&Fixture)) {
    static PREFIXES: AtomicU32 = AtomicU32::new(0);
    let Some((_, url)) = &*SERVER else { return skip("it needs SeaweedFS, which `make seaweedfs` installs") };
    let name = BucketName::parse(&format!("dsec/a b+c/{}", PREFIXES.fetch_add(1, Relaxed))).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let staging = directory.path().join("store/tmp");
    std::fs::create_dir_all(&staging).unwrap();
    let [here, there] = [(); 2].map(|()| client(url, name.clone(), &staging));
    test(&Fixture::on(directory, here, there));
}

fn client(url: &str, name: BucketName, staging: &Path) -> Arc<dyn ObjectStore> {
    let variables =
        [("AWS_ENDPOINT_URL", url), ("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    Arc::new(Bucket::new(name, variables.map(|(name, value)| (name.into(), value.into())), staging).unwrap())
}

#[test]
fn a_layer_that_many_add_at_once_is_kept_once_and_leaves_nothing() {
    on_s3(|fixture| {
        let tar = &tar(600_000);
        thread::scope(|scope| {
            for (number, store) in [&fixture.store, &fixture.other].repeat(3).into_iter().enumerate() {
                scope.spawn(move || {
                    store.import(PROJECT, &format!("n{number}"), &tar[..], Config::default()).unwrap()
                });
            }
        });
        assert_eq!(fixture.objects.list("layers").unwrap().len(), 1);
        for image in fixture.store.images(PROJECT).unwrap() {
            fixture.extract(&image).unwrap();
            fixture.other.remove(PROJECT, &image.name).unwrap();
        }
        assert_eq!(["layers", "claims"].map(|folder| fixture.objects.list(folder).unwrap().len()), [0, 0]);
    });
}

#[test]
fn a_reader_goes_on_in_the_blob_that_replaced_its_own() {
    on_s3(|fixture| {
        let layer = import(fixture, "a", 600_000).layers[0].digest;
        let blob = fixture.store.open_leased(&layer).unwrap();
        fixture.write_layer(&layer, &fixture.read_layer(&layer));
        blob.read(0..blob.size_bytes(), |_, _| Ok(())).unwrap();
    });
}

#[test]
fn a_layer_of_several_parts_is_whole() {
    on_s3(|fixture| {
        let tar = Tar::default().file("f", &noise(18 << 20)).finish();
        let local = Fixture::new();
        let [here, there] =
            [&local, fixture].map(|it| it.extract(&it.import("a", &tar[..]).unwrap()).unwrap());
        assert!(std::fs::read(here).unwrap() == std::fs::read(there).unwrap());
    });
}

#[test]
fn a_list_goes_on_past_its_first_page() {
    on_s3(|fixture| {
        let names = Vec::from_iter((0..1050).map(|number| format!("{number:04}")));
        thread::scope(|scope| {
            for part in names.chunks(150) {
                let put = |name| fixture.objects.put_heartbeat(&format!("many/{name}"), b"").unwrap();
                scope.spawn(move || part.iter().for_each(put));
            }
        });
        assert_eq!(fixture.objects.list("many").unwrap(), names);
    });
}

#[test]
fn a_missing_bucket_is_named_and_not_made() {
    on_s3(|fixture| {
        let (_, url) = SERVER.as_ref().unwrap();
        for _ in 0..2 {
            let error = Store::on(client(url, BucketName::parse("absent/p").unwrap(), &fixture.path("")))
                .unwrap_err();
            assert_eq!(error.to_string(), r#"cannot use s3://absent/p: the bucket "absent" does not exist"#);
        }
    });
}

#[test]
fn a_late_delete_of_an_ended_lease_spares_the_next() {
    on_s3(|fixture| {
        let layer = import(fixture, "a", 1).layers[0].digest;
        fixture.store.lease(7, &layer).unwrap();
        let ended = format!("leases/{}", fixture.objects.list("leases").unwrap()[0]);
        fixture.store.end_lease(7, &layer).unwrap();
        fixture.store.lease(7, &layer).unwrap();
        fixture.objects.delete(&ended).unwrap();
        fixture.other.remove(PROJECT, "a").unwrap();
        assert_eq!(fixture.layer_counts(), (1, 0));
    });
}
