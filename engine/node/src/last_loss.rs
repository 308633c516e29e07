//! When and why a node last lost all its sandboxes at once, so that the next engine can say so of each.
//!
//! It only words a fault. So a root on which it cannot be kept stops no node.

use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::state::now_unix_s;

const FILE: &str = "last-loss.json";
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Stop,
    ScratchFailure,
    Reboot,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LastLoss {
    version: u32,
    /// Of the kernel that sandboxes may have been running on since.
    boot_id: Option<String>,
    unix_s: f64,
    cause: Option<Cause>,
}

impl LastLoss {
    pub fn read(root: &Path) -> Self {
        let read =
            fs::read(root.join(FILE)).ok().and_then(|bytes| serde_json::from_slice::<Self>(&bytes).ok());
        read.filter(|read| read.version == VERSION).unwrap_or_default()
    }

    pub fn note_start(root: &Path) {
        let (last, boot_id) = (Self::read(root), fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());
        let has_rebooted = last.boot_id.is_some() && last.boot_id != boot_id;
        Self { boot_id, ..if has_rebooted { Self::now(Cause::Reboot) } else { last } }.write(root);
    }

    pub fn note(root: &Path, cause: Cause) {
        Self::now(cause).write(root);
    }

    /// For a sandbox that is not found, and that the journal has as alive.
    pub fn explain(&self, created_unix_s: f64) -> &'static str {
        match self.cause.filter(|_| created_unix_s <= self.unix_s) {
            Some(Cause::Stop) => "its node was stopped",
            Some(Cause::ScratchFailure) => "its node's scratch disk failed",
            Some(Cause::Reboot) => "its host rebooted",
            None => {
                "its processes ended while its node had no engine: they were killed, or orphan_timeout had passed"
            }
        }
    }

    fn now(cause: Cause) -> Self {
        Self { unix_s: now_unix_s(), cause: Some(cause), ..Self::default() }
    }

    fn write(self, root: &Path) {
        let (path, draft) = (root.join(FILE), root.join(FILE).with_extension("new"));
        let text = serde_json::to_vec(&Self { version: VERSION, ..self }).map_err(io::Error::other);
        if let Err(error) =
            text.and_then(|text| fs::write(&draft, text)).and_then(|()| fs::rename(&draft, path))
        {
            warn!(%error, "cannot write {FILE}");
        }
    }
}
