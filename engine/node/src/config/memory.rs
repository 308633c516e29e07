//! The `memory` table of the node's configuration.

use std::path::Path;
use std::time::Duration;

use dsec_linux::swap::SwapFile;
use dsec_proto::Result;
use dsec_proto::message::duration;

use dsec_sched::Thresholds;
use serde::{Deserialize, Serialize};

use dsec_proto::limits::within;

const SWAP_FILE: &str = "swap.img";
const MAX_MB: u64 = 64 << 20;
/// The header of a swap file counts its pages in 32 bits.
const MAX_SWAP_MB: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The node makes a swap file of this size in its root, for as long as it runs.
    pub swap_size_mb: Option<u64>,
    /// By default, a tenth of the node's memory.
    pub reclaim_below_mb: Option<u64>,
    /// By default, a twentieth.
    pub queue_below_mb: Option<u64>,
    pub max_stall_percent: f64,
    pub burst_allowance_mb: u64,
    pub burst_window: f64,
}

/// The same, for a node of a known size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub reclaim_below_bytes: u64,
    pub queue_below_bytes: u64,
    pub max_stall: f64,
    pub burst_allowance_bytes: u64,
    pub burst_window: Duration,
}

impl Default for Config {
    fn default() -> Self {
        let usual = Thresholds::of_node(0);
        Self {
            swap_size_mb: None,
            reclaim_below_mb: None,
            queue_below_mb: None,
            max_stall_percent: 100.0 * usual.max_stall,
            burst_allowance_mb: usual.burst_allowance_bytes >> 20,
            burst_window: usual.burst_window.as_secs_f64(),
        }
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        within("memory.swap_size_mb", self.swap_size_mb.unwrap_or(1), 1..=MAX_SWAP_MB)?;
        within("memory.reclaim_below_mb", self.reclaim_below_mb.unwrap_or(0), 0..=MAX_MB)?;
        within("memory.queue_below_mb", self.queue_below_mb.unwrap_or(0), 0..=MAX_MB)?;
        within("memory.max_stall_percent", self.max_stall_percent, 0.0..=100.0)?;
        within("memory.burst_allowance_mb", self.burst_allowance_mb, 0..=MAX_MB)?;
        duration("memory.burst_window", self.burst_window).map(drop)
    }

    pub fn provide_swap(&self, root: &Path) -> dsec_linux::Result<Option<SwapFile>> {
        SwapFile::provide(&root.join(SWAP_FILE), self.swap_size_mb.map(|size| size << 20))
    }

    /// It must have been checked.
    pub fn settings(&self, total_bytes: u64) -> dsec_linux::Result<Settings> {
        let usual = Thresholds::of_node(total_bytes);
        let settings = Settings {
            reclaim_below_bytes: self.reclaim_below_mb.map_or(usual.reclaim_below_bytes, |size| size << 20),
            queue_below_bytes: self.queue_below_mb.map_or(usual.queue_below_bytes, |size| size << 20),
            max_stall: self.max_stall_percent / 100.0,
            burst_allowance_bytes: self.burst_allowance_mb << 20,
            burst_window: Duration::from_secs_f64(self.burst_window),
        };
        if settings.queue_below_bytes + settings.burst_allowance_bytes >= total_bytes {
            let problem = format!(
                "memory.queue_below_mb and memory.burst_allowance_mb take all of the node's {} MiB, so nothing could start",
                total_bytes >> 20
            );
            return Err(dsec_linux::Error::new("use the configuration", problem));
        }
        Ok(settings)
    }
}

impl Settings {
    pub fn thresholds(self) -> Thresholds {
        let Self { reclaim_below_bytes, queue_below_bytes, max_stall, burst_allowance_bytes, burst_window } =
            self;
        Thresholds { reclaim_below_bytes, queue_below_bytes, max_stall, burst_allowance_bytes, burst_window }
    }
}
