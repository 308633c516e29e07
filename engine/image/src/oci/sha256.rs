//! The digests that OCI images use.

use std::fmt;
use std::io::{self, Read};

use serde::Deserialize;
use sha2::Digest as _;

use crate::ArchiveError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Sha256([u8; 32]);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(sha2::Sha256::digest(bytes).into())
    }

    pub fn hex(self) -> String {
        hex::encode(self.0)
    }

    pub fn verify(self, found: Self) -> Result<(), ArchiveError> {
        if found == self { Ok(()) } else { Err(ArchiveError::WrongDigest(self.to_string())) }
    }
}

impl TryFrom<String> for Sha256 {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut bytes = [0; 32];
        match text.strip_prefix("sha256:").map(|hex| hex::decode_to_slice(hex, &mut bytes)) {
            Some(Ok(())) => Ok(Self(bytes)),
            _ => Err(format!("the digest '{text:.80}' is not 'sha256:' and 64 hex digits")),
        }
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

#[derive(Default)]
pub(crate) struct Hasher(sha2::Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Of all the bytes so far.
    pub fn digest(&self) -> Sha256 {
        Sha256(self.0.clone().finalize().into())
    }
}

/// Hashes what is read through it.
pub(crate) struct Hashing<R>(R, Hasher);

impl<R> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, Hasher::default())
    }

    pub fn finish(self) -> Sha256 {
        self.1.digest()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.update(&buffer[..length]);
        Ok(length)
    }
}
