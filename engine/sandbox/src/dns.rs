//! The little of DNS that answers for a group's own names. A general library would double the size of every agent.

use std::net::Ipv4Addr;

const HEADER_BYTES: usize = 12;
const MAX_LABEL_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 255;

/// So many fit in 512 bytes beside the longest name, and so no answer needs TCP.
const MAX_ADDRESSES: u8 = 15;
const TTL_S: u32 = 600;

/// The type `A`, and the class `IN`.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];
/// Refers to the name in the question.
const SAME_NAME: [u8; 2] = [0xc0, 12];

const NO_ERROR: u8 = 0;
const SERVER_FAILURE: u8 = 2;

#[derive(Debug)]
pub struct Query<'a> {
    /// Its header and its question.
    bytes: &'a [u8],
    /// Without a dot at the end.
    pub name: Vec<u8>,
}

impl<'a> Query<'a> {
    /// Takes only a plain query with one question. Whatever follows that is not read.
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let [_, _, flags, _, 0, 1, ..] = *datagram.get(..HEADER_BYTES)? else { return None };
        let (mut end, mut labels) = (HEADER_BYTES, Vec::new());
        while let length @ 1.. = usize::from(*datagram.get(end)?) {
            labels.push(datagram.get(end + 1..=end + length)?);
            end += 1 + length;
            (length <= MAX_LABEL_BYTES && end - HEADER_BYTES < MAX_NAME_BYTES).then_some(())?;
        }
        let is_query = flags >> 3 == 0;
        is_query.then_some(Self { bytes: datagram.get(..end + 1 + ADDRESS.len())?, name: labels.join(&b'.') })
    }

    /// For a name that has these addresses, and no other records.
    pub fn answer(&self, addresses: &[Ipv4Addr]) -> Vec<u8> {
        let wanted = if self.bytes.ends_with(&ADDRESS) { addresses } else { &[] };
        let count = wanted.len().try_into().unwrap_or(u8::MAX).min(MAX_ADDRESSES);
        let mut reply = self.reply(NO_ERROR, count);
        for address in &wanted[..count.into()] {
            reply.extend(
                [&SAME_NAME[..], &ADDRESS, &TTL_S.to_be_bytes(), &[0, 4], &address.octets()].concat(),
            );
        }
        reply
    }

    pub fn failure(&self) -> Vec<u8> {
        self.reply(SERVER_FAILURE, 0)
    }

    fn reply(&self, code: u8, answers: u8) -> Vec<u8> {
        const RESPONSE: u8 = 0x80;
        const RECURSION_DESIRED: u8 = 0x01;
        const RECURSION_AVAILABLE: u8 = 0x80;
        let mut reply = self.bytes.to_vec();
        reply[2] = RESPONSE | reply[2] & RECURSION_DESIRED;
        reply[3..HEADER_BYTES].copy_from_slice(&[RECURSION_AVAILABLE | code, 0, 1, 0, answers, 0, 0, 0, 0]);
        reply
    }
}
