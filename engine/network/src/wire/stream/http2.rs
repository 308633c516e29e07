//! The authority of each request in HTTP/2 without TLS, as gRPC often is.

use super::hpack::{Decoder, Field};
use super::http::{HTTP2_PREFACE, MALFORMED, NO_HOST};
use super::step::{Outcome, Step};
use crate::rules::Claim;

const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const PUSH_PROMISE: u8 = 5;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

#[derive(Debug, Default)]
pub struct Http2 {
    has_preface: bool,
    decoder: Decoder,
    /// Where the next frame begins in the input. The frames of one block of headers are held together.
    offset: usize,
    block: Vec<u8>,
}

impl Http2 {
    pub fn step(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Outcome {
        if !std::mem::replace(&mut self.has_preface, true) {
            return Ok(Step::pass(HTTP2_PREFACE.len()));
        }
        loop {
            let is_first = self.offset == 0;
            let Some((header, rest)) = input[self.offset..].split_first_chunk::<FRAME_HEADER_BYTES>() else {
                return Ok(if is_first { Step::Peek } else { Step::Hold });
            };
            let [high, middle, low, kind, flags, ..] = *header;
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            match (kind, is_first) {
                (HEADERS, true) | (CONTINUATION, false) => {}
                (PUSH_PROMISE | CONTINUATION, true) | (_, false) => return Err(MALFORMED),
                _ => return Ok(Step::pass(FRAME_HEADER_BYTES + length)),
            }
            let Some(payload) = rest.get(..length) else { return Ok(Step::Hold) };
            self.block.extend(if is_first { fragment(payload, flags).ok_or(MALFORMED)? } else { payload });
            self.offset += FRAME_HEADER_BYTES + length;
            if flags & END_HEADERS != 0 {
                claims.extend(self.decode()?.map(Claim::Site));
                return Ok(Step::pass(std::mem::take(&mut self.offset)));
            }
        }
    }

    /// Gives the block's host. Trailers have none.
    fn decode(&mut self) -> Result<Option<String>, &'static str> {
        let fields = self.decoder.decode(&std::mem::take(&mut self.block)).ok_or(MALFORMED)?;
        let mut hosts =
            fields.iter().filter_map(|field| if let Field::Host(host) = field { Some(host) } else { None });
        match hosts.next() {
            Some(host) if hosts.all(|other| other == host) => Ok(Some(host.to_string())),
            Some(_) => Err("a repeated HTTP header"),
            None if fields.iter().any(|field| matches!(field, Field::Pseudo)) => Err(NO_HOST),
            None => Ok(None),
        }
    }
}

/// The part of a `HEADERS` frame that belongs to the block.
fn fragment(mut payload: &[u8], flags: u8) -> Option<&[u8]> {
    let padding = if flags & PADDED == 0 { 0 } else { usize::from(*payload.split_off_first()?) };
    let start = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
    payload.get(start..payload.len().checked_sub(padding)?)
}
