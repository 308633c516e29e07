//! The files that a disk is imported from.

use std::io::Read;

use super::runs::Run;
use super::shared::{SECTOR_BYTES, check_size};
use super::{MAX_BYTES, qcow2};
use crate::Error;
use crate::archive::blame;

const READ_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Raw,
    Qcow2,
}

impl Format {
    /// `start` is the first sector of something that is no tar.
    pub fn of(start: &[u8]) -> Result<Option<Self>, Error> {
        let foreign = |name| {
            Error::bad_disk(format_args!(
                "it is in the format {name}; convert it with `qemu-img convert -O qcow2`"
            ))
        };
        match start {
            _ if start.starts_with(qcow2::MAGIC) => Ok(Some(Self::Qcow2)),
            [b'K', b'D', b'M', b'V', ..] => Err(foreign("VMDK")),
            _ if start.starts_with(b"vhdxfile") || start.starts_with(b"conectix") => Err(foreign("VHD")),
            _ if start.get(64..68) == Some(&[0x7f, 0x10, 0xda, 0xbe]) => Err(foreign("VDI")),
            // A disk with a GUID partition table has this too.
            _ => Ok((start.get(510..) == Some(&[0x55, 0xaa])).then_some(Self::Raw)),
        }
    }
}

/// Gives the disk's size.
pub(crate) fn read_raw(
    mut plain: impl Read,
    mut take: impl FnMut(Run) -> Result<(), Error>,
) -> Result<u64, Error> {
    let (mut position, mut needed_bytes, mut buffer) = (0, 0, Vec::new());
    while position <= MAX_BYTES
        && plain.by_ref().take(READ_BYTES).read_to_end(&mut buffer).map_err(blame)? > 0
    {
        if position == 0 {
            needed_bytes = end_of_partitions(&buffer);
        }
        take(Run::Data(position, &buffer))?;
        position += buffer.len() as u64;
        buffer.clear();
    }
    if position < needed_bytes {
        let why =
            format_args!("it is truncated: it has {position} bytes, and its partitions need {needed_bytes}");
        return Err(Error::bad_disk(why));
    }
    check_size(position).map(|()| position)
}

/// By the master boot record. A boot sector may have code in place of that table.
fn end_of_partitions(start: &[u8]) -> u64 {
    let entries = start.get(446..510).unwrap_or_default().as_chunks::<16>().0;
    let end = |&[.., a, b, c, d, e, f, g, h]: &[u8; 16]| {
        let (first, count) = (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h]));
        // The entry that covers a GUID partition table may claim all that it can count.
        if count == u32::MAX { 0 } else { (u64::from(first) + u64::from(count)) * SECTOR_BYTES }
    };
    let is_table = entries.iter().all(|entry| entry[0] & 0x7f == 0);
    entries.iter().filter(|entry| is_table && entry[4] != 0).map(end).max().unwrap_or(0)
}
