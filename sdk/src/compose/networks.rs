//! Gives each network a subnet, and each service its addresses and names on them.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use dsec_proto::Result;
use dsec_proto::limits::{MAX_ALIASES, MAX_NETWORKS};
use dsec_proto::message::{Attachment, PrivateNetwork};
use indexmap::IndexMap;
use ipnet::Ipv4Net;

use super::field::Field;

const DEFAULT: &str = "default";

#[derive(Debug, Default)]
pub struct Networks<'a> {
    /// Only those that a service is on.
    used: IndexMap<&'a str, Network>,
    /// Those that the files give out themselves.
    fixed: BTreeSet<Ipv4Addr>,
    taken: BTreeSet<Ipv4Addr>,
}

#[derive(Debug, Default)]
struct Network {
    subnet: Option<Ipv4Net>,
    /// Where addresses are picked from.
    range: Option<Ipv4Net>,
    gateway: Option<Ipv4Addr>,
    is_internal: bool,
}

impl<'a> Networks<'a> {
    pub fn read<'b>(root: &Field<'a>, services: impl Iterator<Item = &'b Field<'a>>) -> Result<Self>
    where
        'a: 'b,
    {
        let (mut all, mut names) = (Self::default(), BTreeSet::new());
        for service in services {
            for (name, field) in memberships(service)? {
                let written = field.as_ref().unwrap_or(service);
                if let Some(address) = field.as_ref().and_then(|field| field.get("ipv4_address")) {
                    all.fixed.insert(address.parse("an IPv4 address")?);
                }
                if !all.used.contains_key(name) {
                    let network = match written.declaration(root, "networks", name) {
                        Err(_) if name == DEFAULT => Network::default(),
                        declared => Network::read(&declared?, &mut all.fixed, &mut names)?,
                    };
                    all.used.insert(name, network);
                }
                if all.used.len() > MAX_NETWORKS {
                    return Err(
                        written.error(format_args!("a group may have at most {MAX_NETWORKS} networks"))
                    );
                }
            }
        }
        let given: Vec<_> = all.used.values().filter_map(|network| network.subnet).collect();
        let usual =
            (18..32).flat_map(|second| (0..=255).map(move |third| Ipv4Addr::new(172, second, third, 0)));
        let mut free = usual.map(|start| Ipv4Net::new_assert(start, 24));
        for network in all.used.values_mut().filter(|network| network.subnet.is_none()) {
            let is_free =
                |own: &Ipv4Net| given.iter().all(|other| !other.contains(own) && !own.contains(other));
            network.subnet = Some(
                free.find(is_free).ok_or_else(|| root.error("its subnets leave no room in 172.16.0.0/12"))?,
            );
        }
        Ok(all)
    }

    pub fn to_wire(&self) -> Vec<PrivateNetwork> {
        let wire = |(name, network): (&&str, &Network)| PrivateNetwork {
            name: (*name).into(),
            subnet: network.subnet().to_string(),
        };
        self.used.iter().map(wire).collect()
    }

    /// Whether no network of the service leads outside.
    pub fn is_internal(&self, service: &Field) -> Result<bool> {
        Ok(match mode(service) {
            Some(mode) => mode == "none",
            None => memberships(service)?.iter().all(|(name, _)| self.used[name].is_internal),
        })
    }

    /// What Docker would have given the host on the service's first network. Nothing answers there.
    pub fn gateway(&self, attachments: &[Attachment]) -> Ipv4Addr {
        attachments
            .first()
            .map_or(Ipv4Addr::new(172, 17, 0, 1), |first| self.used[first.network.as_str()].gateway())
    }

    /// For one container of the service, which also goes by `names` on each of its networks.
    pub fn attach(&mut self, service: &Field, names: &[&str]) -> Result<Vec<Attachment>> {
        let mut attachments = Vec::new();
        for (name, membership) in memberships(service)? {
            let (mut aliases, mut address, mut priority) =
                (BTreeSet::from_iter(names.iter().map(|&it| it.into())), None, 0_i64);
            for (key, field) in membership.as_ref().map(Field::settings).transpose()?.into_iter().flatten() {
                match key {
                    "aliases" => aliases.extend(field.strings()?),
                    "ipv4_address" => address = Some(field.parse("an IPv4 address")?),
                    "priority" => priority = field.number()?,
                    // There is one way out, whichever network is named.
                    "gw_priority" => {}
                    _ => {
                        return Err(field.unread(
                            key,
                            "driver_opts interface_name ipv6_address link_local_ips mac_address",
                        ));
                    }
                }
            }
            let (network, written) = (&self.used[name], membership.as_ref().unwrap_or(service));
            if aliases.len() > MAX_ALIASES {
                return Err(written
                    .error(format_args!("a service may have at most {MAX_ALIASES} aliases on a network")));
            }
            let is_free = |own: &Ipv4Addr| {
                *own != network.gateway() && !self.fixed.contains(own) && !self.taken.contains(own)
            };
            let address = address.or_else(|| network.range.unwrap_or(network.subnet()).hosts().find(is_free));
            let address = address.filter(|own| network.subnet().contains(own) && self.taken.insert(*own));
            let address = address.ok_or_else(|| {
                written.error(format_args!("it has no free address in {}", network.subnet()))
            })?;
            let aliases = aliases.into_iter().collect();
            attachments
                .push((priority, Attachment { network: name.into(), address: address.to_string(), aliases }));
        }
        attachments
            .sort_by(|(one, first), (other, second)| other.cmp(one).then(first.network.cmp(&second.network)));
        Ok(attachments.into_iter().map(|(_, attachment)| attachment).collect())
    }
}

impl Network {
    fn read(
        declaration: &Field,
        fixed: &mut BTreeSet<Ipv4Addr>,
        names: &mut BTreeSet<String>,
    ) -> Result<Self> {
        let mut network = Self::default();
        for (key, field) in declaration.settings()? {
            match key {
                "internal" => network.is_internal = field.flag()?,
                "driver" => field.only(&["bridge"])?,
                "enable_ipv4" => field.only(&["true"])?,
                "ipam" => network.read_addresses(&field, fixed)?,
                "name" if !names.insert(field.string()?) => {
                    return Err(field.refusal("two networks have this name: use one"));
                }
                "name" | "labels" | "attachable" => {}
                _ if field.is_empty() => {}
                "external" => return Err(field.refusal("a group has only networks of its own")),
                _ => return Err(field.unread(key, "driver_opts enable_ipv6")),
            }
        }
        Ok(network)
    }

    fn read_addresses(&mut self, ipam: &Field, fixed: &mut BTreeSet<Ipv4Addr>) -> Result<()> {
        const RANGE: &str = "a range of IPv4 addresses, such as 10.5.0.0/24";
        for (key, field) in ipam.settings()? {
            let pools = match key {
                "driver" => field.only(&["default"]).map(|()| Vec::new())?,
                "config" => field.items()?,
                _ => return Err(field.unread(key, "options")),
            };
            for (key, field) in pools.iter().map(Field::settings).collect::<Result<Vec<_>>>()?.concat() {
                match key {
                    "subnet" => {
                        let subnet = field.parse::<Ipv4Net>(RANGE)?.trunc();
                        if self.subnet.replace(subnet).is_some_and(|other| other != subnet) {
                            return Err(field.refusal("a network has only one subnet"));
                        }
                    }
                    "ip_range" => self.range = Some(field.parse(RANGE)?),
                    "gateway" => self.gateway = Some(field.parse("an IPv4 address")?),
                    "aux_addresses" => {
                        for (_, address) in field.entries()? {
                            fixed.insert(address.parse("an IPv4 address")?);
                        }
                    }
                    _ => return Err(field.unread(key, "")),
                }
            }
        }
        Ok(())
    }

    fn subnet(&self) -> Ipv4Net {
        self.subnet.unwrap_or_default()
    }

    fn gateway(&self) -> Ipv4Addr {
        self.gateway.or(self.subnet().hosts().next()).unwrap_or(Ipv4Addr::UNSPECIFIED)
    }
}

fn mode<'a>(service: &Field<'a>) -> Option<&'a str> {
    service.get("network_mode")?.node.text().filter(|mode| !mode.is_empty())
}

/// The networks that a service is on, each with what it says of that.
fn memberships<'a>(service: &Field<'a>) -> Result<Vec<(&'a str, Option<Field<'a>>)>> {
    match (service.get("networks").filter(|list| !list.is_empty()), mode(service)) {
        (Some(list), Some(_)) => Err(list.error("a service has either networks or a network_mode")),
        (Some(list), None) => {
            Ok(list.entries()?.into_iter().map(|(name, field)| (name, Some(field))).collect())
        }
        (None, Some(_)) => Ok(Vec::new()),
        (None, None) => Ok(vec![(DEFAULT, None)]),
    }
}
