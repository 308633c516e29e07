//! A guest's memory, as private mappings of its snapshots' files.
//!
//! So a restore reads nothing until it is touched, and all VMs of one snapshot share each page until they write to
//! it. The host's page tables then show what has changed, and the next snapshot writes only that.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use dsec_linux::{Context, Error, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use serde::{Deserialize, Serialize};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use super::layout;
use crate::spec::Shape;
use crate::window::Place;

const PAGE_BYTES: usize = 4096;

/// A chunk comes whole from one file. Each can take a mapping, of which a process may have 65,530.
const MIN_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNKS: usize = 32_768;

/// With this many, a snapshot takes in all but the first, which is a template's.
const MAX_FILES: usize = 16;

/// Runs of chunks: how many, and the file that has them at their place in memory. The others are zeros.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Map(Vec<(usize, Option<usize>)>);

pub struct Ram {
    memory: GuestMemoryMmap,
    /// Where the host has mapped all of it, as one piece.
    start: usize,
    bytes: usize,
    chunk_bytes: usize,
    pagemap: File,
    files: Vec<File>,
    /// For each chunk, its file.
    owners: Vec<Option<u8>>,
    /// A snapshot has been taken since it was mapped.
    has_moved: bool,
}

impl Ram {
    pub fn new(bytes: u64) -> Result<Self> {
        let reserve = || -> io::Result<_> {
            let length = usize::try_from(bytes).map_err(io::Error::other)?;
            // SAFETY: a new mapping, at an address that the kernel chooses.
            let start = unsafe { mmap_anonymous(std::ptr::null_mut(), length, access(), private()) }?;
            let mut host = start.cast::<u8>();
            let regions = layout::ram(bytes).into_iter().map(|range| {
                let length = usize::try_from(range.end - range.start).ok()?;
                // SAFETY: the regions divide the mapping between them, and it is never unmapped.
                let region = unsafe { MmapRegionBuilder::new(length).with_raw_mmap_pointer(host) };
                host = host.wrapping_add(length);
                GuestRegionMmap::new(region.build().ok()?, GuestAddress(range.start))
            });
            let regions = regions.collect::<Option<_>>().ok_or(io::ErrorKind::InvalidInput)?;
            let chunk_bytes = length.div_ceil(MAX_CHUNKS).next_power_of_two().max(MIN_CHUNK_BYTES);
            let ram = Self {
                memory: GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?,
                start: start.expose_provenance(),
                bytes: length,
                chunk_bytes,
                pagemap: File::open("/proc/self/pagemap")?,
                files: Vec::new(),
                owners: vec![None; length.div_ceil(chunk_bytes)],
                has_moved: false,
            };
            ram.map_files().map(|()| ram)
        };
        reserve().step("reserve the guest's memory")
    }

    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    pub fn restore(&mut self, map: Map, files: Vec<File>) -> Result<()> {
        let chunks = map.0.iter().try_fold(0_usize, |sum, (count, _)| sum.checked_add(*count));
        let is_known = |file: &Option<usize>| file.is_none_or(|file| file < files.len().min(MAX_FILES + 1));
        if chunks != Some(self.owners.len()) || !map.0.iter().all(|(_, file)| is_known(file)) {
            return Err(Error::new("restore the guest's memory", "its map does not fit"));
        }
        (self.owners, self.files) = (map.owners(), files);
        self.map_files().step("map the guest's memory")
    }

    /// Writes what has changed to `file`, and changes nothing itself. The guest and its devices must stand still.
    ///
    /// The map numbers the files that it still needs in their order, with this one last.
    pub fn write(&self, file: &File) -> io::Result<(Map, Vec<usize>)> {
        file.set_len(self.bytes as u64)?;
        let newest = self.files.len();
        let mut owners = Vec::with_capacity(self.owners.len());
        for (chunk, owner) in self.owners.iter().enumerate() {
            let (offset, owner) = (chunk * self.chunk_bytes, owner.map(usize::from));
            let length = self.chunk_bytes.min(self.bytes - offset);
            let is_merged = newest >= MAX_FILES && owner > Some(0);
            owners.push(if is_merged || self.has_changed(offset, length)? {
                self.write_chunk(file, offset, length)?.then_some(newest)
            } else {
                owner
            });
        }
        let kept: Vec<_> = (0..newest).filter(|file| owners.contains(&Some(*file))).collect();
        let renumber = |file| kept.partition_point(|other| *other < file);
        let runs = owners.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0].map(renumber)));
        Ok((Map(runs.collect()), kept))
    }

    /// Takes on what [`Self::write`] gave.
    pub fn adopt(&mut self, map: &Map, kept: &[usize], newest: File) {
        let files = std::mem::take(&mut self.files).into_iter().enumerate();
        self.files =
            files.filter(|(at, _)| kept.contains(at)).map(|(_, file)| file).chain([newest]).collect();
        (self.owners, self.has_moved) = (map.owners(), true);
    }

    /// Gives up its own copies of what the last snapshot has, and so shares that with the clones.
    pub fn share(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_moved) {
            self.map_files().step("map the guest's memory")
        } else {
            Ok(())
        }
    }

    fn map_files(&self) -> io::Result<()> {
        let mut offset = 0;
        for run in self.owners.chunk_by(|a, b| a == b) {
            let length = (run.len() * self.chunk_bytes).min(self.bytes - offset);
            let (place, flags) = (self.at(offset).cast(), private() | MapFlags::FIXED);
            // SAFETY: it replaces a part of our own mapping, to which no reference points.
            unsafe {
                match run[0].map(|file| &self.files[usize::from(file)]) {
                    Some(file) => mmap(place, length, access(), flags, file, offset as u64),
                    None => mmap_anonymous(place, length, access(), flags),
                }
            }?;
            offset += length;
        }
        // Huge pages and read-ahead would each keep much that the guest never touches.
        for advice in [Advice::LinuxNoHugepage, Advice::Random] {
            // SAFETY: this advice changes no content. A kernel without huge pages refuses the first.
            let _ = unsafe { madvise(self.at(0).cast(), self.bytes, advice) };
        }
        Ok(())
    }

    /// Whether any page is ours alone, and not a file's.
    fn has_changed(&self, offset: usize, length: usize) -> io::Result<bool> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        const OF_A_FILE: u64 = 1 << 61;
        let mut entries = vec![[0; 8]; length / PAGE_BYTES];
        self.pagemap
            .read_exact_at(entries.as_flattened_mut(), ((self.start + offset) / PAGE_BYTES * 8) as u64)?;
        let mut entries = entries.into_iter().map(u64::from_ne_bytes);
        Ok(entries.any(|entry| entry & PRESENT_OR_SWAPPED != 0 && entry & OF_A_FILE == 0))
    }

    /// Leaves holes for pages of zeros, and says whether there were any others.
    fn write_chunk(&self, file: &File, mut offset: usize, length: usize) -> io::Result<bool> {
        // SAFETY: it lies in our mapping, and nothing writes to that while the guest stands still.
        let mut rest = unsafe { std::slice::from_raw_parts(self.at(offset), length) };
        let used: Vec<_> = rest.chunks(PAGE_BYTES).map(|page| page != [0; PAGE_BYTES]).collect();
        for run in used.chunk_by(|a, b| a == b) {
            let pages = rest.split_off(..run.len() * PAGE_BYTES).unwrap_or_default();
            if run[0] {
                file.write_all_at(pages, offset as u64)?;
            }
            offset += pages.len();
        }
        Ok(used.contains(&true))
    }

    fn at(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }
}

impl Map {
    fn owners(&self) -> Vec<Option<u8>> {
        let small = |file: usize| u8::try_from(file).expect("there are few files");
        self.0.iter().flat_map(|(count, file)| std::iter::repeat_n(file.map(small), *count)).collect()
    }
}

/// The layers' own files, side by side, so that all VMs share the host's one copy of each.
pub fn map_window(shape: &Shape, layers: &[(Place, File)]) -> Result<GuestMemoryMmap> {
    let map = || -> io::Result<_> {
        let size = |bytes| usize::try_from(bytes).map_err(io::Error::other);
        let zeros = MmapRegionBuilder::new(size(shape.window_bytes)?)
            .with_mmap_prot(libc::PROT_READ)
            .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        let zeros = zeros.build().map_err(io::Error::other)?;
        for (place, file) in layers {
            let at = zeros.as_ptr().wrapping_add(size(place.offset)?).cast();
            // SAFETY: the layers were laid out within the window, which is ours and not yet in use.
            unsafe {
                mmap(at, size(place.bytes)?, ProtFlags::READ, MapFlags::SHARED | MapFlags::FIXED, file, 0)
            }?;
        }
        let region = GuestRegionMmap::new(zeros, GuestAddress(layout::window(shape.memory_bytes)));
        GuestMemoryMmap::from_regions(region.into_iter().collect()).map_err(io::Error::other)
    };
    map().step("map the layers")
}

fn access() -> ProtFlags {
    ProtFlags::READ | ProtFlags::WRITE
}

fn private() -> MapFlags {
    MapFlags::PRIVATE | MapFlags::NORESERVE
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use vm_memory::Bytes;

    use super::*;

    const BYTES: usize = 2 << 20;

    fn content(ram: &Ram) -> Vec<u8> {
        let mut bytes = vec![0; BYTES];
        ram.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_snapshot_restores_what_was_there(rounds in prop::collection::vec(prop::collection::vec((0..BYTES, 0..3_u8), 0..3), 40)) {
            let (mut ram, mut expected) = (Ram::new(BYTES as u64).unwrap(), vec![0; BYTES]);
            for writes in rounds {
                for &(at, byte) in &writes {
                    ram.memory.write_obj(byte, GuestAddress(at as u64)).unwrap();
                    expected[at] = byte;
                }
                let file = tempfile::tempfile().unwrap();
                let (map, kept) = ram.write(&file).unwrap();
                ram.adopt(&map, &kept, file);
                ram.share().unwrap();
                prop_assert!(ram.files.len() <= MAX_FILES);

                let mut clone = Ram::new(BYTES as u64).unwrap();
                clone.restore(map, ram.files.iter().map(|file| file.try_clone().unwrap()).collect()).unwrap();
                prop_assert!(content(&clone) == expected);
                clone.memory.write_slice(&[9; BYTES], GuestAddress(0)).unwrap();
                prop_assert!(content(&ram) == expected);
            }
        }
    }
}
