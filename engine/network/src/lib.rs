//! The router: sandboxes' links, the egress filter and DNS.
//!
//! | Module | Its job |
//! |---|---|
//! | [`rules`] | What a sandbox may reach |
//! | `filter` | The eBPF programs that hold each packet to that |
//! | `hub` | The namespace in which all links end, with the filter and its taps |
//! | `relay` | Carries what is allowed through the router's own sockets, and rejects the rest |
//! | [`wire`] | Reads packets, DNS queries, and the names in HTTP and TLS |
//! | [`control`] | How an engine asks for all this |
//! | [`private`] | A group's own networks, which need no router |
//!
//! docs/internals/network.md has a diagram.

pub mod addresses;
mod budget;
pub mod control;
mod filter;
pub mod gate;
mod hub;
mod lines;
mod link;
mod netlink;
pub mod private;
mod relay;
mod resolver;
mod router;
pub mod rules;
mod serve;
pub mod wire;

use std::io;
use std::sync::{Mutex, MutexGuard};

use rustix::io::Errno;

pub use serve::run;

/// Whether this host can have a router. It needs root, and leaves nothing behind.
pub fn probe() -> dsec_linux::Result<()> {
    hub::Hub::new().map(drop)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

/// Whether the node lacked something, such as a descriptor or memory.
fn is_shortage(error: &io::Error) -> bool {
    const SHORTAGES: [Errno; 6] =
        [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS, Errno::NOSPC, Errno::AGAIN];
    Errno::from_io_error(error).is_some_and(|errno| SHORTAGES.contains(&errno))
}
