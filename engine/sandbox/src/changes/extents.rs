//! Where a file has data.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::Limit;

/// A smaller file is not worth the two calls that look for a hole.
const MIN_SPARSE_BYTES: u64 = 1 << 20;

/// In order. A file in too many pieces counts as one, up to its end.
pub fn of(file: &File, size_bytes: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    while end < size_bytes {
        if size_bytes < MIN_SPARSE_BYTES || extents.len() as u64 + 2 >= Limit::SparseExtents.max() {
            extents.push(end..size_bytes);
            break;
        }
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?.min(size_bytes);
        extents.push(start..end);
    }
    Ok(extents)
}

/// About what a layer takes for the file. It stores whole chunks, which are larger for a larger file with fewer pieces.
pub fn stored_bytes(extents: &[Range<u64>], size_bytes: u64) -> u64 {
    let (pieces, data_bytes) =
        (extents.len() as u64, extents.iter().map(|it| it.end - it.start).sum::<u64>());
    let chunk_bytes = (size_bytes >> 19).max(32 * (size_bytes / pieces.max(1)).isqrt());
    pieces.saturating_mul(chunk_bytes).saturating_add(data_bytes + MIN_SPARSE_BYTES).min(size_bytes)
}
