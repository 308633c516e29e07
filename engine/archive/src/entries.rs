//! Reads a tar that is not trusted, within the crate's limits.

use std::cell::Cell;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::Path;

use tar::{Archive, Entry};

use crate::{MAX_BYTES, MAX_ENTRIES};

/// Room for an entry's header, its two paths and its attributes, which `tar` would otherwise read into memory at any length.
const MAX_HEADER_BYTES: u64 = 256 * 1024;

/// Gives `visit` each entry and its path, which may be anything. A stream that was cut short is an error.
pub fn for_each_entry(
    stream: impl Read,
    mut visit: impl FnMut(&Path, &mut Entry<&mut dyn Read>) -> io::Result<()>,
) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut stream = Metered { stream: BufReader::with_capacity(64 * 1024, stream), allowance: &allowance };
    let mut archive = Archive::new(&mut stream as &mut dyn Read);
    let (mut count, mut bytes) = (0, 0_u64);
    for entry in archive.entries()? {
        let mut entry = entry?;
        (count, bytes) = (count + 1, bytes.saturating_add(entry.size()));
        if count > MAX_ENTRIES || bytes > MAX_BYTES {
            return Err(refused(format!("more than {MAX_ENTRIES} entries or {MAX_BYTES} bytes")));
        }
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        let path = entry.path()?.into_owned();
        visit(&path, &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    if count == 0 {
        return Err(refused("it is empty"));
    }
    // `tar` stops alike at the end marker's first block and at the end of input. Only the former has a second.
    stream.read_exact(&mut [0; 512]).map_err(|_| refused("it was cut short"))
}

pub fn refused(reason: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the archive was refused: {reason}"))
}

struct Metered<'a, R> {
    stream: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance
            .set(left.ok_or_else(|| refused(format!("a header is over {MAX_HEADER_BYTES} bytes")))?);
        Ok(length)
    }
}
