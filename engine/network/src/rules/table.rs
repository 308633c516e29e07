//! What rules come to for each address, once names have been looked up.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{Claim, Host, Ports, Protocol, Rule, Rules, Verdict, WEB_PORTS, is_name};
use crate::addresses::{is_guarded, is_single, is_unroutable};

/// Pairs of a name and an address. Past this, the one that was looked up longest ago goes.
pub const MAX_ADMITTED: usize = 2048;

/// A bit for each of [`Table::port_ranges`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Grant {
    pub allowed: u64,
    /// Those that are allowed by a rule for this one address.
    pub named: u64,
    pub denied: u64,
}

#[derive(Debug, Default)]
pub struct Table {
    /// Each with the bits of its ports.
    rules: Vec<(Rule, u64)>,
    port_ranges: Vec<Ports>,
    admitted: VecDeque<(String, IpAddr)>,
}

impl Table {
    /// The table that follows this one. It keeps the addresses of the names that are still allowed.
    pub fn with_rules(&self, rules: Rules) -> Self {
        let port_ranges = rules.port_ranges();
        let with_bits = |rule: Rule| {
            let own = port_ranges.iter().enumerate().filter(|(_, ports)| rule.target.ports.contains(ports));
            let bits = own.fold(0, |bits, (index, _)| bits | 1 << index);
            (rule, bits)
        };
        let rules = rules.0.into_iter().map(with_bits).collect();
        let table = Self { rules, port_ranges, admitted: VecDeque::new() };
        let admitted = self.admitted.iter().filter(|(name, _)| table.allows_name(name)).cloned().collect();
        Self { admitted, ..table }
    }

    pub fn port_ranges(&self) -> &[Ports] {
        &self.port_ranges
    }

    /// Whether it may be looked up, which it may if any of its ports is open.
    pub fn allows_name(&self, name: &str) -> bool {
        let grant = self.gather(|host| host.has_name(name));
        // If any port is open, so is one at which a range begins or after which one ends.
        let edges = self.port_ranges.iter().flat_map(|ports| [ports.first, ports.last.saturating_add(1)]);
        let mut edges = edges.flat_map(|port| [(Protocol::Tcp, port), (Protocol::Udp, port)]);
        grant.allowed != 0 && edges.any(|(protocol, port)| self.opens(grant, false, protocol, port))
    }

    /// Whether a look-up may give it. A name never opens a guarded address, since its owner chooses where it leads.
    pub fn may_admit(&self, address: IpAddr, is_nodes_own: bool) -> bool {
        let range = address.into();
        !is_unroutable(range) && (!(is_nodes_own || is_guarded(range)) || self.grant(range).named != 0)
    }

    /// Gives the address that had to make room, which is never one that `is_in_use`.
    pub fn admit(
        &mut self,
        name: &str,
        address: IpAddr,
        is_in_use: impl Fn(IpAddr) -> bool,
    ) -> Option<IpAddr> {
        self.admitted.retain(|(other, known)| (other.as_str(), *known) != (name, address));
        let is_full = self.admitted.len() >= MAX_ADMITTED;
        let idle = || self.admitted.iter().position(|(_, address)| !is_in_use(*address)).unwrap_or(0);
        let evicted = is_full.then(idle).and_then(|index| self.admitted.remove(index));
        self.admitted.push_back((name.into(), address));
        evicted.map(|(_, address)| address)
    }

    /// As the filter decides, but that cannot know the node's own addresses.
    pub fn allows(&self, protocol: Protocol, to: SocketAddr, is_nodes_own: bool) -> bool {
        let range = to.ip().into();
        !is_unroutable(range)
            && self.opens(self.grant(range), is_nodes_own || is_guarded(range), protocol, to.port())
    }

    /// Whether a rule for its address allows it, and not only one for a name.
    pub fn allows_every_site(&self, protocol: Protocol, to: SocketAddr, is_nodes_own: bool) -> bool {
        let range = to.ip().into();
        let grant = self.gather(|host| host.has_range(range));
        self.opens(grant, is_nodes_own || is_guarded(range), protocol, to.port())
    }

    /// For a flow that it [allows](Self::allows).
    pub fn judge<'a>(
        &self,
        claim: &'a Claim,
        protocol: Protocol,
        to: SocketAddr,
        is_nodes_own: bool,
    ) -> Verdict<'a> {
        let verdict = |is_allowed| if is_allowed { Verdict::Allow } else { Verdict::Deny };
        let (by_address, is_web) =
            (self.allows_every_site(protocol, to, is_nodes_own), WEB_PORTS.contains(&to.port()));
        let (name, port, is_proxied) = match claim {
            Claim::Site(name) => (name, to.port(), false),
            Claim::Proxied(name, port) => (name, *port, !is_web),
            Claim::Unreadable(_) => return verdict(by_address),
            Claim::OtherProtocol => return verdict(by_address || !is_web),
        };
        if !is_name(name) {
            let target = name.trim_matches(['[', ']']).parse().map(|address| SocketAddr::new(address, port));
            let is_open = |target| is_proxied && self.allows_every_site(protocol, target, false);
            return verdict(by_address || target.is_ok_and(is_open));
        }
        let grant = self.gather(|host| host.has_name(name));
        let is_admitted =
            || self.admitted.iter().any(|(known, address)| *address == to.ip() && known == name);
        if grant.denied & self.bits(protocol, port) != 0 {
            Verdict::Deny
        } else if by_address {
            Verdict::Allow
        } else if !self.opens(grant, false, protocol, port) {
            Verdict::Deny
        } else if is_proxied || is_admitted() {
            Verdict::Allow
        } else {
            Verdict::AllowIfAddressOf(name)
        }
    }

    /// Of these, the longest that has an address has its grant.
    pub fn ranges(&self) -> Vec<IpNet> {
        let of_rules = self.rules.iter().flat_map(|(rule, _)| match rule.target.host {
            Host::Any => vec![Ipv4Net::default().into(), Ipv6Net::default().into()],
            Host::Range(range) => vec![range],
            _ => Vec::new(),
        });
        let admitted = self.admitted.iter().map(|(_, address)| IpNet::from(*address));
        of_rules.chain(admitted).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Whether the address alone is among [`Self::ranges`].
    pub fn has_entry(&self, address: IpAddr) -> bool {
        self.admitted.iter().any(|(_, admitted)| *admitted == address)
            || self.rules.iter().any(|(rule, _)| rule.target.host == Host::Range(address.into()))
    }

    pub fn grant(&self, range: IpNet) -> Grant {
        let admitted = self.admitted.iter().filter(|(_, address)| range == (*address).into());
        let names: Vec<_> = admitted.map(|(name, _)| name).collect();
        self.gather(|host| host.has_range(range) || names.iter().any(|name| host.has_name(name)))
    }

    fn gather(&self, applies: impl Fn(&Host) -> bool) -> Grant {
        let mut grant = Grant::default();
        for (rule, bits) in self.rules.iter().filter(|(rule, _)| applies(&rule.target.host)) {
            *if rule.allow { &mut grant.allowed } else { &mut grant.denied } |= bits;
            if rule.allow && matches!(rule.target.host, Host::Range(range) if is_single(range)) {
                grant.named |= bits;
            }
        }
        grant
    }

    fn opens(&self, grant: Grant, is_guarded: bool, protocol: Protocol, port: u16) -> bool {
        let bits = self.bits(protocol, port);
        bits & grant.denied == 0 && bits & if is_guarded { grant.named } else { grant.allowed } != 0
    }

    /// Those of the ranges that have the port.
    fn bits(&self, protocol: Protocol, port: u16) -> u64 {
        let ranges = self.port_ranges.iter().enumerate().filter(|(_, ports)| ports.contains(protocol, port));
        ranges.fold(0, |bits, (index, _)| bits | 1 << index)
    }
}
