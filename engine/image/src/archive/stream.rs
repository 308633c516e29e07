//! The bytes of a tar: decompressed, counted and bounded.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

use super::header::{BLOCK_BYTES, Header};
use crate::notation::Notation;
use crate::{ArchiveError, Error, Limit};

const BUFFER_BYTES: usize = 128 << 10;

pub(super) struct Stream<'a> {
    plain: BufReader<Box<dyn Read + 'a>>,
    offset: u64,
    /// Some builders end a layer right after its last file. Its digest shows that nothing is missing.
    needs_marker: bool,
}

/// Recognises the compression. The result's errors mean something only to [`blame`].
pub(crate) fn decompress<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>, Error> {
    let (start, input) = peek(Source(input))?;
    let buffered = |input| BufReader::with_capacity(BUFFER_BYTES, input);
    Ok(match start[..] {
        // A tar starts with a file name, which may look like any magic number.
        _ if is_header(&start) => Box::new(input),
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(buffered(input))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(buffered(input)).map_err(blame)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Err(ArchiveError::UnsupportedCompression("xz"))?,
        [b'B', b'Z', b'h', ..] => Err(ArchiveError::UnsupportedCompression("bzip2"))?,
        _ => Box::new(input),
    })
}

impl<'a> Stream<'a> {
    /// Checks that a tar header comes first. Only a layer over others may have no entries.
    pub fn open(plain: impl Read + 'a, notation: Notation) -> Result<Self, Error> {
        let (start, plain) = peek(plain)?;
        let is_empty = start.iter().all(|&byte| byte == 0);
        if is_header(&start) || (is_empty && notation != Notation::Root) {
            let plain = BufReader::with_capacity(BUFFER_BYTES, Box::new(plain) as _);
            Ok(Self { plain, offset: 0, needs_marker: notation != Notation::Oci })
        } else if is_empty {
            Err(ArchiveError::Empty.into())
        } else if Header::is_cut_short(&start) {
            Err(ArchiveError::Truncated.into())
        } else {
            Err(ArchiveError::NotTar.into())
        }
    }

    /// Whether the input ends here, and may.
    pub fn ends_unmarked(&mut self) -> Result<bool, Error> {
        Ok(!self.needs_marker && self.plain.fill_buf().map_err(blame)?.is_empty())
    }

    pub fn malformed(&self, why: &'static str) -> Error {
        ArchiveError::Malformed { offset: self.offset, why }.into()
    }

    /// Hands the next `count` bytes to `sink`, in pieces.
    pub fn copy(
        &mut self,
        mut count: u64,
        mut sink: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        Limit::TotalBytes.check(self.offset.saturating_add(count))?;
        while count > 0 {
            let buffer = self.plain.fill_buf().map_err(blame)?;
            let length = buffer.len().min(usize::try_from(count).unwrap_or(usize::MAX));
            if length == 0 {
                return Err(ArchiveError::Truncated.into());
            }
            sink(&buffer[..length])?;
            self.plain.consume(length);
            self.offset += length as u64;
            count -= length as u64;
        }
        Ok(())
    }

    pub fn block(&mut self) -> Result<[u8; BLOCK_BYTES], Error> {
        self.offset += BLOCK_BYTES as u64;
        Limit::TotalBytes.check(self.offset)?;
        let mut block = [0; BLOCK_BYTES];
        self.plain.read_exact(&mut block).map_err(blame)?;
        Ok(block)
    }

    pub fn skip_padding(&mut self) -> Result<(), Error> {
        if self.ends_unmarked()? {
            return Ok(());
        }
        self.copy(self.offset.next_multiple_of(BLOCK_BYTES as u64) - self.offset, |_| Ok(()))
    }

    /// Reads to the end of the input, which is where a decompressor checks its checksum.
    pub fn expect_only_zeros(&mut self) -> Result<(), Error> {
        loop {
            let buffer = self.plain.fill_buf().map_err(blame)?;
            let length = buffer.len() as u64;
            if length == 0 {
                return Ok(());
            }
            if buffer.iter().any(|&byte| byte != 0) {
                return Err(self.malformed("there is data after the end-of-archive marker"));
            }
            self.copy(length, |_| Ok(()))?;
        }
    }
}

/// Returns the first block of `input`, or all of a shorter one, and a reader that starts over.
pub(crate) fn peek(mut input: impl Read) -> Result<(Vec<u8>, impl Read), Error> {
    let mut start = Vec::new();
    input.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut start).map_err(blame)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}

pub(crate) fn is_header(bytes: &[u8]) -> bool {
    bytes.try_into().is_ok_and(|block| Header::new(block).is_some())
}

/// The caller's reader. Its errors are marked, to tell them from a decompressor's.
struct Source<R>(R);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct SourceError(io::Error);

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(|error| io::Error::other(SourceError(error))),
            }
        }
    }
}

pub(crate) fn blame(error: io::Error) -> Error {
    match error.downcast() {
        Ok(SourceError(cause)) => Error::of_input(cause),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => ArchiveError::Truncated.into(),
        Err(error) => ArchiveError::Decompression(error).into(),
    }
}
