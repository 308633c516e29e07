//! Putting a node's own processes ahead of its sandboxes for the CPU.
//!
//! A cgroup's weight, and `cpu.idle` too, counts only among its siblings. On version 2 all sandboxes together
//! are one sibling of the node's processes and of the agents. On version 1 the node moves in beside them.

use std::path::PathBuf;

use super::{Paths, Tree, set};
use crate::Result;

/// Against 100 for the node's processes, and 100 for the agents.
const SANDBOXES_WEIGHT: u32 = 10;

/// Drop it before the tree is removed.
#[derive(Debug)]
pub struct Precedence {
    /// The version 1 cgroup that the caller left.
    left: Option<PathBuf>,
}

impl Tree {
    /// For the caller, and all that it starts from now on.
    pub fn take_precedence(&self) -> Result<Precedence> {
        let left = Paths::of_this_process()?.legacy.map(|own| own.cpu);
        match &self.0.legacy {
            Some(legacy) => set(&legacy.cpu, "cgroup.procs", 0)?,
            None => set(&self.0.unified.join("sandboxes"), "cpu.weight", SANDBOXES_WEIGHT)?,
        }
        Ok(Precedence { left })
    }
}

impl Drop for Precedence {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.left.as_ref().map(|cgroup| set(cgroup, "cgroup.procs", 0)) {
            eprintln!("dsec: {error}");
        }
    }
}
