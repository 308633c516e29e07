//! Reading what sandboxes send, and writing the answers. It does no I/O, and is fuzzed.

mod dns;
mod packet;

pub use dns::{Answer, Question, TTL};
pub use packet::{Content, Ends, Packet};
