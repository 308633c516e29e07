//! What a sandbox's commands use.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use super::{Paths, Tree};
use crate::{Context, Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Since the sandbox was made.
    pub cpu: Duration,
    /// With the cached files that it was the first to read.
    pub memory_bytes: u64,
    pub swap_bytes: u64,
    pub pids: u64,
}

impl Tree {
    pub fn usage(&self, name: &str) -> Result<Usage> {
        let paths = self.sandbox(name);
        let pids = paths.legacy.as_ref().map_or(&paths.unified, |legacy| &legacy.pids);
        Ok(Usage {
            cpu: Duration::from_micros(field(&read(&paths.unified, "cpu.stat")?, "usage_usec ")?),
            memory_bytes: paths.memory_bytes()?,
            swap_bytes: paths.swap_bytes()?,
            pids: number(pids, "pids.current")?,
        })
    }
}

impl Paths {
    pub(super) fn memory_bytes(&self) -> Result<u64> {
        match &self.legacy {
            Some(legacy) => number(&legacy.memory, "memory.usage_in_bytes"),
            None => number(&self.unified, "memory.current"),
        }
    }

    /// A kernel without swap has no figure for it.
    pub(super) fn swap_bytes(&self) -> Result<u64> {
        match &self.legacy {
            Some(legacy) => Ok(field(&read(&legacy.memory, "memory.stat")?, "swap ").unwrap_or(0)),
            None => match number(&self.unified, "memory.swap.current") {
                Err(error) if error.errno() == Some(Errno::NOENT) => Ok(0),
                outcome => outcome,
            },
        }
    }
}

pub(super) fn read(folder: &Path, file: &str) -> Result<String> {
    let path = folder.join(file);
    fs::read_to_string(&path).step(format_args!("read {path:?}"))
}

pub(super) fn number(folder: &Path, file: &str) -> Result<u64> {
    field(&read(folder, file)?, "")
}

/// The number that follows `prefix` at the start of a line. `max` is the largest.
pub(super) fn field(text: &str, prefix: &str) -> Result<u64> {
    let word = text.lines().find_map(|line| line.strip_prefix(prefix)?.split_whitespace().next());
    word.and_then(|word| if word == "max" { Some(u64::MAX) } else { word.parse().ok() })
        .ok_or_else(|| Error::new("read the kernel's figures", format!("no number follows '{prefix}'")))
}
