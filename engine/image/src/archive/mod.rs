//! A strict, streaming tar reader for the V7, ustar, GNU and PAX dialects.
//!
//! It differs from a general-purpose one in three ways that an importer needs: every header is bounded
//! before it is buffered, a missing end marker is an error, and xattr values may hold any byte.

mod acl;
mod header;
mod pax;
mod sparse;
mod stream;

use std::io::Read;
use std::mem;
use std::ops::Range;

use self::header::{BLOCK_BYTES, Header};
use self::pax::{Pax, Sparse};
use self::sparse::FileMap;
use self::stream::Stream;
use crate::entry::{Attributes, Device, Entry, Kind, Timestamp, sandbox_id};
use crate::notation::Notation;
use crate::{ArchiveError, Error, Limit};

pub(crate) use stream::{blame, decompress, is_header, peek};

pub(crate) struct Reader<'a> {
    stream: Stream<'a>,
    /// The data of the entry last returned.
    pending: FileMap,
}

impl<'a> Reader<'a> {
    /// `plain` comes from [`decompress`].
    pub fn new(plain: impl Read + 'a, notation: Notation) -> Result<Self, Error> {
        Ok(Self { stream: Stream::open(plain, notation)?, pending: FileMap::default() })
    }

    /// Returns `None` only after the end marker and a clean end of input.
    /// After a [`Kind::File`], call [`Self::copy_data`] before calling this again.
    pub fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        let (mut pax, mut long_path, mut long_target) = (None, None, None);
        while let Some(header) = self.next_header()? {
            match header.type_flag() {
                b'x' => {
                    let parsed = Pax::parse(&self.extension(&header)?);
                    pax = Some(parsed.ok_or_else(|| self.stream.malformed("a PAX record is invalid"))?);
                }
                b'L' => long_path = Some(header::until_nul(&self.extension(&header)?).to_vec()),
                b'K' => long_target = Some(header::until_nul(&self.extension(&header)?).to_vec()),
                // Global PAX headers and volume labels describe the archive, not its files.
                b'g' | b'V' => _ = self.extension(&header)?,
                _ => {
                    let mut pax = pax.unwrap_or_default();
                    pax.path = pax.path.or(long_path);
                    pax.link_target = pax.link_target.or(long_target);
                    return self.entry(&header, pax).map(Some);
                }
            }
        }
        if pax.is_some() || long_path.is_some() || long_target.is_some() {
            return Err(self.stream.malformed("an extended header has no entry after it"));
        }
        Ok(None)
    }

    /// Where the current file has data.
    pub fn extents(&self) -> &[Range<u64>] {
        &self.pending.extents
    }

    /// Hands `sink` the data of the current file, and zeros for those of its holes that lie within `filled`. These
    /// ranges are in order.
    pub fn copy_data(
        &mut self,
        filled: impl IntoIterator<Item = Range<u64>>,
        mut sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        const ZEROS: &[u8] = &[0; 4096];
        let FileMap { size_bytes, extents } = mem::take(&mut self.pending);
        let (mut position, mut filled) = (0, filled.into_iter().peekable());
        // The empty extent at the end makes a trailing hole like any other.
        for extent in extents.into_iter().chain(Some(size_bytes..size_bytes)) {
            while let Some(range) = filled.peek().filter(|range| range.start.max(position) < extent.start) {
                position = position.max(range.start);
                let left = range.end.min(extent.start).saturating_sub(position);
                match ZEROS.len().min(usize::try_from(left).unwrap_or(usize::MAX)) {
                    0 => _ = filled.next(),
                    length => sink(&ZEROS[..length]).map(|()| position += length as u64)?,
                }
            }
            self.stream.copy(extent.end - extent.start, &mut sink)?;
            position = extent.end;
        }
        self.stream.skip_padding()
    }

    fn next_header(&mut self) -> Result<Option<Header>, Error> {
        const END: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
        if self.stream.ends_unmarked()? {
            return Ok(None);
        }
        let block = self.stream.block()?;
        if block != END {
            let header = Header::new(block);
            return header.map(Some).ok_or_else(|| self.stream.malformed("a header has a wrong checksum"));
        }
        if !self.stream.ends_unmarked()? && self.stream.block()? != END {
            return Err(self.stream.malformed("a header is all zeros"));
        }
        self.stream.expect_only_zeros().map(|()| None)
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let size_bytes = self.field(header, header::SIZE, None)?;
        Limit::ExtendedHeaderBytes.check(size_bytes)?;
        let mut content = Vec::new();
        self.stream.copy(size_bytes, |piece| {
            content.extend_from_slice(piece);
            Ok(())
        })?;
        self.stream.skip_padding()?;
        Ok(content)
    }

    fn entry(&mut self, header: &Header, mut pax: Pax) -> Result<Entry, Error> {
        let sparse_path = pax.sparse.as_mut().and_then(|sparse| sparse.path.take());
        let path = sparse_path.or(pax.path.take()).unwrap_or_else(|| header.path());
        Limit::PathBytes.check(path.len())?;
        let kind = self.kind(header, &mut pax, &path)?;
        let attributes = Attributes {
            permissions: (self.field::<u32>(header, header::MODE, None)? & 0o7777) as u16,
            uid: sandbox_id(self.field(header, header::UID, pax.uid)?),
            gid: sandbox_id(self.field(header, header::GID, pax.gid)?),
            mtime: match pax.mtime {
                Some(mtime) => mtime,
                None => Timestamp { seconds: self.field(header, header::MTIME, None)?, nanoseconds: 0 },
            },
        };
        acl::normalize(&mut pax.xattrs, &pax.text_acls).map_err(|why| ArchiveError::bad_entry(&path, why))?;
        Ok(Entry { path, kind, attributes, xattrs: pax.xattrs })
    }

    fn kind(&mut self, header: &Header, pax: &mut Pax, path: &[u8]) -> Result<Kind, Error> {
        let refuse = |why| Error::from(ArchiveError::bad_entry(path, why));
        let target = pax.link_target.take().unwrap_or_else(|| header.link_target());
        Limit::PathBytes.check(target.len())?;
        let device = || match (header.number(header::DEVICE_MAJOR), header.number(header::DEVICE_MINOR)) {
            (Some(major @ ..0x1000), Some(minor @ ..0x10_0000)) => Ok(Device { major, minor }),
            _ => Err(refuse("its device number is out of range")),
        };
        Ok(match header.type_flag() {
            // V7 had no type for directories, only the slash.
            b'\0' | b'0' if path.ends_with(b"/") => Kind::Directory,
            b'\0' | b'0' | b'7' | b'S' => {
                self.pending = self.file_map(header, pax, path)?;
                Kind::File { size_bytes: self.pending.size_bytes }
            }
            b'1' => Kind::HardLink { target },
            b'2' if target.is_empty() || target.contains(&0) => {
                return Err(refuse("its target is not a path"));
            }
            b'2' => Kind::Symlink { target },
            b'3' => Kind::CharDevice(device()?),
            b'4' => Kind::BlockDevice(device()?),
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            _ => return Err(refuse("its type is not a file, directory, link, device or fifo")),
        })
    }

    fn file_map(&mut self, header: &Header, pax: &Pax, path: &[u8]) -> Result<FileMap, Error> {
        let stored_bytes = self.field(header, header::SIZE, pax.size_bytes)?;
        match pax.sparse {
            _ if header.type_flag() == b'S' => FileMap::read_gnu(header, stored_bytes, &mut self.stream),
            None => Ok(FileMap::dense(stored_bytes)),
            Some(Sparse { version: (Some(1), Some(0)), size_bytes: Some(size_bytes), .. }) => {
                FileMap::read_pax(size_bytes, stored_bytes, &mut self.stream)
            }
            Some(_) => Err(ArchiveError::bad_entry(path, "only version 1.0 of PAX sparse files is read"))?,
        }
    }

    /// A numeric header field, unless a PAX record overrides it.
    fn field<T: TryFrom<i128>>(&self, header: &Header, at: Range<usize>, pax: Option<T>) -> Result<T, Error> {
        pax.or_else(|| header.number(at))
            .ok_or_else(|| self.stream.malformed("a header has an invalid number"))
    }
}
