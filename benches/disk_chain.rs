//! Cached reads of a layered disk: through a chain of 16 layers, through one, and from a plain file.
//!
//! All three hold the same bytes. They take turns, and each figure is the median of its turns. A guest
//! caches what it has read, so one pass through a disk that has just been opened is measured too.

use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use dsec_image::disk::Disk;
use dsec_image::{Config, Image, Store};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

type Read<'a> = &'a dyn Fn(&mut [u8], u64) -> Result<()>;

const DISK_BYTES: usize = 256 << 20;
const BLOCK_BYTES: usize = 4096;
const LAYERS: usize = 16;
/// Each layer but the lowest writes this much, so together they write about a third of the disk.
const LAYER_BYTES: usize = DISK_BYTES / 32;
const TURNS: usize = 15;
const TURN: Duration = Duration::from_millis(100);
const TARGET: f64 = 0.7;

/// How layers write: each write has 2^n blocks, with n below this.
const SCATTERS: [(&str, usize); 2] = [("4 KiB to 1 MiB", 9), ("4 KiB", 1)];
const LONG_BYTES: usize = 256 << 10;
const READS: [(&str, usize); 2] = [("4 KiB", BLOCK_BYTES), ("256 KiB", LONG_BYTES)];

fn main() -> Result<()> {
    println!("| The layers' writes | Reads | A plain file | One layer | 16 layers | Target: {TARGET} |");
    println!("|---|---|---|---|---|---|");
    for (writes, spread) in SCATTERS {
        let folder = tempfile::tempdir_in("/var/tmp")?;
        let store = Store::open(&folder.path().join("store"))?;
        let (chain, content) = make_chain(&store, folder.path(), spread)?;
        let images = [store.import("bench", "flat", &*content, Config::default())?, chain];
        let plain = tempfile::tempfile_in(folder.path())?;
        // In the steps in which a layer is written, since those decide the size of the cache's pages.
        (0..)
            .step_by(256 << 10)
            .zip(content.chunks(256 << 10))
            .try_for_each(|(at, part)| plain.write_all_at(part, at))?;

        let row = |reads: &str, measure: &dyn Fn(Read) -> Result<f64>, reopens: bool| -> Result<()> {
            let (mut disks, mut rates) = (Vec::new(), [const { Vec::new() }; 3]);
            for _ in 0..TURNS {
                if reopens || disks.is_empty() {
                    disks = images.iter().map(|it| open(&store, folder.path(), it)).collect::<Result<_>>()?;
                }
                rates[0].push(measure(&|buffer, at| Ok(plain.read_exact_at(buffer, at)?))?);
                for (disk, rates) in disks.iter().zip(&mut rates[1..]) {
                    rates.push(measure(&|buffer, at| Ok(disk.read_at(buffer, at)?))?);
                }
            }
            let [plain, one, many] =
                rates.map(|mut rates| *rates.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
            let (ratio, verdict) = (many / one, if many / one >= TARGET { "met" } else { "missed" });
            println!("| {writes} | {reads} | {plain:.0} | {one:.0} | {many:.0} ({ratio:.2}) | {verdict} |");
            Ok(())
        };
        for (reads, bytes) in READS {
            row(reads, &|read| at_random(read, bytes, &content), false)?;
        }
        row("256 KiB, the first pass", &|read| in_order(read, &content), true)?;
    }
    println!("\nIn MiB a second, measured on one thread.");
    Ok(())
}

fn make_chain(store: &Store, folder: &Path, spread: usize) -> Result<(Image, Vec<u8>)> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut content = vec![0; DISK_BYTES];
    random.fill(&mut content[512..]);
    content[510..512].copy_from_slice(&[0x55, 0xaa]);
    let mut image = store.import("bench", "chain", &*content, Config::default())?;
    while image.layers.len() < LAYERS {
        let (mut disk, mut written, mut changes) = (open(store, folder, &image)?, 0, Vec::new());
        while written < LAYER_BYTES {
            let bytes = BLOCK_BYTES << random.usize(..spread);
            let at = BLOCK_BYTES * random.usize(1..(DISK_BYTES - bytes) / BLOCK_BYTES);
            random.fill(&mut content[at..at + bytes]);
            disk.write_at(&content[at..at + bytes], at as u64)?;
            written += bytes;
        }
        disk.export(image.layers.len(), &mut changes)?;
        image = store.add_disk_layer("bench", "chain", &image.layers, &*changes, Config::default())?;
    }
    Ok((image, content))
}

/// From whole files, as a node's cache has them.
fn open(store: &Store, folder: &Path, image: &Image) -> Result<Disk> {
    let mut files = Vec::new();
    for layer in &image.layers {
        let path = folder.join(layer.digest.to_string());
        if !path.exists() {
            store.extract(&layer.digest, &path)?;
        }
        files.push(File::open(path)?);
    }
    Ok(Disk::open_shared(files, tempfile::tempfile_in(folder)?, u64::MAX)?)
}

fn in_order(read: Read, content: &[u8]) -> Result<f64> {
    let (mut buffer, start) = (vec![0; LONG_BYTES], Instant::now());
    (0..DISK_BYTES).step_by(LONG_BYTES).try_for_each(|at| read(&mut buffer, at as u64))?;
    let rate = (DISK_BYTES >> 20) as f64 / start.elapsed().as_secs_f64();
    assert!(content.ends_with(&buffer), "a read gave other bytes");
    Ok(rate)
}

fn at_random(read: Read, bytes: usize, content: &[u8]) -> Result<f64> {
    let (mut buffer, mut count, start) = (vec![0; bytes], 0_u32, Instant::now());
    while start.elapsed() < TURN {
        let places = std::iter::repeat_with(|| bytes * fastrand::usize(..DISK_BYTES / bytes));
        let mut last = 0;
        for at in places.take(64) {
            read(&mut buffer, at as u64)?;
            (last, count) = (at, count + 1);
        }
        assert!(buffer == content[last..last + bytes], "a read gave other bytes");
    }
    Ok(f64::from(count) * bytes as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64())
}
