//! What a full VM is made of, and where its monitor runs.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Accelerator, Confinement};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub hardware: Hardware,
    /// The disk's layers, lowest first.
    pub layers: Vec<PathBuf>,
    pub max_written_bytes: u64,
    /// The VM's own, which is made anew. The caller removes it once the monitor has ended.
    pub folder: PathBuf,
    /// Each connection here becomes one to the guest's agent. Its peer is the monitor's process.
    pub agent_socket: PathBuf,
    pub confinement: Confinement,
    /// The monitor ends after this long without an engine.
    pub orphan_timeout: Duration,
    /// A ublk device outlives its server. The caller finds it by this, to [remove](super::ublk::remove) it.
    pub tag: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hardware {
    pub accelerator: Accelerator,
    pub memory_bytes: u64,
    pub vcpus: u8,
    /// Without it, the firmware is a BIOS.
    pub uefi: Option<PathBuf>,
}
