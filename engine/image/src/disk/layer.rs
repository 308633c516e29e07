//! A read-only layer, whose data is verified when it is first used.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_linux::mapping::Mapping;

use super::Error;
use super::format::{Index, checksum};

/// Page tables take up to 1/512 of what is mapped.
const MAX_MAPPED_BYTES: u64 = 32 << 30;

#[derive(Debug)]
pub struct Layer {
    pub(super) file: File,
    pub(super) index: Index,
    /// One for each entry, or none if all are.
    verified: Box<[AtomicBool]>,
    mapping: OnceLock<Option<Mapping>>,
}

impl Layer {
    /// Reads and checks the index, but none of the data.
    pub(super) fn open(file: File) -> Result<Self, Error> {
        let index = Index::read(&file)?;
        Ok(Self { verified: index.entries.iter().map(|_| false.into()).collect(), ..Self::new(file, index) })
    }

    /// A layer whose data is known to match its checksums.
    pub(super) fn new(file: File, index: Index) -> Self {
        Self { file, index, verified: Box::default(), mapping: OnceLock::new() }
    }

    /// It is made when it is first needed. A file that cannot be mapped, or is too large, has none.
    pub(super) fn mapping(&self) -> Option<&Mapping> {
        let map = || Mapping::new(&self.file).ok().filter(|mapping| mapping.size_bytes() <= MAX_MAPPED_BYTES);
        self.mapping.get_or_init(map).as_ref()
    }

    /// The size of the disk that this is a layer of.
    pub(super) fn size_bytes(&self) -> u64 {
        self.index.disk_bytes
    }

    /// How much of the disk this layer stores.
    pub(super) fn data_bytes(&self) -> u64 {
        let stored = self.index.entries.iter().filter(|entry| entry.at.is_some());
        stored.map(|entry| entry.range.end - entry.range.start).sum()
    }

    /// Checks the data that this layer holds for `range` of the disk.
    pub(super) fn verify(&self, range: Range<u64>) -> Result<(), Error> {
        if self.verified.is_empty() {
            return Ok(());
        }
        let first = self.index.entries.partition_point(|entry| entry.range.end <= range.start);
        let entries = self.index.entries[first..].iter().take_while(|entry| entry.range.start < range.end);
        for (entry, verified) in entries.zip(&self.verified[first..]) {
            if let Some(at) = entry.at
                && !verified.load(Ordering::Relaxed)
            {
                if checksum(&read(&self.file, at, entry.range.end - entry.range.start)?) != entry.checksum {
                    return Err(Error::Damaged("its data does not match its checksum"));
                }
                verified.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}

/// Reads at most an entry's worth.
pub(super) fn read(file: &File, at: u64, bytes: u64) -> Result<Vec<u8>, Error> {
    let mut data = vec![0; usize::try_from(bytes).expect("an entry is small")];
    file.read_exact_at(&mut data, at)?;
    Ok(data)
}
