//! The `network` table of the node's configuration.

use dsec_network::rules::{Rules, Services};
use dsec_proto::{Fault, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) services: Services,
    /// If given, a rule may allow only what one of these targets covers.
    pub(crate) allowed: Option<Vec<String>>,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        self.services.check().map_err(Fault::invalid).and(self.ceiling().map(drop))
    }

    pub(crate) fn ceiling(&self) -> Result<Option<Rules>> {
        let parse = |targets: &Vec<String>| {
            Rules::parse(targets.iter().map(|it| (it.as_str(), true)), &self.services)
        };
        let parsed = self.allowed.as_ref().map(parse).transpose();
        Ok(parsed
            .map_err(|problem| Fault::invalid(format!("in network.allowed, {problem}")))?
            .map(|(rules, _)| rules))
    }
}
