//! A layer of a disk as the store keeps it: the usual file behind a first block, as the plain bytes of a blob.
//!
//! The blob's metadata is the layer's index, so a node that opens a disk has fetched none of its data.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::format::{self, Entry, Id, Index, MAX_DATA_BYTES, MAX_ENTRIES, NO_PARENT, checksum};
use super::pack::{BLOCK_BYTES, blocks, cut, worth_keeping, zeros};
use super::runs::Run;
use super::{MAX_BYTES, MAX_LAYERS};
use crate::blob::{Blob, BlobWriter, Sections};
use crate::{Error, Layer, Limit};

/// An EROFS layer starts with zeros, so neither kind can pass for the other, whatever it holds.
const TITLE: [u8; 8] = *b"dsecdisk";
const FIRST_BLOCK_BYTES: u64 = 4096;
pub const SECTOR_BYTES: u64 = 512;

/// Tells a disk's layer from a file system's, by a part that a node always has.
pub fn is_disk_layer(file: &File) -> io::Result<bool> {
    let mut start = [0; TITLE.len()];
    file.read_exact_at(&mut start, 0).map(|()| start == TITLE)
}

/// How many of an image's layers a new one should go on. It takes in the others, so that a chain stays short.
pub fn layers_to_keep(layers: &[Layer]) -> usize {
    let sizes: Vec<_> = layers.iter().map(|layer| layer.size_bytes).collect();
    if layers.len() < MAX_LAYERS { layers.len() } else { worth_keeping(&sizes) }
}

pub(crate) struct LayerWriter<'a> {
    out: BlobWriter<'a>,
    parent: Id,
    entries: Vec<Entry>,
    /// The data of the next entries, so that a disk gives the same layer in whatever pieces it comes.
    held: Vec<u8>,
    held_at: u64,
}

impl<'a> LayerWriter<'a> {
    pub fn new(mut out: BlobWriter<'a>, beneath: Option<&Blob>) -> Result<Self, Error> {
        out.write(&TITLE)?;
        out.pad_to(FIRST_BLOCK_BYTES)?;
        Ok(Self {
            out,
            parent: beneath.map_or(Ok(NO_PARENT), id_of)?,
            entries: Vec::new(),
            held: Vec::new(),
            held_at: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.held.is_empty()
    }

    pub fn add(&mut self, run: Run) -> Result<(), Error> {
        let (offset, data) = match run {
            Run::Data(offset, data) => (offset, data),
            Run::Zeros(range) => return self.flush(MAX_BYTES).and_then(|()| self.add_zeros(range)),
        };
        for part in cut(offset..offset + data.len() as u64) {
            let window = part.start - part.start % MAX_DATA_BYTES;
            let continues = self.is_lowest() || part.start == self.held_at + self.held.len() as u64;
            if self.held.is_empty() || self.held_at < window || !continues {
                self.flush(MAX_BYTES)?;
                self.held_at = if self.is_lowest() { window } else { part.start };
            }
            self.held.resize(index(part.start - self.held_at), 0);
            self.held.extend(&data[index(part.start - offset)..index(part.end - offset)]);
        }
        Ok(())
    }

    pub fn finish(mut self, disk_bytes: u64) -> Result<Layer, Error> {
        check_size(disk_bytes)?;
        self.flush(disk_bytes)?;
        let start = self.out.position();
        self.out.write(&Index::new(self.parent, disk_bytes, self.entries).encode())?;
        Limit::TotalBytes.check(self.out.position())?;
        let sections = Sections { metadata: start..self.out.position(), implied_directories: 0..0 };
        Ok(Layer { disk_bytes: Some(disk_bytes), ..self.out.finish(sections, |_| Vec::new())? })
    }

    /// There, what no run covers is zeros.
    fn is_lowest(&self) -> bool {
        self.parent == NO_PARENT
    }

    /// Blocks of zeros are stored as no data.
    fn flush(&mut self, disk_bytes: u64) -> Result<(), Error> {
        let (mut held, at) = (std::mem::take(&mut self.held), self.held_at);
        if self.is_lowest() {
            held.resize(
                held.len().next_multiple_of(BLOCK_BYTES).min(index((disk_bytes - at).min(MAX_DATA_BYTES))),
                0,
            );
        }
        for (range, is_blank) in blocks(at, &held) {
            if is_blank {
                self.add_zeros(range)?;
                continue;
            }
            let data = &held[index(range.start - at)..index(range.end - at)];
            self.entries.push(Entry { range, at: Some(self.out.position()), checksum: checksum(data) });
            self.out.write(data)?;
        }
        held.clear();
        self.held = held;
        self.check_limits()
    }

    fn add_zeros(&mut self, range: Range<u64>) -> Result<(), Error> {
        let is_lowest = self.is_lowest();
        match self.entries.last_mut() {
            _ if is_lowest => {}
            Some(last) if last.at.is_none() && last.range.end == range.start => last.range.end = range.end,
            _ => self.entries.push(zeros(range)),
        }
        self.check_limits()
    }

    fn check_limits(&self) -> Result<(), Error> {
        if self.entries.len() > MAX_ENTRIES / 2 - 2 {
            return Err(Error::bad_disk(super::Error::Scattered));
        }
        Ok(Limit::TotalBytes.check(self.out.position())?)
    }
}

pub(super) fn check_size(disk_bytes: u64) -> Result<(), Error> {
    if !(1..=MAX_BYTES).contains(&disk_bytes) {
        Err(Error::bad_disk(super::Error::Size(disk_bytes)))
    } else if !disk_bytes.is_multiple_of(SECTOR_BYTES) {
        Err(Error::bad_disk(format_args!(
            "its {disk_bytes} bytes are no whole number of sectors, so it may be truncated"
        )))
    } else {
        Ok(())
    }
}

fn index(bytes: u64) -> usize {
    usize::try_from(bytes).expect("it is within one run")
}

fn id_of(layer: &Blob) -> Result<Id, Error> {
    let start = layer.size_bytes().saturating_sub(format::FOOTER_BYTES as u64);
    let id = layer.read_range(start..start + size_of::<Id>() as u64)?;
    id.try_into().map_err(|_| Error::bad_disk("the layer beneath it has no footer"))
}
