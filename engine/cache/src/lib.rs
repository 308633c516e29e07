//! A node's cache of layers. A process of its own runs the [`Server`], and each shard a [`queue::Queue`].
//!
//! ```text
//! EROFS ─▶ fuse ─▶ layer ──hit──▶ file
//!                    │ ▲
//!               miss ▼ │ frames          (message)
//!                   queue ─▶ store
//! ```
//!
//! The server alone verifies, writes and evicts chunks, and it never touches the store. Shards read the
//! store, and never touch the cache. `docs/internals/lazy-loading.md` has the whole picture.

mod cache;
mod file;
mod fuse;
mod idle;
mod layer;
mod links;
pub mod message;
mod outbox;
pub mod queue;
mod server;

pub use server::{Handover, Server};

/// A panic ends the process, so no lock is ever found poisoned.
const POISONED: &str = "a panic ends the process";

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
