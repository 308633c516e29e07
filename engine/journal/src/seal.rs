//! ```text
//! file   = "DSECJRNL", version: u32, key: [u8; 32], record*
//! record = the key's first 4 bytes, checksum: [u8; 8], frame
//! ```
//!
//! Recovery searches past damage for the next record. Records hold a sandbox's output, which must
//! never pass for one there, so the checksum is BLAKE3 under a key that is random for each file.

use std::io::{self, ErrorKind};

use dsec_proto::limits::MAX_FRAME_BYTES;

use crate::Record;

const MAGIC: &[u8; 8] = b"DSECJRNL";
const VERSION: u32 = 1;

pub const HEADER_BYTES: usize = 44;
const MARKER_BYTES: usize = 4;
const CHECKSUM_BYTES: usize = 8;

/// What comes before a frame's own bytes, its length included.
pub const PREFIX_BYTES: usize = MARKER_BYTES + CHECKSUM_BYTES + 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal([u8; 32]);

impl Seal {
    pub(crate) fn new() -> io::Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key).map_err(io::Error::other)?;
        Ok(Self(key))
    }

    /// For a test that must repeat. A real file's key is random.
    pub fn with_key(key: [u8; 32]) -> Self {
        Self(key)
    }

    pub fn header(&self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.0].concat()
    }

    pub(crate) fn from_header(bytes: &[u8]) -> io::Result<Self> {
        let (version, key) = bytes
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.split_first_chunk())
            .and_then(|(version, rest)| Some((u32::from_le_bytes(*version), *rest.first_chunk()?)))
            .ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "its header is damaged"))?;
        if version != VERSION {
            let why = format!("it has version {version}, and this dsec knows {VERSION}");
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        Ok(Self(key))
    }

    /// The bytes that add `records` to this seal's file.
    pub fn wrap<'a>(&self, records: impl IntoIterator<Item = &'a Record>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for Record(frame) in records {
            bytes.extend_from_slice(&self.0[..MARKER_BYTES]);
            bytes.extend_from_slice(&self.checksum(frame));
            bytes.extend_from_slice(frame);
        }
        bytes
    }

    /// The whole length of the record that `bytes` seem to begin.
    pub(crate) fn length(&self, bytes: &[u8]) -> Option<usize> {
        let length = bytes.strip_prefix(&self.0[..MARKER_BYTES])?.get(CHECKSUM_BYTES..)?.first_chunk()?;
        Some(u32::from_le_bytes(*length) as usize)
            .filter(|length| *length <= MAX_FRAME_BYTES)
            .map(|length| PREFIX_BYTES + length)
    }

    /// The record that `bytes` begin with, and its whole length.
    pub(crate) fn unwrap(&self, bytes: &[u8]) -> Option<(Record, usize)> {
        let length = self.length(bytes)?;
        let (checksum, frame) = bytes.get(MARKER_BYTES..length)?.split_at(CHECKSUM_BYTES);
        (checksum == self.checksum(frame)).then(|| (Record(frame.into()), length))
    }

    fn checksum(&self, frame: &[u8]) -> [u8; CHECKSUM_BYTES] {
        *blake3::keyed_hash(&self.0, frame).as_bytes().first_chunk().expect("a hash has 32 bytes")
    }
}
