//! The `registries` table of the node's configuration: what workers and projects' tokens may pull.

use dsec_image::Prefix;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Without credentials. By default, the default registry.
    pub(crate) allowed: Option<Vec<Prefix>>,
    pub(crate) allowed_with_credentials: Vec<Prefix>,
}
