//! The header of a vsock packet (virtio 1.2, section 5.10.6).

use crate::virtio::field;

pub const HEADER_BYTES: usize = 44;
pub const HOST_CID: u64 = 2;
/// No guest can address another, so all have the same.
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown: what its sender will no longer do.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub bytes: u32,
    pub kind: u16,
    pub operation: u16,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub buffer_bytes: u32,
    /// How much the sender has ever taken out of that buffer.
    pub forwarded_bytes: u32,
}

impl Header {
    pub fn parse(raw: &[u8; HEADER_BYTES]) -> Self {
        let word = |offset| u32::from_le_bytes(field(raw, offset));
        Self {
            source_cid: u64::from_le_bytes(field(raw, 0)),
            destination_cid: u64::from_le_bytes(field(raw, 8)),
            source_port: word(16),
            destination_port: word(20),
            bytes: word(24),
            kind: u16::from_le_bytes(field(raw, 28)),
            operation: u16::from_le_bytes(field(raw, 30)),
            flags: word(32),
            buffer_bytes: word(36),
            forwarded_bytes: word(40),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        [
            [self.source_cid, self.destination_cid].map(u64::to_le_bytes).as_flattened(),
            [self.source_port, self.destination_port, self.bytes].map(u32::to_le_bytes).as_flattened(),
            [self.kind, self.operation].map(u16::to_le_bytes).as_flattened(),
            [self.flags, self.buffer_bytes, self.forwarded_bytes].map(u32::to_le_bytes).as_flattened(),
        ]
        .concat()
    }

    /// The reset that answers this packet.
    pub fn refusal(&self) -> Self {
        Self {
            source_cid: self.destination_cid,
            destination_cid: GUEST_CID,
            source_port: self.destination_port,
            destination_port: self.source_port,
            kind: self.kind,
            operation: RESET,
            ..Self::default()
        }
    }
}
