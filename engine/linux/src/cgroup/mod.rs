//! Cgroups, on version 2 and on hybrid hosts, behind one set of types.
//!
//! ```text
//! <where the node started>/dsec-<node>/        version 2, on every host
//!     node/                                    the supervisor, if controllers are on version 2
//!         engine/, http/                       each of the supervisor's children, and all that it starts
//!     agents/                                  every agent, outside its sandbox's limits
//!     sandboxes/<id>/                          the limits, if controllers are on version 2
//!         <n>/                                 one command and all that it starts
//!
//! <where the node started>/dsec-<node>/        the node's processes and agents, in version 1's cpu
//!     <id>/                                    the limits, in version 1's memory, cpu and pids; for a slot, also cpuacct
//! ```
//!
//! Only a sandbox's own cgroup has controllers, since a memory cgroup costs memory on every core.

mod activity;
mod delegate;
mod discover;
mod freezer;
mod members;
mod memory;
mod oom;
mod precedence;
mod reclaim;
mod restore;
mod sandbox;
mod slot;
mod tree;
mod usage;

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::Path;

pub use activity::{Activity, Owner};
pub use delegate::{Command, Delegate, cpu_used};
pub use discover::{Legacy, Paths, apart_from_cpu};
pub use freezer::Frozen;
pub use members::Member;
pub use memory::Memory;
pub use oom::OutOfMemory;
pub use precedence::Precedence;
pub use restore::{Layout, Restoring};
pub use sandbox::Limits;
pub use slot::{Shortages, Slot};
pub use tree::{Subtree, Tree};
pub use usage::Usage;

use crate::{Context, Result};

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

fn set(cgroup: &Path, file: &str, value: impl Display) -> Result<()> {
    let path = cgroup.join(file);
    let written = File::options()
        .write(true)
        .open(&path)
        .and_then(|mut file| file.write_all(value.to_string().as_bytes()));
    written.step(format_args!("write {value} to {path:?}"))
}

fn make(cgroup: &Path) -> Result<()> {
    std::fs::create_dir(cgroup).step(format_args!("create the cgroup {cgroup:?}"))
}
