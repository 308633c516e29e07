//! A frame is a little-endian `u32` length and that many bytes of FlatBuffers.

use flatbuffers::{FlatBufferBuilder, VerifierOptions};

use crate::limits::MAX_FRAME_BYTES;
use crate::schema::Schema;
use crate::{Fault, Result};

pub use crate::schema::Frame;

const PREFIX_BYTES: usize = size_of::<u32>();

/// Appends `frame` to `out` and returns its length, or leaves `out` alone if the frame is too large.
pub fn encode<S: Schema>(frame: &Frame<S>, out: &mut Vec<u8>) -> Result<u32> {
    let mut builder = FlatBufferBuilder::with_capacity(frame.body.payload_bytes() + 512);
    S::write(frame, &mut builder);
    let bytes = builder.finished_data();
    let length =
        u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= MAX_FRAME_BYTES).ok_or_else(|| {
            let (name, size) = (frame.body.name(), bytes.len());
            let fault = Fault::invalid(format!(
                "the {name} message is too long: {size} bytes, over the limit of {MAX_FRAME_BYTES}"
            ));
            // Only a program's text or a path, which a model may have written, can make these so long.
            if matches!(name, "Exec" | "StartJob" | "FnCall" | "Download" | "Upload" | "MakeFolder")
                || name.ends_with("File")
            {
                fault.by_workload()
            } else {
                fault
            }
        })?;
    out.extend_from_slice(&length.to_le_bytes());
    out.extend_from_slice(bytes);
    Ok(length)
}

/// Cuts a byte stream into frames, and verifies each before any field of it is read.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    decoded_bytes: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.decoded_bytes));
        self.buffer.extend_from_slice(bytes);
    }

    pub fn held_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole frame and its length. A length over `limit_bytes` is refused before its bytes arrive.
    pub fn next<S: Schema>(&mut self, limit_bytes: usize) -> Result<Option<(Frame<S>, u32)>> {
        let Some((prefix, rest)) = self.buffer[self.decoded_bytes..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*prefix);
        if length as usize > limit_bytes {
            // The start of a TLS alert or handshake.
            if matches!(prefix, [0x15 | 0x16, 3, 1..=4, _]) {
                return Err(Fault::protocol("the peer speaks TLS: both ends need tls://, or both tcp://"));
            }
            return Err(Fault::protocol(format!(
                "oversized frame: {length} bytes, over the limit of {limit_bytes}"
            )));
        }
        let Some(bytes) = rest.get(..length as usize) else { return Ok(None) };
        let frame = verify(bytes)?;
        self.decoded_bytes += PREFIX_BYTES + bytes.len();
        if self.decoded_bytes == self.buffer.len() {
            // Thousands of connections are idle at any time, and none should hold a buffer.
            *self = Self::default();
        }
        Ok(Some((frame, length)))
    }
}

fn verify<S: Schema>(bytes: &[u8]) -> Result<Frame<S>> {
    // Offsets may point at one string many times, so a small frame could unpack to a huge message.
    // Honest frames only share vtables, which the verifier counts at each use.
    let options = VerifierOptions { max_apparent_size: 4 * bytes.len() + 1024, ..VerifierOptions::default() };
    S::read(&options, bytes)
        .map_err(|error| Fault::protocol(format!("malformed frame: {}", error.to_string().trim_end())))
}
