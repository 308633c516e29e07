//! A group's layout: which services it has, and who reaches whom under what names.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use dsec_proto::limits::{MAX_ALIASES, MAX_NETWORKS, MAX_SERVICES, within};
use dsec_proto::message::{
    Attachment, Backend, Condition, Create, Dependency, Group, Pair, PrivateNetwork, Service,
};
use dsec_proto::{Fault, Result};
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use crate::system_options::{check_name, require};

/// Loopback, the links to the router, and what is no host's.
const RESERVED: [&str; 4] = ["0.0.0.0/8", "127.0.0.0/8", "198.19.0.0/16", "224.0.0.0/3"];
const MAX_ORIGIN_BYTES: usize = 4096;

/// A service's place on one of the group's networks.
#[derive(Debug)]
pub struct Port {
    /// Its number among those.
    pub network: u32,
    pub address: Ipv4Net,
    pub neighbours: Vec<Ipv4Addr>,
}

/// Takes each service's options out of a group's create, and adds what they get from the group.
pub fn take_services(request: &mut Create) -> Result<Vec<Create>> {
    let Some(group) = &mut request.layout else { return Ok(Vec::new()) };
    let rules = std::mem::take(&mut request.network_rules);
    let take = |service: &mut Service| {
        let mut options = *service.options.take().unwrap_or_default();
        let is_plain =
            options.backend == Backend::Container && options.boot.is_none() && options.layout.is_none();
        if !is_plain || options.worker || !options.network_rules.is_empty() {
            let why = "a service is a container with the group's network rules, and no worker";
            return Err(about(service, Fault::invalid(why)));
        }
        options.labels.retain(|own| request.labels.iter().all(|label| label.name != own.name));
        options.labels.extend(request.labels.iter().cloned());
        Ok(Create {
            network_rules: if has_way_out(service) { rules.clone() } else { Vec::new() },
            ttl_running_stop_s: request.ttl_running_stop_s,
            ttl_paused_stop_s: request.ttl_paused_stop_s,
            latency_sensitive: options.latency_sensitive || request.latency_sensitive,
            ..options
        })
    };
    within("the number of services", group.services.len(), 1..=MAX_SERVICES)?;
    group.services.iter_mut().map(take).collect()
}

/// Whether it has a link of its own for the group's network rules.
pub fn has_way_out(service: &Service) -> bool {
    !service.is_internal && service.network_of.is_none()
}

/// Has a fault name the service, and where it was defined.
pub fn about(service: &Service, fault: Fault) -> Fault {
    let origin =
        service.origin.as_ref().map(|origin| format!("{origin:.MAX_ORIGIN_BYTES$}: ")).unwrap_or_default();
    Fault { message: format!("{origin}service '{:.64}': {fault}", service.name), ..fault }
}

pub(crate) fn check(group: &Group) -> Result<()> {
    within("the number of networks", group.networks.len(), 0..=MAX_NETWORKS)?;
    let mut taken: Vec<Ipv4Net> = RESERVED.iter().filter_map(|range| range.parse().ok()).collect();
    for PrivateNetwork { name, subnet } in &group.networks {
        let is_free = |own: &Ipv4Net| taken.iter().all(|other| !other.contains(own) && !own.contains(other));
        let own = subnet.parse().ok().filter(is_free);
        check_name("networks", name).and(require(
            own.is_some(),
            "subnet",
            subnet,
            "a free range of IPv4 addresses",
        ))?;
        taken.extend(own);
    }
    let mut addresses = BTreeSet::new();
    for (index, service) in group.services.iter().enumerate() {
        check_service(group, index, &mut addresses).map_err(|fault| about(service, fault))?;
    }
    Ok(())
}

fn check_service(group: &Group, index: usize, addresses: &mut BTreeSet<Ipv4Addr>) -> Result<()> {
    let Service { name, origin, depends_on, attachments, network_of, .. } = &group.services[index];
    check_name("its name", name).and(require(
        find(group, name) == Some(index),
        "its name",
        name,
        "its own",
    ))?;
    within("the length of its origin", origin.as_ref().map_or(0, String::len), 0..=MAX_ORIGIN_BYTES)?;
    within("the number of its dependencies", depends_on.len(), 0..=MAX_SERVICES)?;
    for other in depends_on.iter().map(|dependency| &dependency.service).chain(network_of) {
        let is_earlier = find(group, other).is_some_and(|found| found < index);
        require(is_earlier, "depends_on", other, "a service that is listed before it")?;
    }
    if let Some(owner) = network_of {
        let has_own = find(group, owner).is_some_and(|owner| group.services[owner].network_of.is_none());
        require(has_own && attachments.is_empty(), "network_mode", owner, "one whose network it can share")?;
    }
    let mut networks = BTreeSet::new();
    for attachment @ Attachment { network, address, aliases } in attachments {
        let is_free = |(number, own): (u32, Ipv4Net)| {
            let is_hosts = ![own.network(), own.broadcast()].contains(&own.addr());
            is_hosts && networks.insert(number) && addresses.insert(own.addr())
        };
        require(
            place(group, attachment).is_some_and(is_free),
            network,
            address,
            "a free address of that network",
        )?;
        within("the number of aliases", aliases.len(), 0..=MAX_ALIASES)?;
        aliases.iter().try_for_each(|alias| check_name("aliases", alias))?;
    }
    Ok(())
}

/// Its number among the group's services.
pub fn find(group: &Group, name: &str) -> Option<usize> {
    group.services.iter().position(|service| service.name == name)
}

/// Whether another waits for its end. It then need not get healthy.
pub fn is_run_to_completion(group: &Group, service: &Service) -> bool {
    let mut dependencies = group.services.iter().flat_map(|other| &other.depends_on);
    dependencies.any(|it| it.service == service.name && it.condition == Condition::Completed)
}

pub fn ports(group: &Group, service: &Service) -> Vec<Port> {
    let port = |own: &Attachment| {
        let (network, address) = place(group, own)?;
        let others = attached_to(group, &own.network).filter_map(|(_, other)| other.address.parse().ok());
        Some(Port { network, address, neighbours: others.filter(|other| *other != address.addr()).collect() })
    };
    service.attachments.iter().filter_map(port).collect()
}

/// The names that it can look up. Each has an address for every service that goes by it.
pub fn names(group: &Group, service: &Service) -> Vec<Pair> {
    let (mut seen, mut names) = (BTreeSet::new(), Vec::new());
    for (other, attachment) in service.attachments.iter().flat_map(|own| attached_to(group, &own.network)) {
        let new =
            attachment.aliases.iter().chain([&other.name]).filter(|name| seen.insert((&other.name, *name)));
        names.extend(new.map(|name| Pair::new(name, &attachment.address)));
    }
    names
}

fn attached_to<'a>(
    group: &'a Group,
    network: &'a str,
) -> impl Iterator<Item = (&'a Service, &'a Attachment)> {
    let all =
        group.services.iter().flat_map(|service| service.attachments.iter().map(move |it| (service, it)));
    all.filter(move |(_, attachment)| attachment.network == network)
}

/// The number of its network, and its address with that one's prefix.
fn place(group: &Group, attachment: &Attachment) -> Option<(u32, Ipv4Net)> {
    let (number, network) =
        (0..).zip(&group.networks).find(|(_, network)| network.name == attachment.network)?;
    let (subnet, address): (Ipv4Net, Ipv4Addr) =
        (network.subnet.parse().ok()?, attachment.address.parse().ok()?);
    Some((number, Ipv4Net::new(address, subnet.prefix_len()).ok().filter(|_| subnet.contains(&address))?))
}

#[deny(unused_variables)]
pub(crate) fn for_digest(
    Group { networks, services }: &Group,
    of_options: impl Fn(&Create) -> Value,
) -> Value {
    let services = services.iter().map(|service| {
        let Service {
            name,
            options,
            depends_on,
            attachments,
            network_of,
            is_internal,
            origin: _,
            sandbox: _,
        } = service;
        let depends_on =
            depends_on.iter().map(|Dependency { service, condition }| json!([service, condition.0]));
        let attachments = attachments
            .iter()
            .map(|Attachment { network, address, aliases }| json!([network, address, aliases]));
        let options = options.as_deref().map(&of_options);
        json!([
            name,
            options,
            Value::from_iter(depends_on),
            Value::from_iter(attachments),
            network_of,
            is_internal
        ])
    });
    let networks = networks.iter().map(|PrivateNetwork { name, subnet }| json!([name, subnet]));
    json!([Value::from_iter(networks), Value::from_iter(services)])
}
