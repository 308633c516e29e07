//! The wire protocol of dsec. Nothing here reads a clock, and only the features add any I/O.
//!
//! Each layer is built on the one above it:
//!
//! | Module      | Gives                                                            |
//! |-------------|------------------------------------------------------------------|
//! | [`message`], [`guest`], [`shard`], [`journal`] | The tables of each [`schema`] as plain structs |
//! | [`frame`]   | Messages as length-prefixed, verified bytes                      |
//! | [`mux`]     | The handshake, and many calls with flow control, as a state machine |
//! | [`link`]    | The same as futures, for any executor                            |
//! | [`socket`]  | The loop that joins a link to any runtime's socket               |

#[cfg(feature = "dial")]
pub mod dial;
mod endpoint;
mod fault;
pub mod frame;
#[allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::pedantic, clippy::restriction)]
#[rustfmt::skip]
mod generated;
pub mod fuse;
pub mod guest;
mod id;
pub mod journal;
pub mod limits;
pub mod link;
pub mod message;
pub mod misses;
pub mod mux;
#[cfg(feature = "tokio")]
pub mod on_tokio;
pub mod peek;
pub mod process;
pub mod project;
mod revision;
pub mod schema;
pub mod search;
pub mod serial;
pub mod shard;
pub mod sheet;
pub mod socket;
pub mod tally;
#[cfg(feature = "tls")]
pub mod tls;

pub use endpoint::Endpoint;
pub use fault::Result;
pub use id::{CheckpointId, SandboxId};
pub use message::{Body, Code, Fault};

/// These two speak the public API.
pub type Link = link::Link<Body>;
pub type Call = link::Call<Body>;

/// What commands get when nothing sets `PATH`.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
