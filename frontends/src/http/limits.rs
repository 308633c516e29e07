//! What clients can make the server hold.

use std::time::Duration;

/// Further ones wait in the kernel's queue, while slow clients are dropped for them.
pub const MAX_CONNECTIONS: usize = 16_384;

/// Fewer than the connections, so that the next client is told to try again and not left waiting. A request whose
/// reply is streamed counts until that ends.
pub const MAX_REQUESTS: usize = 8192;

/// A request's line and headers.
pub const MAX_HEAD_BYTES: usize = 32 * 1024;

pub const MAX_BODY_BYTES: usize = dsec_proto::limits::MAX_FNCALL_DATA_BYTES;

/// For all requests together, and as much again for all replies.
pub const MAX_BUFFERED_BYTES: usize = 1 << 30;

/// How long a client has for each step: to send a head, to send a body, and to take a reply.
/// For a body that is streamed, in either direction, each piece is a step.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// A client falls behind while the server waits for it, and catches up by moving bytes faster than this.
pub const PACE_BYTES_PER_S: f64 = 1024.0 * 1024.0;

/// One that is further behind may be dropped, but only when something that it holds has run short.
pub const MAX_LAG: Duration = Duration::from_millis(500);
