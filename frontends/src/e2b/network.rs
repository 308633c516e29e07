//! What a sandbox may reach. At E2B an allowance beats a denial, and in dsec's rules it is the other way round.

use std::net::IpAddr;

use dsec_proto::message::NetworkRule;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

const EVERYTHING: &str = "*";

/// Of each list. It is the node's limit on rules.
const MAX_TARGETS: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Egress {
    pub allow_internet_access: Option<bool>,
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
}

impl Egress {
    pub fn rules(&self) -> Result<Vec<NetworkRule>> {
        if self.allow_out.len().max(self.deny_out.len()) > MAX_TARGETS {
            return Err(Error::invalid(format!("allowOut and denyOut can each have {MAX_TARGETS} entries")));
        }
        let malformed =
            |field, entry: &str, kinds| Error::invalid(format!("{field}: '{entry:.64}' is not {kinds}"));
        if let Some(entry) = self.allow_out.iter().find(|entry| range(entry).is_none() && !is_name(entry)) {
            return Err(malformed("allowOut", entry, "an address, a range or a domain"));
        }
        let denied =
            |entry: &String| range(entry).ok_or_else(|| malformed("denyOut", entry, "an address or a range"));
        let denied = self.deny_out.iter().map(denied).collect::<Result<Vec<_>>>()?;
        let allowed: Vec<_> = self.allow_out.iter().filter_map(|entry| range(entry)).collect();

        let rule = |target: String, allow| NetworkRule { target, allow };
        let mut rules = vec![rule(EVERYTHING.into(), true)];
        if allowed.iter().any(is_all) {
            return Ok(rules);
        }
        if self.allow_internet_access == Some(false) || denied.iter().any(is_all) {
            return Ok(self.allow_out.iter().map(|entry| rule(entry.clone(), true)).collect());
        }
        if !denied.is_empty() && allowed.len() < self.allow_out.len() {
            return Err(Error::unsupported(
                "allowOut",
                "beside a domain, denyOut must be empty or have 0.0.0.0/0",
            ));
        }
        for range in denied {
            subtract(range, &allowed, &mut |rest| rules.push(rule(rest.to_string(), false)));
            if rules.len() > MAX_TARGETS {
                return Err(Error::invalid(format!(
                    "denyOut without allowOut makes over {MAX_TARGETS} ranges"
                )));
            }
        }
        Ok(rules)
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from)).map(|range| range.trunc())
}

/// E2B's way to say all traffic.
fn is_all(range: &IpNet) -> bool {
    range.prefix_len() == 0 && range.addr().is_ipv4()
}

/// The node would take a word with no dot for a service, and what follows a colon for a port.
fn is_name(text: &str) -> bool {
    text.contains('.') && !text.contains([':', '/'])
}

/// Gives `keep` the parts of `range` that lie in no hole.
fn subtract(range: IpNet, holes: &[IpNet], keep: &mut impl FnMut(IpNet)) {
    if holes.iter().any(|hole| hole.contains(&range)) {
        return;
    }
    match range.subnets(range.prefix_len() + 1) {
        Ok(halves) if holes.iter().any(|hole| range.contains(hole)) => {
            halves.for_each(|half| subtract(half, holes, keep));
        }
        _ => keep(range),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(allow_out: &[&str], deny_out: &[&str]) -> Option<String> {
        let [allow_out, deny_out] =
            [allow_out, deny_out].map(|list| list.iter().map(|it| it.to_string()).collect());
        let rules = Egress { allow_internet_access: None, allow_out, deny_out }.rules().ok()?;
        let texts = rules.iter().map(|rule| format!("{}{}", if rule.allow { '+' } else { '-' }, rule.target));
        Some(texts.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn an_allowance_beats_a_denial() {
        assert_eq!(rules(&[], &[]).unwrap(), "+*");
        assert_eq!(rules(&["*.a.test"], &["0.0.0.0/0", "192.0.2.1"]).unwrap(), "+*.a.test");
        assert_eq!(rules(&["192.0.2.1"], &["192.0.2.0/30"]).unwrap(), "+* -192.0.2.0/32 -192.0.2.2/31");
        assert_eq!(rules(&["192.0.2.0/24"], &["192.0.2.1"]).unwrap(), "+*");
    }

    #[test]
    fn what_rules_cannot_say_is_refused() {
        assert_eq!(rules(&["a.test"], &["192.0.2.1"]), None);
        assert_eq!(rules(&["pypi"], &["0.0.0.0/0"]), None);
        assert_eq!(rules(&[], &["a.test"]), None);
    }
}
