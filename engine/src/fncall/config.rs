//! The `fncall` table of the node's configuration.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub max_running: Option<u32>,
}

impl Config {
    pub fn check(&self) -> dsec_proto::Result<()> {
        crate::sandbox::plan::within("fncall.max_running", self.max_running.unwrap_or(1), 1..=4096).map(drop)
    }
}
