//! A walk as a PAX tar. It is made as it is read, so the reader sets the pace and can give up at any time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Take};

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
    content: Option<Take<File>>,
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

        let (entry_type, size_bytes, device) = match kind {
            Kind::File { content, size_bytes } => {
                self.content = Some(content.take(size_bytes));
                (EntryType::Regular, size_bytes, 0)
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

impl Read for Tar {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.queued.is_empty() && !buffer.is_empty() {
            if let Some(content) = self.content.as_mut().filter(|content| content.limit() > 0) {
                return match content.read(buffer)? {
                    0 => Err(io::Error::other("a file is shorter than its size")),
                    length => Ok(length),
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
