//! A container's place on one network.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Fields;
use crate::failure::{Failure, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Endpoint {
    pub aliases: Option<Vec<String>>,
    /// Each is `CONTAINER:ALIAS`.
    pub links: Option<Vec<String>>,
    pub driver_options: Option<BTreeMap<String, String>>,
    /// As it was asked for.
    pub ipam: Option<Map<String, Value>>,
    /// What was not asked for is filled in when it joins.
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
    pub mac: Option<[u8; 6]>,
}

impl Endpoint {
    pub fn read(mut fields: Fields) -> Result<Self> {
        // Clients send back what an inspect told them. There is one way out, whichever network is preferred.
        fields.skip(&[
            "NetworkID",
            "EndpointID",
            "Gateway",
            "IPAddress",
            "IPPrefixLen",
            "IPv6Gateway",
            "GwPriority",
        ]);
        fields.skip(&["GlobalIPv6Address", "GlobalIPv6PrefixLen", "DNSNames"]);
        let ipam: Option<Map<_, _>> = fields.take("IPAMConfig")?;
        let mut addresses = Fields::new("IPAMConfig.", ipam.clone().unwrap_or_default());
        let endpoint = Self {
            aliases: fields.take::<Option<Vec<_>>>("Aliases")?.filter(|aliases| !aliases.is_empty()),
            links: fields.take("Links")?,
            driver_options: fields.take("DriverOpts")?,
            ipv4: address(addresses.text("IPv4Address")?)?,
            ipv6: address(addresses.text("IPv6Address")?)?,
            mac: mac(fields.text("MacAddress")?)?,
            ipam,
        };
        dsec_proto::limits::within(
            "the number of aliases",
            endpoint.aliases.iter().flatten().count(),
            0..=dsec_proto::limits::MAX_ALIASES,
        )?;
        // Docker's bridge heeds these alone.
        match endpoint
            .driver_options
            .iter()
            .flatten()
            .find(|(name, _)| name.starts_with("com.docker.network.endpoint."))
        {
            Some((name, _)) => Err(fields.refusal(&format!("DriverOpts={name:.64}"), "it is not supported")),
            None => addresses.finish().and(fields.finish()).map(|()| endpoint),
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.ipv4.map(IpAddr::from).into_iter().chain(self.ipv6.map(IpAddr::from))
    }

    pub fn mac_text(&self) -> String {
        self.mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")).unwrap_or_default()
    }
}

pub fn address<A: std::str::FromStr>(text: Option<String>) -> Result<Option<A>> {
    text.map(|text| text.parse().map_err(|_| Failure::invalid(format!("invalid address: {text:.64}"))))
        .transpose()
}

pub fn mac(text: Option<String>) -> Result<Option<[u8; 6]>> {
    let parse = |text: String| {
        let bytes =
            hex::decode(text.replace([':', '-'], "")).ok().and_then(|bytes| <[u8; 6]>::try_from(bytes).ok());
        bytes
            .filter(|mac| mac[0] & 1 == 0)
            .ok_or_else(|| Failure::invalid(format!("invalid MAC address: {text:.64}")))
    };
    text.map(parse).transpose()
}
