//! What a sandbox may reach. This module does no I/O.
//!
//! A key is the name of a service, which the operator defines, or `HOST[:PORTS][/tcp|/udp]`:
//!
//! | Part | Forms |
//! |---|---|
//! | `HOST` | `example.com`, `*.example.com`, `192.0.2.1`, `10.0.0.0/8`, `2001:db8::/32` (in brackets before ports), `*` |
//! | `PORTS` | `443`, `8000-8100`, `80,443` |
//!
//! Something is allowed if a `True` rule matches it and no `False` rule does. Order means nothing.

mod claim;
mod table;
mod target;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::addresses::{Slot, is_guarded, is_single, is_unroutable};
pub use claim::Claim;
pub(crate) use claim::{Verdict, WEB_PORTS};
pub(crate) use table::{Grant, Table};
pub use target::Protocol;
pub(crate) use target::{Host, Ports, Target, is_name};

/// For one sandbox, with its services' targets counted.
pub const MAX_TARGETS: usize = 256;

/// Different ports or ranges of them, with their protocols, among one sandbox's rules. The filter has a bit for each.
pub const MAX_PORT_RANGES: usize = 64;

/// So that rules fit in one message to the router.
const MAX_PORT_RANGES_PER_TARGET: usize = 8;

/// The `[network.services]` table of a node's configuration: the targets that each service name stands for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Services(BTreeMap<String, Vec<String>>);

impl Services {
    pub fn check(&self) -> Result<(), String> {
        self.0.keys().try_for_each(|name| {
            if service_name(name).as_ref() != Some(name) {
                let form = "lower-case letters, digits, - and _";
                return Err(format!(
                    "{name:?} in [network.services] cannot name a service, which takes only {form}"
                ));
            }
            let outcome = Rules::parse([(name.as_str(), true)], self);
            outcome.map(drop).map_err(|problem| format!("in [network.services], {problem}"))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub target: Target,
    pub allow: bool,
}

/// A sandbox's rules, with services replaced by their targets. The default allows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules(pub(crate) Vec<Rule>);

impl Rules {
    /// Gives warnings too. Those and the error are for the user.
    pub fn parse<'a>(
        keys: impl IntoIterator<Item = (&'a str, bool)>,
        services: &Services,
    ) -> Result<(Self, Vec<String>), String> {
        let (mut rules, mut warnings) = (Self::default(), Vec::new());
        for (index, (key, allow)) in keys.into_iter().enumerate() {
            if index == MAX_TARGETS {
                return Err(too_many_targets());
            }
            let about = |problem| format!("the network rule {:?} {problem}", shorten(key));
            let Some(name) = service_name(key) else {
                let rule = Rule::parse(key, allow).and_then(Rule::reject_bare_name).map_err(about)?;
                warnings.extend(rule.warning().map(String::from).map(about));
                rules.0.push(rule);
                continue;
            };
            let Some(targets) = services.0.get(&name) else {
                // `False` for an undefined name matters only if it was meant to carve, as is seen below.
                warnings.push(undefined(&name, allow));
                continue;
            };
            for target in targets {
                let about = |problem| format!("the target {:?} of '{name}' {problem}", shorten(target));
                rules.0.push(Rule::parse(target, allow).map_err(about)?);
            }
        }
        rules.check()?;
        if !rules.allows_by_pattern() {
            warnings.retain(|warning| !warning.contains(REFUSES_NOTHING));
        }
        Ok((rules, warnings))
    }

    /// If so, a link is of use only to record what is refused.
    pub fn allows_nothing(&self) -> bool {
        self.allowed().next().is_none()
    }

    /// Whether one of these rules allows all that each of `other` does. Denials are left aside.
    pub fn covers(&self, other: &Self) -> bool {
        other.allowed().all(|wanted| {
            let held = || self.allowed().filter(|held| held.host.covers(&wanted.host));
            wanted
                .ports
                .iter()
                .all(|ports| held().flat_map(|held| &held.ports).any(|held| held.covers(*ports)))
        })
    }

    /// The sandboxes that they open.
    pub fn named_slots(&self) -> impl Iterator<Item = Slot> {
        self.allowed().filter_map(|target| match target.host {
            Host::Range(range) if is_single(range) => Slot::of(range.addr()),
            _ => None,
        })
    }

    fn allowed(&self) -> impl Iterator<Item = &Target> {
        self.0.iter().filter(|rule| rule.allow).map(|rule| &rule.target)
    }

    fn allows_by_pattern(&self) -> bool {
        self.allowed().any(|target| matches!(target.host, Host::Any | Host::Beneath(_)))
    }

    pub(crate) fn port_ranges(&self) -> Vec<Ports> {
        let mut ranges = Vec::new();
        for ports in self.0.iter().flat_map(|rule| &rule.target.ports) {
            if !ranges.contains(ports) {
                ranges.push(*ports);
            }
        }
        ranges
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let refuses_all = |Rule { target, allow }: &Rule| {
            !allow && target.host == Host::Any && target.ports.contains(&Ports::ALL)
        };
        Err(if self.0.len() > MAX_TARGETS {
            too_many_targets()
        } else if self.port_ranges().len() > MAX_PORT_RANGES {
            format!("network rules can have at most {MAX_PORT_RANGES} different ports or ranges of ports")
        } else if self.0.iter().any(refuses_all) && !self.allows_nothing() {
            "the network rule \"*\" is False, which would undo every rule that is True; \
             leave it out, since what no rule allows is refused"
                .into()
        } else {
            return Ok(());
        })
    }
}

impl Rule {
    fn parse(key: &str, allow: bool) -> Result<Self, String> {
        let target = Target::parse(key)?;
        match &target.host {
            _ if target.ports.len() > MAX_PORT_RANGES_PER_TARGET => {
                Err(format!("lists more than {MAX_PORT_RANGES_PER_TARGET} ports or ranges of ports"))
            }
            Host::Name(name) if allow && name == "localhost" => Err(LOOPBACK.into()),
            Host::Range(range) if allow && range.addr().is_loopback() => Err(LOOPBACK.into()),
            Host::Range(range) if allow && is_unroutable(*range) => Err(UNROUTABLE.into()),
            _ => Ok(Self { target, allow }),
        }
    }

    /// Only a service's own targets may be names without a dot, which in a key would be ambiguous.
    fn reject_bare_name(self) -> Result<Self, String> {
        match &self.target.host {
            Host::Name(name) if !name.contains('.') => Err(format!(
                "must be just {name:?} if that is a service, whose ports the node defines; a host's name has a dot in it"
            )),
            _ => Ok(self),
        }
    }

    fn warning(&self) -> Option<&'static str> {
        let is_idle =
            matches!(self.target.host, Host::Range(range) if is_guarded(range) && !is_single(range));
        (self.allow && is_idle)
            .then_some("allows nothing: sandboxes and link-local addresses must be named one by one")
    }
}

const LOOPBACK: &str = "names the sandbox's own loopback, which is always open; \
                        to reach the node, name another of its addresses";
const UNROUTABLE: &str = "can allow nothing: no packet leaves for an unspecified, multicast, IPv4-mapped \
                          or IPv6 link-local address";
const REFUSES_NOTHING: &str = "so its rule refuses nothing";

fn service_name(key: &str) -> Option<String> {
    let name = key.trim().to_ascii_lowercase();
    (is_name(&name) && !name.contains('.') && name != "localhost").then_some(name)
}

fn undefined(name: &str, allow: bool) -> String {
    let effect = if allow { "so its rule allows nothing" } else { REFUSES_NOTHING };
    let example = match name {
        "pypi" => r#"["pypi.org:443", "files.pythonhosted.org:443"]"#,
        "npm" => r#"["registry.npmjs.org:443"]"#,
        _ => r#"["example.com:443"]"#,
    };
    format!(
        "this node defines no network service '{name}', {effect}; define it under [network.services] in \
         the file given to `dsec serve --config`, for example: {name} = {example}"
    )
}

fn too_many_targets() -> String {
    format!("network rules can have at most {MAX_TARGETS} targets, counting those of their services")
}

fn shorten(key: &str) -> String {
    key.chars().take(100).collect()
}
