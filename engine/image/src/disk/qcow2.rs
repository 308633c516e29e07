//! Reads a qcow2 file that stands alone, after QEMU's `docs/interop/qcow2`.
//!
//! The `imago` crate lacks zstd, and reads what a truncated file has lost as zeros.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::runs::Run;
use super::shared::{SECTOR_BYTES, check_size};
use crate::Error;
use crate::error::IoResultExt;

pub(super) const MAGIC: &[u8] = b"QFI\xfb";
const HEADER_BYTES: u64 = 112;

/// Incompatible features. One that is dirty has wrong reference counts, which a reader does without.
const DIRTY: u64 = 1;
const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const ZSTD: u64 = 1 << 3;

/// Of a table's entry.
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const ZEROS: u64 = 1;

/// QEMU's own limit.
const MAX_TOP_TABLE_BYTES: u64 = 32 << 20;

struct Qcow2<'a> {
    file: &'a File,
    path: &'a Path,
    file_bytes: u64,
    cluster_bits: u64,
    is_zstd: bool,
}

/// Gives the disk's size.
pub(crate) fn read(
    file: &File,
    path: &Path,
    mut take: impl FnMut(Run) -> Result<(), Error>,
) -> Result<u64, Error> {
    let file_bytes = file.metadata().during("inspect", path)?.len();
    let mut qcow2 = Qcow2 { file, path, file_bytes, cluster_bits: 0, is_zstd: false };
    let (disk_bytes, top_table) = qcow2.read_header()?;
    let cluster_bytes = 1 << qcow2.cluster_bits;
    let table_span = cluster_bytes / 8 * cluster_bytes;
    // Tables that all lead to the same clusters would make a small file take hours.
    let mut tables_left = file_bytes / cluster_bytes;
    for (index, table) in (0..).zip(top_table).filter(|(_, table)| table & OFFSET != 0) {
        tables_left = tables_left.checked_sub(1).ok_or_else(|| damaged("its tables overlap"))?;
        let entries = qcow2.read_table(table & OFFSET, cluster_bytes)?;
        let starts = (0..).map(|number| index * table_span + number * cluster_bytes);
        for (start, entry) in starts.take_while(|start| *start < disk_bytes).zip(entries) {
            if let Some(data) = qcow2.read_cluster(entry, cluster_bytes.min(disk_bytes - start))? {
                take(Run::Data(start, &data))?;
            }
        }
    }
    Ok(disk_bytes)
}

impl Qcow2<'_> {
    /// Gives the disk's size and the table of tables.
    fn read_header(&mut self) -> Result<(u64, Vec<u64>), Error> {
        let header = self.read_at(0, HEADER_BYTES)?;
        let field =
            |at: usize, bytes| header[at..at + bytes].iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte));
        let (version, disk_bytes) = (field(4, 4), field(24, 8));
        let features = if version == 3 { field(72, 8) } else { 0 };
        (self.cluster_bits, self.is_zstd) = (field(20, 4), features & ZSTD != 0);

        let refusal = if !(2..=3).contains(&version) {
            Some("is of an unknown version")
        } else if field(8, 8) != 0 {
            Some("names a backing file")
        } else if features & EXTERNAL_DATA != 0 {
            Some("names a data file")
        } else if field(32, 4) != 0 {
            Some("is encrypted")
        } else if features & !(DIRTY | CORRUPT | ZSTD) != 0 || (self.is_zstd && field(104, 1) != 1) {
            Some("has subclusters or a newer feature")
        } else {
            None
        };
        if let Some(why) = refusal {
            return Err(Error::bad_disk(format_args!(
                "the qcow2 {why}; `qemu-img convert -O qcow2` makes one that stands alone"
            )));
        }
        check_size(disk_bytes)?;
        if features & CORRUPT != 0 || !(9..=21).contains(&self.cluster_bits) {
            return Err(damaged("its header says so, or is impossible"));
        }
        let tables = disk_bytes.div_ceil(1 << (2 * self.cluster_bits - 3));
        if tables > field(36, 4) || tables * 8 > MAX_TOP_TABLE_BYTES {
            return Err(damaged("its top table does not fit its size"));
        }
        Ok((disk_bytes, self.read_table(field(40, 8), tables * 8)?))
    }

    /// `None` for zeros.
    fn read_cluster(&self, entry: u64, bytes: u64) -> Result<Option<Vec<u8>>, Error> {
        if entry & COMPRESSED == 0 {
            let is_stored = entry & ZEROS == 0 && entry & OFFSET != 0;
            return is_stored.then(|| self.read_at(entry & OFFSET, bytes)).transpose();
        }
        let offset_bits = 62 - (self.cluster_bits - 8);
        let (offset, more_sectors) =
            (entry & ((1 << offset_bits) - 1), (entry & (COMPRESSED - 1)) >> offset_bits);
        // The file need not have all of the last sector.
        let end = (offset / SECTOR_BYTES + 1 + more_sectors) * SECTOR_BYTES;
        let packed = self.read_at(offset, end.min(self.file_bytes).saturating_sub(offset).max(1))?;
        let mut data = vec![0; usize::try_from(bytes).expect("a cluster is small")];
        let unpacked = if self.is_zstd {
            zstd::Decoder::with_buffer(&*packed).and_then(|mut plain| plain.read_exact(&mut data))
        } else {
            flate2::bufread::DeflateDecoder::new(&*packed).read_exact(&mut data)
        };
        unpacked
            .map(|()| Some(data))
            .map_err(|error| damaged(format_args!("a cluster cannot be decompressed: {error}")))
    }

    fn read_table(&self, offset: u64, bytes: u64) -> Result<Vec<u64>, Error> {
        Ok(self.read_at(offset, bytes)?.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
    }

    fn read_at(&self, offset: u64, bytes: u64) -> Result<Vec<u8>, Error> {
        let mut data = vec![0; usize::try_from(bytes).expect("tables and clusters are small")];
        match self.file.read_exact_at(&mut data, offset.min(self.file_bytes)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(Error::bad_disk("the qcow2 is truncated"))
            }
            outcome => outcome.during("read", self.path).map(|()| data),
        }
    }
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::bad_disk(format_args!("the qcow2 is damaged: {why}"))
}
