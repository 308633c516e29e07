//! A network that a client asks for.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Fields;
use super::endpoint::address;
use crate::failure::{Failure, Result};

/// The bridge's options that ask for what it does anyway.
const USUAL_OPTIONS: [(&str, &str); 4] = [
    ("com.docker.network.bridge.enable_icc", "true"),
    ("com.docker.network.bridge.enable_ip_masquerade", "true"),
    ("com.docker.network.bridge.host_binding_ipv4", "127.0.0.1"),
    ("com.docker.network.driver.mtu", "1500"),
];

/// Loopback, the links to the router, and what is no host's.
const RESERVED: [&str; 6] =
    ["0.0.0.0/8", "127.0.0.0/8", "198.19.0.0/16", "224.0.0.0/3", "fdd5:ec00::/112", "fe80::/10"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub name: String,
    /// It is no way out.
    pub is_internal: bool,
    pub is_attachable: bool,
    pub has_ipv6: bool,
    pub pools: Vec<Pool>,
    pub options: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Pool {
    pub subnet: IpNet,
    /// The part of it that addresses are chosen from.
    #[serde(rename = "IPRange", default, skip_serializing_if = "Option::is_none")]
    pub range: Option<IpNet>,
    /// It is given to no container, and nothing answers there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub auxiliary_addresses: BTreeMap<String, IpAddr>,
}

impl NetworkSpec {
    pub fn read(mut fields: Fields) -> Result<Self> {
        fields.only("Driver", &["bridge", "default"], "a network is a bridge")?;
        fields.only("Scope", &["local"], "there is no swarm")?;
        fields.skip(&["CheckDuplicate"]);
        if fields.take::<Option<bool>>("EnableIPv4")? == Some(false) {
            return Err(fields.refusal("EnableIPv4=false", "names stand for IPv4 addresses"));
        }
        let mut ipam = fields.inner("IPAM")?;
        ipam.only("Driver", &["default"], "there are no plugins")?;
        let pools = ipam.list("Config")?.into_iter().filter_map(|pool| Pool::read(pool).transpose());
        let spec = Self {
            pools: pools.collect::<Result<_>>()?,
            name: fields.text("Name")?.ok_or_else(|| Failure::invalid("a network needs a Name"))?,
            is_internal: fields.take("Internal")?,
            is_attachable: fields.take("Attachable")?,
            has_ipv6: fields.take("EnableIPv6")?,
            options: fields.take("Options")?,
            labels: fields.take("Labels")?,
        };
        if [true, false]
            .iter()
            .any(|is_ipv4| spec.pools.iter().filter(|it| it.subnet.addr().is_ipv4() == *is_ipv4).count() > 1)
        {
            return Err(ipam.refusal("Config", "a network has one subnet of each family"));
        }
        let is_unusual = |(name, value): &(&String, &String)| {
            name.starts_with("com.docker.network.")
                && !USUAL_OPTIONS.contains(&(name.as_str(), value.as_str()))
        };
        match spec.options.iter().find(is_unusual) {
            Some((name, _)) => Err(fields.refusal(&format!("Options={name:.64}"), "it is not supported")),
            None => ipam.finish().and(fields.finish()).map(|()| spec),
        }
    }

    pub fn pool(&self, is_ipv4: bool) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.subnet.addr().is_ipv4() == is_ipv4)
    }
}

impl Pool {
    fn read(mut fields: Fields) -> Result<Option<Self>> {
        let Some(subnet) = address::<IpNet>(fields.text("Subnet")?)? else {
            return fields.finish().map(|()| None);
        };
        if RESERVED.iter().filter_map(|range| range.parse().ok()).any(|range| overlap(range, subnet)) {
            return Err(fields.refusal(&format!("Subnet={subnet}"), "a sandbox uses those addresses itself"));
        }
        let (range, gateway) = (address(fields.text("IPRange")?)?, address(fields.text("Gateway")?)?);
        if range.is_some_and(|range: IpNet| !subnet.contains(&range)) {
            return Err(Failure::invalid(format!("the IPRange is outside the subnet {subnet}")));
        }
        let pool = Self {
            subnet: subnet.trunc(),
            range,
            gateway,
            auxiliary_addresses: fields.take("AuxiliaryAddresses")?,
        };
        fields.finish().map(|()| Some(pool))
    }

    /// In the order in which they are given out.
    pub fn candidates(&self) -> impl Iterator<Item = IpAddr> {
        let first = self.subnet.hosts().find(|address| *address != self.subnet.network());
        let gateway = self.gateway.or(first);
        let is_usable = move |address: &IpAddr| {
            ![Some(self.subnet.network()), gateway].contains(&Some(*address))
                && !self.auxiliary_addresses.values().any(|other| other == address)
        };
        self.range.unwrap_or(self.subnet).hosts().filter(is_usable)
    }
}

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}
