use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::tempfile;

use super::*;

const BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
enum Change {
    Write(Range<usize>, u8),
    Discard(Range<usize>),
    Seal,
}

fn change() -> impl Strategy<Value = Change> {
    let range = || (0..BYTES, 0..300_000_usize).prop_map(|(start, bytes)| start..BYTES.min(start + bytes));
    prop_oneof![
        (range(), any::<u8>()).prop_map(|(range, byte)| Change::Write(range, byte)),
        range().prop_map(Change::Discard),
        Just(Change::Seal),
    ]
}

fn disk_of(content: &[u8]) -> Disk {
    let raw = tempfile().unwrap();
    raw.write_all_at(content, 0).unwrap();
    Disk::open([Layer::import(&raw, tempfile().unwrap()).unwrap().file], tempfile().unwrap()).unwrap()
}

fn files(disk: &Disk) -> Vec<File> {
    disk.layers.iter().map(|layer| layer.file.try_clone().unwrap()).collect()
}

fn content(files: Vec<File>) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![1; BYTES];
    Disk::open(files, tempfile().unwrap())?.read_at(&mut bytes, 0).map(|()| bytes)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_seal_keeps_the_disk_as_it_was(changes in prop::collection::vec(change(), 150)) {
        let mut expected = [vec![7; BYTES / 2], vec![0; BYTES / 2]].concat();
        let (mut disk, mut snapshots) = (disk_of(&expected), Vec::new());
        for change in changes {
            match change {
                Change::Write(range, byte) => {
                    expected[range.clone()].fill(byte);
                    disk.write_at(&expected[range.clone()], range.start as u64).unwrap();
                }
                Change::Discard(range) => {
                    disk.discard(range.start as u64, range.len() as u64).unwrap();
                    expected[range].fill(0);
                }
                Change::Seal => {
                    if disk.layers.len() == MAX_LAYERS {
                        prop_assert!(disk.merge(tempfile().unwrap()).unwrap() < MAX_LAYERS / 2);
                    }
                    disk.seal(tempfile().unwrap()).unwrap();
                    snapshots.push((files(&disk), expected.clone()));
                }
            }
        }
        let mut now = vec![1; BYTES];
        disk.read_at(&mut now, 0).unwrap();
        prop_assert!(now == expected && snapshots.len() > MAX_LAYERS);
        for (files, then) in snapshots {
            prop_assert!(content(files).unwrap() == then);
        }
    }
}

#[test]
fn damage_anywhere_in_a_layer_is_noticed() {
    let disk = disk_of(&[vec![7; 4096], vec![0; BYTES - 4096]].concat());
    let file = &disk.layers[0].file;
    for at in (0..4096).step_by(1000).chain(4096..file.metadata().unwrap().len()) {
        let byte = layer::read(file, at, 1).unwrap()[0];
        file.write_all_at(&[byte ^ 2], at).unwrap();
        assert!(matches!(content(files(&disk)), Err(Error::Damaged(_) | Error::UnknownVersion(_))), "{at}");
        file.write_all_at(&[byte], at).unwrap();
    }
}

/// Every other block is in the upper layer, so a read of all takes the mappings.
fn scattered() -> (Vec<File>, Vec<u8>) {
    let mut expected: Vec<_> = (1..=251).cycle().take(BYTES).collect();
    let mut disk = disk_of(&expected);
    for at in (4096..BYTES).step_by(8192) {
        expected[at..at + 4096].reverse();
        disk.write_at(&expected[at..at + 4096], at as u64).unwrap();
    }
    disk.seal(tempfile().unwrap()).unwrap();
    (files(&disk), expected)
}

#[test]
fn damage_is_noticed_in_a_scattered_read() {
    let (files, _) = scattered();
    files[1].write_all_at(&[0], 5000).unwrap();
    assert!(matches!(content(files), Err(Error::Damaged(_))));
}

#[test]
fn a_layer_that_fails_under_its_mapping_is_an_error() {
    // Whole pages that are gone raise a signal, and a part of one reads as zeros.
    for lost_bytes in [BYTES as u64 / 2, 100] {
        let ((files, expected), mut bytes) = (scattered(), vec![0; BYTES]);
        let disk = Disk::open_shared(files, tempfile().unwrap(), 0).unwrap();
        disk.read_at(&mut bytes, 0).unwrap();
        assert!(bytes == expected);
        disk.layers[1].file.set_len(BYTES as u64 - lost_bytes).unwrap();
        assert!(matches!(disk.read_at(&mut bytes, 0), Err(Error::Io(_))));
    }
}

#[test]
fn a_layer_fits_only_the_chain_that_it_was_made_on() {
    let [one, other] = [1, 2].map(|byte| {
        let mut disk = disk_of(&vec![byte; BYTES]);
        disk.seal(tempfile().unwrap()).unwrap();
        files(&disk)
    });
    let mixed = one.into_iter().take(1).chain(other.into_iter().skip(1));
    assert!(matches!(content(mixed.collect()), Err(Error::Foreign(1))));
}
