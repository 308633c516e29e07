//! A part of a disk as a stream, which is how a VM's changes reach the store.
//!
//! Each run is its start and its end on the disk, a byte that says whether it has data, and then that data.

use std::io::{self, Read, Write};
use std::ops::Range;

use super::format::MAX_DATA_BYTES;
use super::pack::cut;
use super::{Disk, Error};

/// In the disk's order, with no overlap.
pub(crate) enum Run<'a> {
    Data(u64, &'a [u8]),
    Zeros(Range<u64>),
}

impl Disk {
    /// Writes all that the disk has over its lowest `kept` layers, the top included.
    pub fn export(&self, kept: usize, mut out: impl Write) -> Result<(), Error> {
        let mut buffer = Vec::new();
        let head = |range: &Range<u64>, has_data: bool| {
            [&range.start.to_le_bytes()[..], &range.end.to_le_bytes(), &[has_data.into()]].concat()
        };
        for (range, source) in self.extents.iter().filter(|(_, source)| source.level >= kept) {
            if source.at.is_none() {
                out.write_all(&head(&range, false))?;
                continue;
            }
            for part in cut(range) {
                buffer.resize(usize::try_from(part.end - part.start).expect("a part is small"), 0);
                self.read_at(&mut buffer, part.start)?;
                out.write_all(&head(&part, true)).and_then(|()| out.write_all(&buffer))?;
            }
        }
        Ok(out.flush()?)
    }
}

/// Reads what [`Disk::export`] wrote, without trusting it.
pub(crate) fn read(
    mut stream: impl Read,
    disk_bytes: u64,
    mut take: impl FnMut(Run) -> Result<(), crate::Error>,
) -> Result<(), crate::Error> {
    let (mut position, mut buffer) = (0, Vec::new());
    loop {
        let mut head = Vec::new();
        stream.by_ref().take(17).read_to_end(&mut head).map_err(crate::Error::Input)?;
        let (range, has_data) = match head.as_chunks() {
            ([], []) => return Ok(()),
            (&[start, end], &[flag]) => (u64::from_le_bytes(start)..u64::from_le_bytes(end), flag != 0),
            _ => return Err(crate::Error::Input(io::ErrorKind::UnexpectedEof.into())),
        };
        let is_in_place = position <= range.start && range.start < range.end && range.end <= disk_bytes;
        if !is_in_place || (has_data && range.end - range.start > MAX_DATA_BYTES) {
            return Err(crate::Error::bad_disk("a run of its changes is out of place"));
        }
        position = range.end;
        if has_data {
            buffer.resize(usize::try_from(range.end - range.start).expect("it was checked"), 0);
            stream.read_exact(&mut buffer).map_err(crate::Error::Input)?;
        }
        take(if has_data { Run::Data(range.start, &buffer) } else { Run::Zeros(range) })?;
    }
}
