//! The services of a project that are to run, in the order that they start in, and the group that they make.

use std::collections::BTreeSet;

use dsec_proto::Result;
use dsec_proto::limits::MAX_SERVICES;
use dsec_proto::message::{self, Attachment, Condition, Dependency, Group};
use indexmap::IndexMap;

use super::field::Field;
use super::networks::Networks;
use super::node::Node;
use super::service::{Reason, Service};
use super::system;

/// Docker's name for the host's address.
const HOST_GATEWAY: &str = "host-gateway";
const MAX_HOSTNAME_BYTES: usize = 64;

#[derive(Debug)]
pub struct Project<'a> {
    pub services: Vec<Service<'a>>,
    /// With no images and no mounts yet. Each service has as many containers in it as it has replicas.
    pub layout: Group,
}

impl<'a> Project<'a> {
    pub fn read(tree: &'a Node, profiles: &[String], warnings: &mut Vec<String>) -> Result<Self> {
        let root = Field::new(tree, "");
        let known = ["version", "name", "include", "services", "networks", "volumes", "configs", "secrets"];
        if let Some((key, field)) = root.settings()?.iter().find(|(key, _)| !known.contains(key)) {
            return Err(field.unread(key, "models"));
        }
        let written = root.require("services")?;
        let (mut services, mut containers) = (IndexMap::new(), 0_usize);
        for (name, field) in written.entries()? {
            if is_enabled(&field, profiles)? {
                let mut service = Service::read(name, &field, &root, warnings)?;
                service.options.system.get_or_insert_default().dropped_capabilities =
                    system::dropped_capabilities(&field)?;
                containers = containers.saturating_add(service.replicas.max(1));
                if containers > MAX_SERVICES {
                    return Err(field.error(format_args!(
                        "a group may have at most {MAX_SERVICES} services and replicas"
                    )));
                }
                services.insert(name, service);
            }
        }
        let mut order = Order { written: &written, services: &services, path: Vec::new(), done: Vec::new() };
        services.keys().try_for_each(|name| order.visit(name))?;
        let services: Vec<_> = order.done.iter().map(|name| services[name].clone()).collect();
        let layout = layout(&root, &services)?;
        if layout.services.is_empty() {
            return Err(written.error("no service is to run, with these profiles"));
        }
        Ok(Self { services, layout })
    }
}

/// The first has the service's own name.
pub fn container_names(service: &Service) -> impl Iterator<Item = String> {
    (1..=service.replicas)
        .map(|number| if number == 1 { service.name.clone() } else { format!("{}-{number}", service.name) })
}

fn is_enabled(service: &Field, asked: &[String]) -> Result<bool> {
    let usual = service.variables().get("COMPOSE_PROFILES").filter(|_| asked.is_empty());
    let mut active =
        asked.iter().map(String::as_str).chain(usual.into_iter().flat_map(|list| list.split(',')));
    let own = service.get("profiles").map(|list| list.strings()).transpose()?.unwrap_or_default();
    Ok(own.is_empty()
        || active.any(|profile| profile == "*" || own.iter().any(|name| name == profile.trim())))
}

/// A depth-first search, which puts each service after all that it needs.
struct Order<'a, 'b> {
    written: &'b Field<'a>,
    services: &'b IndexMap<&'a str, Service<'a>>,
    path: Vec<&'a str>,
    done: Vec<&'a str>,
}

impl<'a> Order<'a, '_> {
    fn visit(&mut self, name: &'a str) -> Result<()> {
        if self.done.contains(&name) {
            return Ok(());
        }
        self.path.push(name);
        for need in &self.services[name].needs {
            let other = need.service;
            if let Some(start) = self.path.iter().position(|earlier| *earlier == other) {
                return Err(need
                    .field
                    .error(format_args!("this is a cycle: {} -> {other}", self.path[start..].join(" -> "))));
            }
            match need.reason {
                _ if self.services.contains_key(other) => self.visit(other)?,
                _ if self.written.get(other).is_none() => {
                    return Err(need.field.error(format_args!("there is no service '{other:.64}'")));
                }
                Reason::Dependency { is_required: false, .. } => {}
                _ => {
                    return Err(need
                        .field
                        .error(format_args!("no profile of the service '{other:.64}' is active")));
                }
            }
        }
        self.done.extend(self.path.pop());
        Ok(())
    }
}

fn layout(root: &Field, services: &[Service]) -> Result<Group> {
    let mut networks = Networks::read(root, services.iter().map(|service| &service.field))?;
    let mut containers: Vec<message::Service> = Vec::new();
    for service in services {
        let owner = service.needs.iter().find(|need| need.reason == Reason::Network).map(|need| {
            let owner = containers.iter().find(|other| other.name == need.service);
            owner.ok_or_else(|| need.field.error("that service has no replica"))
        });
        let owner = owner.transpose()?.cloned();
        for name in container_names(service) {
            let mut container = message::Service {
                attachments: networks.attach(&service.field, &aliases(service, &name, services))?,
                is_internal: owner
                    .as_ref()
                    .map_or_else(|| networks.is_internal(&service.field), |it| Ok(it.is_internal))?,
                network_of: owner
                    .as_ref()
                    .map(|owner| owner.network_of.as_ref().unwrap_or(&owner.name).clone()),
                origin: Some(service.field.node.place.to_string()),
                depends_on: dependencies(service, services),
                options: Some(service.options.clone().into()),
                name,
                sandbox: None,
            };
            name_hosts(&mut container, owner.as_ref(), &service.field, |attachments| {
                networks.gateway(attachments).to_string()
            })?;
            containers.push(container);
        }
    }
    Ok(Group { networks: networks.to_wire(), services: containers })
}

/// The names that one of its containers has on every network, besides its own.
fn aliases<'a>(service: &'a Service, own: &str, all: &'a [Service]) -> Vec<&'a str> {
    let written =
        ["container_name", "hostname"].into_iter().filter_map(|key| service.field.node.get(key)?.text());
    let linked = all.iter().flat_map(|other| &other.needs).filter(|need| need.service == service.name);
    let linked =
        linked.filter_map(|need| if let Reason::Link { alias } = need.reason { Some(alias) } else { None });
    let names = written.chain(linked).chain([service.name.as_str()]);
    names.filter(|name| ![own, "", "localhost"].contains(name)).collect()
}

/// On each replica, with the strictest condition that is asked for.
fn dependencies(service: &Service, all: &[Service]) -> Vec<Dependency> {
    let of_other = |other: &Service| {
        let needs =
            service.needs.iter().filter(|need| need.service == other.name && need.reason != Reason::Image);
        let conditions = needs.map(|need| match need.reason {
            Reason::Dependency { condition, .. } => condition,
            _ => Condition::Started,
        });
        let strictest = BTreeSet::from_iter(conditions).pop_last();
        container_names(other)
            .filter_map(move |service| Some(Dependency { service, condition: strictest? }))
            .collect::<Vec<_>>()
    };
    all.iter().flat_map(of_other).collect()
}

/// Fills in what goes into its `/etc/hosts`, which is that of the `owner` of its network if it has one.
fn name_hosts(
    container: &mut message::Service,
    owner: Option<&message::Service>,
    written: &Field,
    gateway: impl Fn(&[Attachment]) -> String,
) -> Result<()> {
    let system = container.options.get_or_insert_default().system.get_or_insert_default();
    if let Some(shared) = owner.and_then(|owner| owner.options.as_ref()?.system.as_ref()) {
        system.hostname = system.hostname.take().or(shared.hostname.clone());
        system.extra_hosts = system.extra_hosts.take().or(shared.extra_hosts.clone());
    }
    system.hostname.get_or_insert_with(|| format!("{:.MAX_HOSTNAME_BYTES$}", container.name));
    for host in system.extra_hosts.iter_mut().flatten().filter(|host| host.value == HOST_GATEWAY) {
        if !container.is_internal {
            let field = written.get("extra_hosts").unwrap_or_else(|| written.clone());
            return Err(
                field.refusal("host-gateway is the node itself, which is unsafe for a container to reach")
            );
        }
        host.value = gateway(&container.attachments);
    }
    Ok(())
}
