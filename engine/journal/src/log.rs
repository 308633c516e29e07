//! A file of records. Everything here blocks.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::seal::{HEADER_BYTES, PREFIX_BYTES};
use crate::{Record, Seal};

/// How many records are wrapped at a time, which bounds the copy of a whole journal.
const BATCH_RECORDS: usize = 1024;

#[derive(Debug)]
pub struct Log {
    pub copies: Copies,
    pub seal: Seal,
    /// Where the next record goes. A failed write leaves it, so a retry covers what was torn.
    pub length: u64,
}

/// Files that are kept the same, byte for byte.
#[derive(Debug)]
pub struct Copies(Vec<File>);

/// What a recovery has found wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Damage {
    /// Of records that were whole only in the mirror.
    pub repaired_bytes: u64,
    /// Of a last write that was cut short, and so was never acknowledged.
    pub torn_bytes: u64,
    /// Of records that were written, and that neither copy has.
    pub lost_bytes: u64,
}

impl Copies {
    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.iter().try_for_each(|file| file.write_all_at(bytes, offset))
    }

    pub fn sync_data(&self) -> io::Result<()> {
        self.0.iter().try_for_each(File::sync_data)
    }
}

impl Log {
    /// Replaces whatever is at `paths`, each with a copy.
    pub fn create(paths: &[impl AsRef<Path>]) -> io::Result<Self> {
        let copies = paths.iter().map(|path| open(path.as_ref(), true)).collect::<io::Result<_>>()?;
        let (copies, seal) = (Copies(copies), Seal::new()?);
        copies.write_all_at(&seal.header(), 0)?;
        Ok(Self { copies, seal, length: HEADER_BYTES as u64 })
    }

    /// The length of a file that has this record alone.
    pub fn length_with(record: &Record) -> u64 {
        (HEADER_BYTES + PREFIX_BYTES - size_of::<u32>()) as u64 + record.size_bytes()
    }

    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let mut length = self.length;
        for batch in records.chunks(BATCH_RECORDS) {
            let bytes = self.seal.wrap(batch);
            self.copies.write_all_at(&bytes, length)?;
            length += bytes.len() as u64;
        }
        self.length = length;
        Ok(())
    }

    /// Gives `take` every record that is whole in a file or in its mirror, and makes the two the same again.
    pub fn recover(
        paths: &[impl AsRef<Path>; 2],
        take: impl FnMut(Record) -> io::Result<()>,
    ) -> io::Result<(Self, Damage)> {
        // One that cannot be read is as good as damaged.
        let [first, mirror] = match paths.each_ref().map(fs::read) {
            [Err(error), Err(_)] => return Err(error),
            read => read.map(Result::unwrap_or_default),
        };
        let (bytes, repaired_bytes) = merge(&first, &mirror);
        let Scan { seal, length, damaged_bytes } = scan(&bytes, take)?;
        let mut copies = Vec::new();
        for (path, found) in paths.iter().zip([&first, &mirror]) {
            let rewrite = |file: File| {
                file.set_len(length as u64)?;
                if !found.starts_with(&bytes[..length]) {
                    file.write_all_at(&bytes[..length], 0)?;
                }
                Ok(file)
            };
            match open(path.as_ref(), false).and_then(rewrite) {
                Ok(file) => copies.push(file),
                // A node must start on a full disk too. The next recovery fills in what this copy then lacks.
                Err(error) if error.kind() == ErrorKind::StorageFull => {
                    copies.extend(open(path.as_ref(), false))
                }
                Err(error) => return Err(error),
            }
        }
        // The mirror is written last, so an end that it has in full was no torn write.
        let is_lost = mirror.starts_with(&seal.header())
            && [&first, &mirror].iter().all(|copy| !is_torn(seal, copy, length));
        let torn_bytes = if is_lost { 0 } else { (bytes.len() - length) as u64 };
        let damage = Damage { repaired_bytes, torn_bytes, lost_bytes: damaged_bytes - torn_bytes };
        Ok((Self { copies: Copies(copies), seal, length: length as u64 }, damage))
    }
}

/// Whether what a file has from `start` on is less than a record, or never reached the disk.
fn is_torn(seal: Seal, bytes: &[u8], start: usize) -> bool {
    let end = bytes.get(start..).unwrap_or_default();
    end.len() < seal.length(end).unwrap_or(PREFIX_BYTES) || end.iter().all(|byte| *byte == 0)
}

/// Commands may hold secrets, so a file is for its owner alone.
fn open(path: &Path, truncate: bool) -> io::Result<File> {
    File::options().write(true).create(true).truncate(truncate).mode(0o600).open(path)
}

/// Takes from `mirror` what is whole only there, and says how much that was.
///
/// The two are replaced one after the other, so the mirror may be of another file. No record of it then has our seal.
fn merge<'a>(first: &'a [u8], mirror: &[u8]) -> (Cow<'a, [u8]>, u64) {
    let (mut bytes, mut repaired_bytes) = (Cow::Borrowed(first), 0);
    if first.starts_with(mirror) {
        return (bytes, 0);
    }
    let mut take = |bytes: &mut Cow<[u8]>, part: Range<usize>| {
        let bytes = bytes.to_mut();
        bytes.resize(bytes.len().max(part.end), 0);
        repaired_bytes += part.len() as u64;
        bytes[part.clone()].copy_from_slice(&mirror[part]);
    };
    let has_sealed_any = |seal: Seal| (0..first.len()).any(|at| seal.unwrap(&first[at..]).is_some());
    let seal = match (Seal::from_header(first), Seal::from_header(mirror)) {
        (Ok(ours), Ok(theirs)) if ours == theirs || has_sealed_any(ours) => ours,
        // A later release may have left the mirror behind.
        (Err(error), _) if error.kind() == ErrorKind::Unsupported => return (bytes, 0),
        (_, Ok(theirs)) => {
            take(&mut bytes, 0..HEADER_BYTES);
            theirs
        }
        (_, Err(_)) => return (bytes, 0),
    };
    let mut at = HEADER_BYTES;
    while at < mirror.len() {
        let length_in = |copy: &[u8]| seal.unwrap(copy.get(at..)?).map(|(_, length)| length);
        let repair = || length_in(mirror).inspect(|length| take(&mut bytes, at..at + length));
        at += length_in(first).or_else(repair).unwrap_or(1);
    }
    (bytes, repaired_bytes)
}

#[derive(Debug)]
pub struct Scan {
    pub seal: Seal,
    /// Up to the end of the last whole record.
    pub length: usize,
    pub damaged_bytes: u64,
}

/// Gives `take` every whole record in a file's bytes, searching past damage for the next.
pub fn scan(bytes: &[u8], mut take: impl FnMut(Record) -> io::Result<()>) -> io::Result<Scan> {
    let mut scan = Scan { seal: Seal::from_header(bytes)?, length: HEADER_BYTES, damaged_bytes: 0 };
    let mut at = HEADER_BYTES;
    while at < bytes.len() {
        if let Some((record, length)) = scan.seal.unwrap(&bytes[at..]) {
            take(record)?;
            at += length;
            scan.length = at;
        } else {
            at += 1;
            scan.damaged_bytes += 1;
        }
    }
    Ok(scan)
}

/// Reads a file that must be whole, a piece at a time.
#[derive(Debug)]
pub struct Reader {
    file: BufReader<File>,
    seal: Seal,
    left_bytes: u64,
}

impl Reader {
    /// `length` is what [`Log::length`] was when it was complete.
    pub fn open(path: &Path, length: u64) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        if file.get_ref().metadata()?.len() != length {
            return Err(damaged());
        }
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header)?;
        Ok(Self {
            file,
            seal: Seal::from_header(&header).map_err(|_| damaged())?,
            left_bytes: length - HEADER_BYTES as u64,
        })
    }

    /// The next records, of about `most_bytes` in all. There are none at the end.
    pub fn read(&mut self, most_bytes: u64) -> io::Result<Vec<Record>> {
        let (mut records, enough) = (Vec::new(), self.left_bytes.saturating_sub(most_bytes));
        while self.left_bytes > enough {
            let mut bytes = vec![0; PREFIX_BYTES];
            self.file.read_exact(&mut bytes)?;
            bytes.resize(self.seal.length(&bytes).ok_or_else(damaged)?, 0);
            self.file.read_exact(&mut bytes[PREFIX_BYTES..])?;
            records.push(self.seal.unwrap(&bytes).ok_or_else(damaged)?.0);
            self.left_bytes = self.left_bytes.saturating_sub(bytes.len() as u64);
        }
        Ok(records)
    }
}

fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it is damaged")
}
