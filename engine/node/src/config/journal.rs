//! The `journal` table of the node's configuration.

use std::path::Path;

use dsec_journal::{Budget, Size};
use dsec_proto::message::duration;
use dsec_proto::{Fault, Result};
use serde::{Deserialize, Serialize};

use dsec_proto::limits::within;

const LARGEST_DEFAULT_OUTPUT_MB: u64 = 64 * 1024;

/// The sizes are for the whole node.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Of the records, which are also kept in memory.
    pub size_mb: u64,
    /// Of long commands and output, which are in files. By default, a twentieth of the root's disk.
    pub output_size_mb: Option<u64>,
    /// The seconds for which a sandbox's trajectory is kept after its end.
    pub retention: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { size_mb: 256, output_size_mb: None, retention: 7.0 * 86_400.0 }
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        within("journal.size_mb", self.size_mb, 1..=1 << 20)?;
        within("journal.output_size_mb", self.output_size_mb.unwrap_or(1), 1..=1 << 30)?;
        duration("journal.retention", self.retention).map(drop)
    }

    pub fn budget(&self, root: &Path) -> Result<Budget> {
        let disk = rustix::fs::statvfs(root).map_err(Fault::internal)?;
        let default_mb = ((disk.f_blocks * disk.f_frsize / 20) >> 20).min(LARGEST_DEFAULT_OUTPUT_MB);
        Ok(Budget {
            size: Size {
                record_bytes: self.size_mb << 20,
                spilled_bytes: self.output_size_mb.unwrap_or(default_mb) << 20,
            },
            retention: duration("journal.retention", self.retention)?,
        })
    }
}
