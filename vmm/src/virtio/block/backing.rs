//! What a block device holds.

use std::fs::File;
use std::io;
use std::ops::Range;

use dsec_image::disk::{Disk, Piece};

#[derive(Debug)]
pub(super) enum Backing {
    Disk(Disk),
    /// In order, with no overlap.
    Files {
        files: Vec<(Range<u64>, File)>,
        bytes: u64,
    },
}

impl Backing {
    pub fn side_by_side(files: Vec<(u64, File)>, bytes: u64) -> io::Result<Self> {
        let place =
            |(start, file): (u64, File)| Ok((start..start.saturating_add(file.metadata()?.len()), file));
        let mut files = files.into_iter().map(place).collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(|(range, _)| (range.start, range.end));
        let apart = files.is_sorted_by(|(a, _), (b, _)| a.end <= b.start);
        if !apart || files.last().is_some_and(|(range, _)| range.end > bytes) {
            return Err(io::Error::other("they overlap, or pass the end of the device"));
        }
        Ok(Self::Files { files, bytes })
    }

    pub fn size_bytes(&self) -> u64 {
        match self {
            Self::Disk(disk) => disk.size_bytes(),
            Self::Files { bytes, .. } => *bytes,
        }
    }

    pub fn serial(&self) -> &'static str {
        match self {
            Self::Disk(_) => "dsec-disk",
            Self::Files { .. } => "dsec-layers",
        }
    }

    /// Where writes go, unless the device is read-only.
    pub fn top(&self) -> Option<&File> {
        match self {
            Self::Disk(disk) => Some(disk.top()),
            Self::Files { .. } => None,
        }
    }

    /// The first piece of the `bytes` at `offset`.
    pub fn piece(&self, offset: u64, bytes: usize) -> Piece<'_> {
        let files = match self {
            Self::Disk(disk) => return disk.piece(offset, bytes),
            Self::Files { files, .. } => files,
        };
        let (end, place) = match files.get(files.partition_point(|(range, _)| range.end <= offset)) {
            Some((range, file)) if range.start <= offset => (range.end, Some((file, offset - range.start))),
            Some((range, _)) => (range.start, None),
            None => (u64::MAX, None),
        };
        Piece { place, bytes: usize::try_from(end - offset).map_or(bytes, |run| run.min(bytes)) }
    }
}
