//! Published ports.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Fields;
use crate::failure::{Failure, Result};

/// Of one container.
pub const MAX_PORTS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub port: u16,
    pub address: IpAddr,
    /// The first of these that is free. Zero is any.
    pub host_ports: RangeInclusive<u16>,
}

impl Binding {
    /// Unlike under Docker, nobody else on the network reaches it unless the client asks for that.
    pub fn any(port: u16) -> Self {
        Self { port, address: Ipv4Addr::LOCALHOST.into(), host_ports: 0..=0 }
    }
}

pub fn with_protocol(port: &str) -> String {
    if port.contains('/') { port.into() } else { format!("{port}/tcp") }
}

/// Of one such as `80/tcp`.
pub fn tcp_number(port: &str) -> Result<u16> {
    let whole = with_protocol(port);
    let number = whole
        .strip_suffix("/tcp")
        .ok_or_else(|| Failure::refused(format_args!("the port {port:.64}"), "only TCP is published"))?;
    number.parse().map_err(|_| Failure::invalid(format!("invalid port: {port:.64}")))
}

pub fn read(host: &mut Fields) -> Result<Vec<Binding>> {
    let mut bindings = Vec::new();
    for (port, wanted) in host.take::<BTreeMap<String, Option<Vec<Map<String, Value>>>>>("PortBindings")? {
        for mut fields in wanted.into_iter().flatten().map(|one| Fields::new("HostConfig.PortBindings.", one))
        {
            let invalid =
                |what: &str| Failure::invalid(format!("invalid binding of the port {port:.64}: {what:.64}"));
            let mut binding = Binding::any(tcp_number(&port)?);
            if let Some(address) = fields.text("HostIp")? {
                binding.address = address.parse().map_err(|_| invalid(&address))?;
            }
            if let Some(range) = fields.text("HostPort")? {
                let (first, last) = range.split_once('-').unwrap_or((&range, &range));
                binding.host_ports =
                    first.parse().and_then(|first| Ok(first..=last.parse()?)).map_err(|_| invalid(&range))?;
            }
            bindings.push(binding);
        }
    }
    dsec_proto::limits::within("the number of published ports", bindings.len(), 0..=MAX_PORTS)?;
    Ok(bindings)
}
