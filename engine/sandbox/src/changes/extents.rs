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
