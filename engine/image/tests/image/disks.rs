//! Disks in the store, against a flat model.

use std::fs::File;
use std::ops::Range;

use dsec_image::disk::{self, Disk, MAX_LAYERS};
use dsec_image::{Config, Image};
use proptest::prelude::*;

use crate::{Fixture, PROJECT, seeded};

const BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
enum Change {
    Write(Range<usize>, u8),
    Discard(Range<usize>),
    /// Packs the disk, and goes on in a new one of that image.
    Snapshot,
}

fn change() -> impl Strategy<Value = Change> {
    let range = || (0..BYTES, 0..19_u32).prop_map(|(start, bits)| start..BYTES.min(start + (1 << bits)));
    prop_oneof![
        3 => (range(), 0..4_u8).prop_map(|(range, byte)| Change::Write(range, byte)),
        1 => range().prop_map(Change::Discard),
        2 => Just(Change::Snapshot),
    ]
}

fn raw_disk() -> Vec<u8> {
    [&[0; 510][..], &[0x55, 0xaa], &vec![7; BYTES / 2 - 512], &vec![0; BYTES / 2]].concat()
}

impl Fixture {
    fn open_disk(&self, image: &Image, max_top_bytes: u64) -> Disk {
        let open = |layer: &dsec_image::Layer| {
            let path = self.path(&layer.digest.to_string());
            if !path.exists() {
                self.store.extract(&layer.digest, &path).unwrap();
            }
            File::open(path).unwrap()
        };
        Disk::open_shared(image.layers.iter().map(open), tempfile::tempfile().unwrap(), max_top_bytes)
            .unwrap()
    }

    fn pack_disk(&self, image: &Image, disk: &Disk) -> Image {
        let (kept, mut changes) = (disk::layers_to_keep(&image.layers), Vec::new());
        disk.export(kept, &mut changes).unwrap();
        self.store
            .add_disk_layer(PROJECT, "disk", &image.layers[..kept], &*changes, Config::default())
            .unwrap()
    }
}

fn content(disk: &Disk) -> Vec<u8> {
    let mut bytes = vec![1; BYTES];
    disk.read_at(&mut bytes, 0).unwrap();
    bytes
}

proptest! {
    #![proptest_config(seeded(3))]

    #[test]
    fn writes_discards_snapshots_and_merges_agree_with_a_flat_disk(changes in prop::collection::vec(change(), 240)) {
        let (fixture, mut model, mut merges) = (Fixture::new(), raw_disk(), 0);
        let mut image = fixture.import("disk", &*model).unwrap();
        let mut disk = fixture.open_disk(&image, u64::MAX);
        for change in changes {
            match change {
                Change::Write(range, byte) => {
                    model[range.clone()].fill(byte);
                    disk.write_at(&model[range.clone()], range.start as u64).unwrap();
                }
                Change::Discard(range) => {
                    disk.discard(range.start as u64, range.len() as u64).unwrap();
                    model[range].fill(0);
                }
                Change::Snapshot => {
                    prop_assert!(content(&disk) == model);
                    let packed = fixture.pack_disk(&image, &disk);
                    merges += usize::from(packed.layers.len() < image.layers.len());
                    prop_assert!(packed.layers.len() <= MAX_LAYERS && packed.layers[0] == image.layers[0]);
                    (disk, image) = (fixture.open_disk(&packed, u64::MAX), packed);
                    prop_assert!(content(&disk) == model);
                }
            }
        }
        prop_assert!(merges > 0);
    }

    #[test]
    fn no_stream_of_changes_makes_an_image_that_does_not_open(flips in prop::collection::vec((0..34_usize, any::<u8>()), 40)) {
        let fixture = Fixture::new();
        let base = fixture.import("base", &*raw_disk()).unwrap();
        let (mut disk, mut sound) = (fixture.open_disk(&base, u64::MAX), Vec::new());
        disk.discard(512, 512).and_then(|()| disk.write_at(&[9; 600], 4096)).unwrap();
        disk.export(1, &mut sound).unwrap();
        for (at, byte) in flips {
            let mut changes = sound.clone();
            changes[at] = byte;
            if let Ok(image) = fixture.store.add_disk_layer(PROJECT, "disk", &base.layers, &*changes, Config::default()) {
                content(&fixture.open_disk(&image, 0));
            }
        }
    }
}

#[test]
fn the_limit_counts_what_the_top_holds_now() {
    let fixture = Fixture::new();
    let mut disk = fixture.open_disk(&fixture.import("disk", &*raw_disk()).unwrap(), 1000);
    for offset in [0, 0, 200] {
        disk.write_at(&[1; 800], offset).unwrap();
    }
    assert!(matches!(disk.write_at(&[1], 5000), Err(disk::Error::OverLimit)));
    disk.discard(999, 4096).unwrap();
    disk.write_at(&[1], 5000).unwrap();
}

#[test]
fn neither_kind_of_layer_passes_for_the_other() {
    let fixture = Fixture::new();
    let mut tar = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    tar.append_data(&mut header, "dsecdisk", &[][..]).unwrap();
    for (source, is_disk) in [(raw_disk(), true), (tar.into_inner().unwrap(), false)] {
        let image = fixture.import("either", &*source).unwrap();
        let file = File::open(fixture.extract(&image).unwrap()).unwrap();
        assert_eq!((disk::is_disk_layer(&file).unwrap(), image.disk_bytes().is_some()), (is_disk, is_disk));
    }
}
