//! A file of records. Everything here blocks.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use crate::seal::{HEADER_BYTES, PREFIX_BYTES};
use crate::{Record, Seal};

/// How many records are wrapped at a time, which bounds the copy of a whole journal.
const BATCH_RECORDS: usize = 1024;

#[derive(Debug)]
pub struct Log {
    pub file: File,
    pub seal: Seal,
    /// Where the next record goes. A failed write leaves it, so a retry covers what was torn.
    pub length: u64,
}

impl Log {
    /// Replaces whatever is at `path`. Commands may hold secrets, so it is for its owner alone.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        let seal = Seal::new()?;
        file.write_all_at(&seal.header(), 0)?;
        Ok(Self { file, seal, length: HEADER_BYTES as u64 })
    }

    /// The length of a file that has this record alone.
    pub fn length_with(record: &Record) -> u64 {
        (HEADER_BYTES + PREFIX_BYTES - size_of::<u32>()) as u64 + record.size_bytes()
    }

    pub fn append(&mut self, records: &[Record]) -> io::Result<()> {
        let mut length = self.length;
        for batch in records.chunks(BATCH_RECORDS) {
            let bytes = self.seal.wrap(batch);
            self.file.write_all_at(&bytes, length)?;
            length += bytes.len() as u64;
        }
        self.length = length;
        Ok(())
    }

    /// Gives `take` every record that is whole, and cuts off a torn tail. Also returns how many bytes were in none.
    pub fn recover(path: &Path, take: impl FnMut(Record) -> io::Result<()>) -> io::Result<(Self, u64)> {
        let mut file = File::options().read(true).write(true).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let Scan { seal, length, damaged_bytes } = scan(&bytes, take)?;
        file.set_len(length as u64)?;
        Ok((Self { file, seal, length: length as u64 }, damaged_bytes))
    }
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
        Ok(Self { file, seal: Seal::from_header(&header)?, left_bytes: length - HEADER_BYTES as u64 })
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
