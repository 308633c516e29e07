//! Reading what sandboxes send, and writing the answers. It does no I/O, and is fuzzed.

mod dns;
mod packet;
mod quic;
mod stream;

pub use dns::{Answer, Question, TTL};
pub use packet::{Content, Ends, Packet};
pub use quic::opens_quic;
pub use stream::{Inspected, Inspector, MAX_HELD_BYTES};
