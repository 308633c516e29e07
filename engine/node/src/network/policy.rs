//! A sandbox's rules: as they were given, and as the router takes them.

use dsec_network::rules::Rules;
use dsec_proto::limits::within;
use dsec_proto::message::NetworkRule;
use dsec_proto::{Code, Fault, Result};

use super::address::Lease;
use crate::config::network::Config;

/// They must fit a record of the journal, with room to spare.
const MAX_RULES_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Policy {
    /// In order, and each target once.
    pub(super) keys: Vec<NetworkRule>,
    pub(super) rules: Rules,
    pub(super) warnings: Vec<String>,
    /// The addresses of the sandboxes that it names.
    named: Vec<Lease>,
}

impl Policy {
    pub fn new(mut keys: Vec<NetworkRule>, config: &Config) -> Result<Self> {
        let pairs = keys.iter().map(|key| (key.target.as_str(), key.allow));
        let (rules, warnings) = Rules::parse(pairs, &config.services).map_err(Fault::invalid)?;
        // Of a target that is both allowed and denied, the denial is kept, as it is what holds.
        keys.sort_by(|one, other| (&one.target, one.allow).cmp(&(&other.target, other.allow)));
        keys.dedup_by(|later, earlier| later.target == earlier.target);
        Ok(Self { keys, named: rules.named_slots().map(Lease::share).collect(), rules, warnings })
    }

    /// For rules that a client gives. They may name only the sandboxes of its own project.
    pub fn requested(keys: Vec<NetworkRule>, project: &str, config: &Config) -> Result<Self> {
        let bytes = keys.iter().map(|key| key.target.len()).sum();
        within("the size of network_rules in bytes", bytes, 0..=MAX_RULES_BYTES)?;
        let policy = Self::new(keys, config)?;
        if config.ceiling()?.is_some_and(|ceiling| !ceiling.covers(&policy.rules)) {
            let why =
                "the node's operator allows less of the network than these rules do: see network.allowed";
            return Err(Fault::new(Code::Forbidden, why));
        }
        match policy.named.iter().find(|address| address.is_of_other_than(project)) {
            Some(address) => {
                Err(Fault::new(Code::Forbidden, format!("{address} is no sandbox of this project")))
            }
            None => Ok(policy),
        }
    }

    /// Adds this policy's denials to `keys`. Gives the first of them that still allows more than it does.
    pub fn bound(&self, keys: &mut Vec<NetworkRule>, config: &Config) -> Result<Option<String>> {
        Self::new(keys.clone(), config)?;
        let mut allows_any = false;
        for NetworkRule { target, .. } in keys.iter().filter(|key| key.allow) {
            let (wanted, _) =
                Rules::parse([(target.as_str(), true)], &config.services).map_err(Fault::invalid)?;
            if !self.rules.covers(&wanted) {
                return Ok(Some(target.clone()));
            }
            allows_any |= !wanted.allows_nothing();
        }
        let denials = self.keys.iter().filter(|key| allows_any && !key.allow && !keys.contains(key));
        keys.extend(denials.cloned().collect::<Vec<_>>());
        Ok(None)
    }

    /// For another sandbox.
    pub fn copy(&self, config: &Config) -> Result<Self> {
        Self::new(self.keys.clone(), config)
    }

    /// Lets go of the addresses that it names, once no router has it.
    pub(super) fn release(&mut self) {
        self.named.clear();
    }
}
