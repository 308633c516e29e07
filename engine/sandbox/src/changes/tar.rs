//! A walk as a PAX tar. It is made as it is read, so the reader sets the pace and can give up at any time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use dsec_archive::pax::{push_mtime, push_record, push_xattr};
use tar::{EntryType, Header};

use super::entry::{Entry, Kind};
use super::walk::Walk;

const BLOCK_BYTES: u64 = 512;

#[derive(Debug)]
pub struct Tar {
    /// Gone once the end marker is queued.
    walk: Option<Walk>,
    /// What goes out next: these bytes, then `content`, then `padding_bytes` zeros.
    queued: VecDeque<u8>,
    content: Option<(File, VecDeque<Range<u64>>)>,
    padding_bytes: u64,
}

impl Tar {
    pub fn new(walk: Walk) -> Self {
        Self { walk: Some(walk), queued: VecDeque::new(), content: None, padding_bytes: 0 }
    }

    fn queue_entry(&mut self, Entry { path, kind, attributes, xattrs }: Entry) -> io::Result<()> {
        let mut records = Vec::new();
        push_record(&mut records, b"path", &path);
        push_mtime(&mut records, attributes.mtime_ns);
        if let Kind::Symlink(target) | Kind::HardLink(target) = &kind {
            push_record(&mut records, b"linkpath", target);
        }
        for (name, value) in &xattrs {
            push_xattr(&mut records, name, value);
        }

        let mut map = Vec::new();
        let (entry_type, size_bytes, device) = match kind {
            Kind::File { content, size_bytes, extents } => {
                let data_bytes: u64 = extents.iter().map(|extent| extent.end - extent.start).sum();
                if data_bytes < size_bytes {
                    map = describe_holes(&mut records, size_bytes, &extents);
                }
                self.content = Some((content, extents.into()));
                (EntryType::Regular, map.len() as u64 + data_bytes, 0)
            }
            Kind::Directory => (EntryType::Directory, 0, 0),
            Kind::Symlink(_) => (EntryType::Symlink, 0, 0),
            Kind::HardLink(_) => (EntryType::Link, 0, 0),
            Kind::CharDevice(device) => (EntryType::Char, 0, device),
            Kind::BlockDevice(device) => (EntryType::Block, 0, device),
            Kind::Fifo => (EntryType::Fifo, 0, 0),
        };
        let mut header = Header::new_ustar();
        header.set_mode(attributes.permissions);
        header.set_uid(attributes.uid.into());
        header.set_gid(attributes.gid.into());
        header.set_device_major(rustix::fs::major(device))?;
        header.set_device_minor(rustix::fs::minor(device))?;

        self.queue_header(&mut header, EntryType::XHeader, records.len() as u64);
        self.queued.extend(records);
        self.queue_zeros(self.padding_bytes);
        self.queue_header(&mut header, entry_type, size_bytes);
        self.queued.extend(map);
        Ok(())
    }

    fn queue_header(&mut self, header: &mut Header, entry_type: EntryType, size_bytes: u64) {
        header.set_entry_type(entry_type);
        header.set_size(size_bytes);
        header.set_cksum();
        self.queued.extend(header.as_bytes());
        self.padding_bytes = size_bytes.next_multiple_of(BLOCK_BYTES) - size_bytes;
    }

    fn queue_zeros(&mut self, count: u64) {
        self.queued.extend((0..count).map(|_| 0));
    }
}

/// GNU's sparse format 1.0. Gives the map, which goes before the data.
fn describe_holes(records: &mut Vec<u8>, size_bytes: u64, extents: &[Range<u64>]) -> Vec<u8> {
    for (key, value) in [("major", 1), ("minor", 0), ("realsize", size_bytes)] {
        push_record(records, format!("GNU.sparse.{key}").as_bytes(), value.to_string().as_bytes());
    }
    let numbers = extents.iter().flat_map(|extent| [extent.start, extent.end - extent.start]);
    let lines = [extents.len() as u64].into_iter().chain(numbers).map(|number| format!("{number}\n"));
    let mut map = lines.collect::<String>().into_bytes();
    map.resize(map.len().next_multiple_of(size_of::<Header>()), 0);
    map
}

impl Read for Tar {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.queued.is_empty() && !buffer.is_empty() {
            if let Some((content, extents)) = &mut self.content
                && let Some(Range { start, end }) = extents.pop_front()
            {
                let room = buffer.len().min(usize::try_from(end - start).unwrap_or(usize::MAX));
                let length = content.read_at(&mut buffer[..room], start)?;
                if start + (length as u64) < end {
                    extents.push_front(start + length as u64..end);
                }
                return if length > 0 {
                    Ok(length)
                } else {
                    Err(io::Error::other("a file is shorter than its size"))
                };
            }
            let Some(walk) = &mut self.walk else { break };
            let entry = walk.next_entry()?;
            self.queue_zeros(self.padding_bytes);
            match entry {
                Some(entry) => self.queue_entry(entry)?,
                None => {
                    self.walk = None;
                    self.queue_zeros(2 * BLOCK_BYTES);
                }
            }
        }
        self.queued.read(buffer)
    }
}
