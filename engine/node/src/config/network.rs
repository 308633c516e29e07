//! The `network` table of the node's configuration.

use dsec_network::rules::Services;
use dsec_proto::{Fault, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) services: Services,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        self.services.check().map_err(Fault::invalid)
    }
}
