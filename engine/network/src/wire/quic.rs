//! Telling the datagrams that open a QUIC connection. Their server name is not read: refused, a client uses TCP.

/// A server ignores a first datagram that is shorter (RFC 9000, section 14.1).
const MIN_INITIAL_BYTES: usize = 1200;

const LONG_HEADER: u8 = 0x80;

pub fn opens_quic(datagram: &[u8]) -> bool {
    let Some(&[flags, ref version @ ..]) = datagram.first_chunk::<5>() else { return false };
    let is_known = matches!(
        version,
        // Versions 1 and 2, the drafts, Google's and Meta's.
        [0, 0, 0, 1]
            | [0x6b, 0x33, 0x43, 0xcf]
            | [0xff, 0, 0, _]
            | [b'Q' | b'T', b'0', ..]
            | [0xfa, 0xce, 0xb0, _]
    );
    datagram.len() >= MIN_INITIAL_BYTES && flags & LONG_HEADER != 0 && is_known
}
