//! The server name of each ClientHello.
//!
//! A server may ask for a second ClientHello, which can have another name and can follow early data. So records
//! are followed to the stream's end, or until the client goes on to another handshake message.

use super::step::{MAX_HELD_BYTES, Outcome, Step, name};
use crate::rules::Claim;

const RECORD_HEADER_BYTES: usize = 5;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: &[u8] = &[0, 0];
const HOST_NAME: &[u8] = &[0];
const VERSION_AND_RANDOM_BYTES: usize = 34;

const MALFORMED: &str = "malformed TLS";

#[derive(Debug, Default)]
pub struct Tls {
    /// Where the next record begins in the input. The records of the first hello are held together.
    offset: usize,
    /// As much of a handshake message as has come.
    message: Vec<u8>,
    has_hello: bool,
}

impl Tls {
    pub fn step(&mut self, input: &[u8], claims: &mut Vec<Claim>) -> Outcome {
        loop {
            let Some((&[kind, _, _, high, low], rest)) = input[self.offset..].split_first_chunk() else {
                return Ok(if self.has_hello { Step::Peek } else { Step::Hold });
            };
            let length = usize::from(u16::from_be_bytes([high, low]));
            match kind {
                HANDSHAKE if length > 0 => {}
                _ if self.has_hello => return Ok(Step::pass(RECORD_HEADER_BYTES + length)),
                _ => return Err(MALFORMED),
            }
            let Some(fragment) = rest.get(..length) else { return Ok(Step::Hold) };
            self.message.extend_from_slice(fragment);
            self.offset += RECORD_HEADER_BYTES + length;
            while let Some(&kind) = self.message.first() {
                if kind != CLIENT_HELLO {
                    return if self.has_hello { Ok(Step::Finish) } else { Err(MALFORMED) };
                }
                let Some(hello) = Fields(&self.message[1..]).vector(3) else { break };
                let (site, bytes) = (server_name(hello)?, 4 + hello.0.len());
                claims.push(Claim::Site(site));
                self.message.drain(..bytes);
                self.has_hello = true;
            }
            if self.message.len() > MAX_HELD_BYTES {
                return Err("an overlong ClientHello");
            }
            // What looks like part of a later hello may be TLS 1.2's encrypted Finished, after which the client
            // waits. So only the record that completes a later hello is kept from the server.
            if self.has_hello {
                return Ok(Step::pass(std::mem::take(&mut self.offset)));
            }
        }
    }
}

fn server_name(hello: Fields) -> Result<String, &'static str> {
    match server_names(hello).ok_or(MALFORMED)?[..] {
        [] => Err("TLS without a server name"),
        [only] => Ok(name(only)),
        _ => Err(MALFORMED),
    }
}

fn server_names(mut hello: Fields<'_>) -> Option<Vec<&[u8]>> {
    hello.bytes(VERSION_AND_RANDOM_BYTES)?;
    let (_session, _ciphers, _compressions) = (hello.vector(1)?, hello.vector(2)?, hello.vector(1)?);
    let mut extensions = if hello.0.is_empty() { hello } else { hello.vector(2)? };
    let mut names = Vec::new();
    while !extensions.0.is_empty() {
        let (kind, mut data) = (extensions.bytes(2)?, extensions.vector(2)?);
        if kind == SERVER_NAME {
            let mut list = data.vector(2)?;
            let (kind, name) = (list.bytes(1)?, list.vector(2)?);
            (kind == HOST_NAME && list.0.is_empty() && data.0.is_empty()).then(|| names.push(name.0))?;
        }
    }
    hello.0.is_empty().then_some(names)
}

/// What is left of a structure.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// It begins with its length, in `width` bytes.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.bytes(width)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
        self.bytes(length).map(Self)
    }
}
