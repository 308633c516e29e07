//! A copy-on-write disk: read-only layers, indexed by extent, under a writable top.
//!
//! ```text
//! top        ····██······00····    a sparse file: each byte is where it is on the disk
//! layer 1    ··████····██······    an earlier top, sealed: an index was appended to it
//! layer 0    ██····████████····    imported from a raw disk
//! index      0011TT000011--····    one map for the whole chain, so depth costs a read nothing
//! ```
//!
//! Every file comes open, since a jailed monitor has no paths. The top's index is in memory alone: a top
//! means nothing until it is sealed. `docs/internals/formats.md` describes a layer's file.

mod blank;
mod extents;
mod format;
mod gather;
mod layer;
mod pack;
pub(crate) mod qcow2;
pub(crate) mod runs;
pub(crate) mod shared;
pub(crate) mod source;
#[cfg(test)]
mod tests;
mod uncache;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

pub use blank::make_blank;
use extents::{Extents, Run, Source};
pub use layer::Layer;
pub use shared::{is_disk_layer, layers_to_keep};
use uncache::Uncacher;

pub const MAX_BYTES: u64 = 1 << 43;
/// The most layers under a top. Each costs a descriptor.
pub const MAX_LAYERS: usize = 32;
/// The most runs of bytes that a disk may be scattered into. Each costs about 70 bytes of memory.
pub const MAX_EXTENTS: usize = 1 << 22;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a layer of the disk is damaged: {0}")]
    Damaged(&'static str),
    #[error("a layer of the disk has format version {0}, but this dsec reads only version {v}", v = format::VERSION)]
    UnknownVersion(u32),
    #[error("layer {0} of the disk was not made on the layers beneath it")]
    Foreign(usize),
    #[error("a disk has from 1 to {MAX_LAYERS} layers, not {0}")]
    Depth(usize),
    #[error("a disk has from 1 to {MAX_BYTES} bytes, not {0}")]
    Size(u64),
    #[error("the disk is scattered into more than {MAX_EXTENTS} extents")]
    Scattered,
    #[error("the file for a new layer of the disk is not empty")]
    NotEmpty,
    #[error("the range is outside the disk")]
    OutOfRange,
    #[error("the disk's top is at its limit")]
    OverLimit,
    /// A retry can work once there is room.
    #[error("the host's disk is full")]
    Full,
    #[error("cannot read or write a file of the disk: {0}")]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Io(cause),
        }
    }
}

/// A run of the disk's bytes that one read can fetch.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// A file and an offset in it, or `None` for zeros.
    pub place: Option<(&'a File, u64)>,
    pub bytes: usize,
}

#[derive(Debug)]
pub struct Disk {
    /// Lowest first, and never empty.
    layers: Vec<Layer>,
    top: File,
    extents: Extents,
    /// How much of the disk is data in the top, and the most that [`Self::write_at`] lets that be.
    top_bytes: u64,
    max_top_bytes: u64,
    uncacher: Uncacher,
}

impl Disk {
    /// Stacks `layers`, lowest first, under `top`: an empty file, open to read and write.
    pub fn open(layers: impl IntoIterator<Item = File>, top: File) -> Result<Self, Error> {
        Self::stack(layers.into_iter().map(Layer::open).collect::<Result<_, _>>()?, top)
    }

    /// The same for layers from the store, whose chunks are verified as they are fetched.
    pub fn open_shared(
        layers: impl IntoIterator<Item = File>,
        top: File,
        max_top_bytes: u64,
    ) -> Result<Self, Error> {
        let open = |file| format::Index::read(&file).map(|index| Layer::new(file, index));
        Ok(Self {
            max_top_bytes,
            ..Self::stack(layers.into_iter().map(open).collect::<Result<_, _>>()?, top)?
        })
    }

    fn stack(layers: Vec<Layer>, top: File) -> Result<Self, Error> {
        if !(1..=MAX_LAYERS).contains(&layers.len()) {
            return Err(Error::Depth(layers.len()));
        }
        let mut beneath = format::NO_PARENT;
        for (level, Layer { index, .. }) in layers.iter().enumerate() {
            if index.parent != beneath || index.disk_bytes != layers[0].index.disk_bytes {
                return Err(Error::Foreign(level));
            }
            beneath = index.id;
        }
        let (extents, top) = (Extents::of(&layers)?, empty(top)?);
        Ok(Self {
            layers,
            top,
            extents,
            top_bytes: 0,
            max_top_bytes: u64::MAX,
            uncacher: Uncacher::default(),
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.layers[0].size_bytes()
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
        let range = self.range(offset, buffer.len() as u64)?;
        // Most reads are of one piece, and then need no list.
        let mut runs = self.extents.runs(range);
        let Some(first) = runs.next() else { return Ok(()) };
        if first.bytes == buffer.len() {
            return self.read_run(first, buffer);
        }
        let mut all = Vec::with_capacity((buffer.len() / pack::BLOCK_BYTES).min(64));
        all.extend([first].into_iter().chain(runs));
        if all.len() >= gather::MIN_RUNS && self.gather(&all, buffer)? {
            return Ok(());
        }
        gather::parts(&all, buffer).try_for_each(|(run, part)| self.read_run(run, part))
    }

    pub fn write_at(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        let range = self.range(offset, data.len() as u64)?;
        if self.top_bytes - self.in_top(range.clone()) + data.len() as u64 > self.max_top_bytes {
            return Err(Error::OverLimit);
        }
        self.top.write_all_at(data, offset)?;
        self.record_write(range)
    }

    /// Makes the bytes read as zeros, and frees what the top held of them.
    pub fn discard(&mut self, offset: u64, bytes: u64) -> Result<(), Error> {
        self.record_zeros(self.range(offset, bytes)?)?;
        match fallocate(&self.top, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, bytes) {
            Err(errno) if bytes > 0 && errno != Errno::OPNOTSUPP => Err(io::Error::from(errno).into()),
            _ => Ok(()),
        }
    }

    /// Makes the top's file the newest layer, in place, and goes on in the empty `next_top`.
    ///
    /// The top's data is read once, for its checksums, and not synced. After an error the disk is as it was.
    pub fn seal(&mut self, next_top: File) -> Result<(), Error> {
        let level = self.layers.len();
        if level == MAX_LAYERS {
            return Err(Error::Depth(level + 1));
        }
        let next_top = empty(next_top)?;
        let index = pack::seal(&self.top, self.extents.at_level(level), &self.layers[level - 1].index)?;
        self.layers.push(Layer::new(std::mem::replace(&mut self.top, next_top), index));
        (self.top_bytes, self.uncacher) = (0, Uncacher::default());
        Ok(())
    }

    /// A chain of [`MAX_LAYERS`] needs this before its next seal.
    ///
    /// Replaces the newest layers with one, written to the empty `into`, and returns how many stay beneath it.
    /// That is fewer than half of [`MAX_LAYERS`]. No old file changes. After an error the disk is as it was.
    pub fn merge(&mut self, into: File) -> Result<usize, Error> {
        let kept = pack::worth_keeping(&self.layers.iter().map(Layer::data_bytes).collect::<Vec<_>>());
        let merged = Layer::merge(&self.layers[kept..], into)?;
        let mut extents = Extents::of(self.layers[..kept].iter().chain([&merged]))?;
        for (range, at) in self.extents.at_level(self.layers.len()) {
            extents.set(range, Source { level: kept + 1, at })?;
        }
        self.layers.truncate(kept);
        self.layers.push(merged);
        self.extents = extents;
        Ok(kept)
    }
}

/// For a caller that does the I/O itself, as through io_uring. None may be under way at a seal or a merge.
impl Disk {
    /// The first piece of the `bytes` at `offset`. Pass on what was read only after [`Self::verify`].
    pub fn piece(&self, offset: u64, bytes: usize) -> Piece<'_> {
        let (end, source) = self.extents.find(offset);
        Piece {
            place: source.and_then(|source| self.place(source)),
            bytes: usize::try_from(end - offset).map_or(bytes, |run| run.min(bytes)),
        }
    }

    /// Compares what layers hold of `range` with their checksums. Each part of a layer is checked only once.
    pub fn verify(&self, mut range: Range<u64>) -> Result<(), Error> {
        while !range.is_empty() {
            let (end, source) = self.extents.find(range.start);
            self.check(source, range.start..end.min(range.end))?;
            range.start = end;
        }
        Ok(())
    }

    /// Where every write goes, at its offset on the disk.
    pub fn top(&self) -> &File {
        &self.top
    }

    /// Notes that `range` has been written to the top.
    pub fn record_write(&mut self, range: Range<u64>) -> Result<(), Error> {
        self.uncacher.note_use(&self.top);
        self.record(Some(range.start), range)
    }

    /// Notes that `range` is now zeros. The caller may punch it out of the top.
    pub fn record_zeros(&mut self, range: Range<u64>) -> Result<(), Error> {
        self.record(None, range)
    }

    fn record(&mut self, at: Option<u64>, range: Range<u64>) -> Result<(), Error> {
        if range.end > self.size_bytes() {
            return Err(Error::OutOfRange);
        }
        let (before, after) = (self.in_top(range.clone()), at.map_or(0, |_| range.end - range.start));
        self.extents.set(range, Source { level: self.layers.len(), at })?;
        self.top_bytes = self.top_bytes - before + after;
        Ok(())
    }

    fn read_run(&self, run: Run, buffer: &mut [u8]) -> Result<(), Error> {
        self.check(run.source, run.range())?;
        match run.source.and_then(|source| self.place(source)) {
            Some((file, at)) => file.read_exact_at(buffer, at)?,
            None => buffer.fill(0),
        }
        Ok(())
    }

    fn place(&self, Source { level, at }: Source) -> Option<(&File, u64)> {
        Some((self.layers.get(level).map_or(&self.top, |layer| &layer.file), at?))
    }

    /// For a `range` that is read, and is all of one `source`.
    fn check(&self, source: Option<Source>, range: Range<u64>) -> Result<(), Error> {
        match source.map(|source| self.layers.get(source.level)) {
            Some(Some(layer)) => return layer.verify(range),
            Some(None) => self.uncacher.note_use(&self.top),
            None => {}
        }
        Ok(())
    }

    /// How much of `range` is data in the top.
    fn in_top(&self, mut range: Range<u64>) -> u64 {
        let mut bytes = 0;
        while !range.is_empty() {
            let (end, source) = self.extents.find(range.start);
            if source.is_some_and(|source| source.level == self.layers.len() && source.at.is_some()) {
                bytes += end.min(range.end) - range.start;
            }
            range.start = end;
        }
        bytes
    }

    fn range(&self, offset: u64, bytes: u64) -> Result<Range<u64>, Error> {
        let end = offset.checked_add(bytes).filter(|&end| end <= self.size_bytes());
        Ok(offset..end.ok_or(Error::OutOfRange)?)
    }
}

fn empty(file: File) -> Result<File, Error> {
    if file.metadata()?.len() == 0 { Ok(file) } else { Err(Error::NotEmpty) }
}
