//! The three ways to make a layer: seal a top, import a raw disk, merge other layers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::extents::Extents;
use super::format::{Checksum, Entry, Index, MAX_DATA_BYTES, NO_PARENT, checksum};
use super::layer::read;
use super::{Error, Layer, MAX_BYTES, MAX_LAYERS, empty};

/// An import leaves out zeros in blocks of this size.
pub(super) const BLOCK_BYTES: usize = 4096;

/// Appends to `top` the index of its `extents`.
pub(super) fn seal(
    top: &File,
    extents: impl Iterator<Item = (Range<u64>, Option<u64>)>,
    parent: &Index,
) -> Result<Index, Error> {
    let mut entries = Vec::new();
    for (range, at) in extents {
        if at.is_none() {
            entries.push(zeros(range));
            continue;
        }
        for range in cut(range) {
            let checksum = checksum(&read(top, range.start, range.end - range.start)?);
            entries.push(Entry { at: Some(range.start), range, checksum });
        }
    }
    let index = Index::new(parent.id, parent.disk_bytes, entries);
    index.write(top, index.disk_bytes)?;
    Ok(index)
}

/// How many of the lowest layers a merge should leave alone: the base, which many disks share, and then
/// each that outweighs all above it. So a byte is copied only a few times, however often the disk is sealed.
pub(super) fn worth_keeping(sizes: &[u64]) -> usize {
    let most = (sizes.len() - 1).min(MAX_LAYERS / 2 - 1);
    (1..most).find(|&level| sizes[level] <= sizes[level + 1..].iter().sum()).unwrap_or(most)
}

impl Layer {
    /// Writes a lowest layer to the empty `into`, with all of the disk `raw` that is not holes or zeros.
    pub fn import(raw: &File, into: File) -> Result<Self, Error> {
        let disk_bytes = raw.metadata()?.len();
        if !(1..=MAX_BYTES).contains(&disk_bytes) {
            return Err(Error::Size(disk_bytes));
        }
        let mut packer = Packer::new(into)?;
        let mut position = 0;
        while let Some(stored) = next_data(raw, position)? {
            position = stored.end;
            for range in cut(stored) {
                let data = read(raw, range.start, range.end - range.start)?;
                for (run, _) in blocks(range.start, &data).filter(|(_, is_blank)| !is_blank) {
                    let within = |at: u64| usize::try_from(at - range.start).expect("it is inside an entry");
                    packer.add(run.start, &data[within(run.start)..within(run.end)])?;
                }
            }
        }
        packer.finish(|entries| Index::new(NO_PARENT, disk_bytes, entries))
    }

    /// Writes to the empty `into` one layer that can take the place of `layers` in any chain.
    pub(super) fn merge(layers: &[Self], into: File) -> Result<Self, Error> {
        let (Some(lowest), Some(newest)) = (layers.first(), layers.last()) else {
            return Err(Error::Depth(0));
        };
        if let Some(level) = layers.windows(2).position(|pair| pair[1].index.parent != pair[0].index.id) {
            return Err(Error::Foreign(level + 1));
        }
        let mut packer = Packer::new(into)?;
        for (range, source) in Extents::of(layers)?.iter() {
            let Some(at) = source.at else {
                packer.entries.push(zeros(range));
                continue;
            };
            let layer = &layers[source.level];
            for part in cut(range.clone()) {
                layer.verify(part.clone())?;
                let data = read(&layer.file, at + (part.start - range.start), part.end - part.start)?;
                packer.add(part.start, &data)?;
            }
        }
        packer.finish(|entries| Index { parent: lowest.index.parent, entries, ..newest.index })
    }
}

/// Writes a layer whose data has no gaps.
struct Packer {
    file: File,
    written_bytes: u64,
    entries: Vec<Entry>,
}

impl Packer {
    fn new(file: File) -> Result<Self, Error> {
        Ok(Self { file: empty(file)?, written_bytes: 0, entries: Vec::new() })
    }

    fn add(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let (at, bytes) = (self.written_bytes, data.len() as u64);
        self.file.write_all_at(data, at)?;
        self.entries.push(Entry { range: offset..offset + bytes, at: Some(at), checksum: checksum(data) });
        self.written_bytes += bytes;
        Ok(())
    }

    fn finish(self, index: impl FnOnce(Vec<Entry>) -> Index) -> Result<Layer, Error> {
        let index = index(self.entries);
        index.write(&self.file, self.written_bytes)?;
        Ok(Layer::new(self.file, index))
    }
}

/// Divides `data`, which is at `offset` on the disk, into runs of blocks, and says of each whether it is zeros.
pub(super) fn blocks(mut offset: u64, data: &[u8]) -> impl Iterator<Item = (Range<u64>, bool)> {
    let measure = |block: &[u8]| (block.len() as u64, block == &[0; BLOCK_BYTES][..block.len()]);
    let mut blocks = data.chunks(BLOCK_BYTES).map(measure).peekable();
    std::iter::from_fn(move || {
        let (start, is_blank) = (offset, blocks.peek()?.1);
        while let Some((bytes, _)) = blocks.next_if(|block| block.1 == is_blank) {
            offset += bytes;
        }
        Some((start..offset, is_blank))
    })
}

pub(super) fn zeros(range: Range<u64>) -> Entry {
    Entry { range, at: None, checksum: Checksum::default() }
}

/// Cuts `range` into parts that each fit an entry.
pub(super) fn cut(mut range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let end = range.end.min((range.start + 1).next_multiple_of(MAX_DATA_BYTES));
        Some(std::mem::replace(&mut range.start, end)..end).filter(|part| !part.is_empty())
    })
}

fn next_data(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    match seek(file, SeekFrom::Data(from)) {
        Ok(start) => Ok(Some(start..seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
