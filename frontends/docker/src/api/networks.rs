//! `docker network`.

use std::rc::Rc;

use dsec_proto::message::{SandboxInfo, SetNetworkRules};
use hyper::StatusCode;
use serde_json::{Map, Value, json};

use super::{filters, ok};
use crate::daemon::Daemon;
use crate::daemon::container::Container;
use crate::daemon::network::{self, Lease, Network};
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::Fields;
use crate::spec::endpoint::Endpoint;
use crate::spec::network::NetworkSpec;
use crate::time::rfc3339;

pub fn list(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let filters = filters(request, &["name", "id", "label", "driver", "type", "scope", "dangling"])?;
    let has_name = filters.patterns("name");
    let passes = |network: &&Rc<Network>| {
        has_name(network.name())
            && filters.any("id", |part| network.record.id.starts_with(part))
            && filters.has_labels(&network.record.spec.labels)
            && filters.is("driver", driver(network))
            && filters.is("type", if network.switch.is_some() { "custom" } else { "builtin" })
            && filters.is("scope", "local")
            && filters.flag("dangling").is_none_or(|wanted| wanted == is_unused(network))
    };
    Ok(ok(&daemon
        .networks
        .all()
        .iter()
        .filter(passes)
        .map(|network| describe(network, Map::new()))
        .collect()))
}

pub fn inspect(daemon: &Daemon, id: &str, request: &Request) -> Result<Reply> {
    let is_local = request.text("scope").is_none_or(|scope| scope == "local");
    let network = daemon.networks.find(id).ok().filter(|_| is_local);
    let network = network.ok_or_else(|| Failure::not_found(format!("network {id:.256} not found")))?;
    let member = |container: Rc<Container>| {
        let lease = lease_of(&container, &network).filter(|_| container.status().has_process())?;
        let address =
            |address: Option<_>| address.map(|address| lease.with_prefix(address)).unwrap_or_default();
        let described = json!({
            "Name": container.name(),
            "EndpointID": container.id,
            "MacAddress": lease.endpoint.mac_text(),
            "IPv4Address": address(lease.endpoint.ipv4.map(Into::into)),
            "IPv6Address": address(lease.endpoint.ipv6.map(Into::into)),
        });
        Some((container.id.clone(), described))
    };
    Ok(ok(&describe(&network, daemon.containers().into_iter().filter_map(member).collect())))
}

pub async fn create(daemon: &Daemon, mut request: Request) -> Result<Reply> {
    let network = daemon.networks.create(NetworkSpec::read(Fields::new("", request.json().await?))?).await?;
    tell(daemon, &network, "create");
    Ok(http::json(StatusCode::CREATED, &json!({ "Id": network.record.id, "Warning": "" })))
}

pub async fn remove(daemon: &Daemon, id: &str) -> Result<Reply> {
    let network = daemon.networks.find(id)?;
    daemon.networks.remove(&network).await?;
    tell(daemon, &network, "destroy");
    Ok(http::empty(StatusCode::NO_CONTENT))
}

pub async fn prune(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let (filters, mut removed) = (filters(request, &["label", "label!", "until"])?, Vec::new());
    for network in daemon.networks.all() {
        if is_unused(&network) && filters.selects(&network.record.spec.labels, network.created_unix_s) {
            daemon.networks.remove(&network).await?;
            tell(daemon, &network, "destroy");
            removed.push(network.name().to_owned());
        }
    }
    Ok(ok(&json!({ "NetworksDeleted": removed })))
}

/// Connects a container, or disconnects it.
pub async fn change(daemon: &Daemon, id: &str, action: &str, mut request: Request) -> Result<Reply> {
    let (network, mut fields) = (daemon.networks.find(id)?, Fields::new("", request.json().await?));
    let (container, endpoint) = (
        daemon.container(&fields.take::<String>("Container")?)?,
        Endpoint::read(fields.inner("EndpointConfig")?)?,
    );
    fields.skip(&["Force"]);
    fields.finish()?;
    let (_turn, name) = (container.turn.lock().await, container.name());
    let (mut leases, is_running) = (container.station.leases(), container.status().has_process());
    let forbidden = |why: String| Err(Failure::new(StatusCode::FORBIDDEN, why));
    match (action, lease_of(&container, &network)) {
        ("connect", Some(_)) => {
            return forbidden(format!(
                "endpoint with name {name} already exists in network {}",
                network.name()
            ));
        }
        ("connect", None) => {
            if network.name() == "none" || leases.iter().any(|lease| lease.network.name() == "none") {
                return Err(Failure::invalid("a container that has the network none can have no other"));
            }
            let (before, lease) = (leases.clone(), network.lease(endpoint)?);
            leases.push(lease.clone());
            set_leases(daemon, &container, leases).await?;
            if is_running && let Err(failure) = container.station.join(&lease).await {
                let _ = container.station.leave(&lease).await;
                return set_leases(daemon, &container, before).await.and(Err(failure));
            }
        }
        (_, Some(lease)) => {
            container.station.leave(&lease).await?;
            leases.retain(|other| !Rc::ptr_eq(other, &lease));
            set_leases(daemon, &container, leases).await?;
        }
        (_, None) => {
            return forbidden(format!("container {name} is not connected to network {}", network.name()));
        }
    }
    tell(daemon, &network, action);
    Ok(http::empty(StatusCode::OK))
}

async fn set_leases(daemon: &Daemon, container: &Container, leases: Vec<Rc<Lease>>) -> Result<()> {
    let rules = network::rules_for(&leases);
    if rules != network::rules_for(&container.station.leases()) {
        daemon
            .client
            .ask::<SandboxInfo>(SetNetworkRules {
                sandbox: container.sandbox.id().into(),
                rules,
                address: None,
            })
            .await?;
    }
    container.update(|record| record.endpoints = network::endpoints(&leases)).await?;
    container.station.set_leases(leases);
    Ok(())
}

fn lease_of(container: &Container, network: &Network) -> Option<Rc<Lease>> {
    container.station.leases().into_iter().find(|lease| lease.network.record.id == network.record.id)
}

fn is_unused(network: &Network) -> bool {
    network.switch.is_some() && !network.has_members()
}

fn driver(network: &Network) -> &'static str {
    if network.name() == "none" { "null" } else { "bridge" }
}

fn tell(daemon: &Daemon, network: &Network, action: &str) {
    daemon.events.publish("network", action, &network.record.id, [("name".into(), network.name().into())]);
}

fn describe(network: &Network, containers: Map<String, Value>) -> Value {
    let spec = &network.record.spec;
    json!({
        "Name": spec.name,
        "Id": network.record.id,
        "Created": rfc3339(network.created_unix_s),
        "Scope": "local",
        "Driver": driver(network),
        "EnableIPv4": true,
        "EnableIPv6": spec.has_ipv6,
        "IPAM": { "Driver": "default", "Options": null, "Config": spec.pools },
        "Internal": spec.is_internal && network.switch.is_some(),
        "Attachable": spec.is_attachable,
        "Ingress": false,
        "ConfigOnly": false,
        "Containers": containers,
        "Options": spec.options,
        "Labels": spec.labels,
    })
}
