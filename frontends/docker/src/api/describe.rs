//! A container, as an inspect and a list show it.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::daemon::container::{Container, State, Status};
use crate::daemon::network::Lease;
use crate::daemon::record::{Mount, Record};
use crate::spec::mounts::Source;
use crate::spec::ports::{self, Binding};
use crate::time::{age, rfc3339, since_epoch};

/// No process has an id from here on. Harnesses send signals to a container's `Pid` on their own machine.
const NO_LOCAL_PID: u32 = 1 << 22;

pub fn inspect(container: &Container) -> Value {
    let (record, state) = (container.record(), container.state.borrow());
    let (argv, networks) = (record.config.argv(), networks(container));
    let mut ports: BTreeMap<_, _> =
        record.config.exposed_ports.keys().map(|port| (port.clone(), None)).collect();
    for Binding { port, address, host_ports } in &record.published {
        let bindings: &mut Vec<_> = ports.entry(format!("{port}/tcp")).or_default().get_or_insert_default();
        bindings.push(json!({ "HostIp": address, "HostPort": host_ports.start().to_string() }));
    }
    ports.retain(|_, _| state.status.has_process());
    let on_bridge = |field| networks.get("bridge").map_or(json!(""), |bridge| bridge[field].clone());
    json!({
        "Id": record.id,
        "Name": format!("/{}", record.name),
        "Created": rfc3339(container.info.created_unix_s),
        "Path": argv.first(),
        "Args": argv.get(1..),
        "State": state_of(&state),
        "Image": record.image_id,
        "RestartCount": record.restart_count,
        "Driver": "dsec",
        "Platform": "linux",
        "GraphDriver": { "Name": "dsec", "Data": { "Sandbox": container.sandbox.id() } },
        "HostConfig": host_config(&record),
        "Mounts": mounts(&record),
        "Config": record.config,
        "NetworkSettings": {
            "Ports": ports,
            "IPAddress": on_bridge("IPAddress"),
            "MacAddress": on_bridge("MacAddress"),
            "Gateway": "",
            "Networks": networks,
        },
    })
}

pub fn summary(container: &Container) -> Value {
    let (record, state) = (container.record(), container.state.borrow());
    let published = |Binding { port, address, host_ports }: &Binding| json!({ "IP": address, "PrivatePort": port, "PublicPort": host_ports.start(), "Type": "tcp" });
    let exposed = record.config.exposed_ports.keys().filter_map(|port| ports::tcp_number(port).ok());
    let private = exposed.filter(|port| record.published.iter().all(|other| other.port != *port));
    let ports = record
        .published
        .iter()
        .map(published)
        .chain(private.map(|port| json!({ "PrivatePort": port, "Type": "tcp" })));
    json!({
        "Id": record.id,
        "Names": [format!("/{}", record.name)],
        "Image": record.config.image,
        "ImageID": record.image_id,
        "Command": record.config.argv().join(" "),
        "Created": since_epoch(container.info.created_unix_s).as_secs(),
        "Ports": ports.filter(|_| state.status.has_process()).collect::<Vec<_>>(),
        "Labels": record.config.labels,
        "State": state.status.name(),
        "Status": status_line(&state),
        "HostConfig": { "NetworkMode": host_config(&record)["NetworkMode"] },
        "NetworkSettings": { "Networks": networks(container) },
        "Mounts": mounts(&record),
    })
}

fn state_of(state: &State) -> Value {
    let mut described = json!({
        "Status": state.status.name(),
        "Running": state.status.is_running(),
        "Paused": state.status == Status::Paused,
        "Restarting": state.status == Status::Restarting,
        "Dead": state.status == Status::Dead,
        "OOMKilled": state.was_out_of_memory,
        "Pid": if state.pid == 0 { 0 } else { NO_LOCAL_PID + state.pid },
        "ExitCode": state.exit_code,
        "Error": state.error.as_ref().map_or("", |error| &error.message),
        "StartedAt": rfc3339(state.started_unix_s),
        "FinishedAt": rfc3339(state.finished_unix_s),
    });
    state.health.iter().for_each(|health| described["Health"] = health.clone());
    described
}

fn status_line(state: &State) -> String {
    let (up, ago) = (age(state.started_unix_s), age(state.finished_unix_s));
    match (state.status, state.health.as_ref().and_then(|health| health["Status"].as_str())) {
        (Status::Created, _) => "Created".into(),
        (Status::Running, None) => format!("Up {up}"),
        (Status::Running, Some("starting")) => format!("Up {up} (health: starting)"),
        (Status::Running, Some(health)) => format!("Up {up} ({health})"),
        (Status::Paused, _) => format!("Up {up} (Paused)"),
        (Status::Restarting, _) => format!("Restarting ({}) {ago} ago", state.exit_code),
        (Status::Exited, _) => format!("Exited ({}) {ago} ago", state.exit_code),
        (Status::Dead, _) => "Dead".into(),
        (Status::Removed, _) => "Removal In Progress".into(),
    }
}

/// What the client sent, with the defaults that clients read back.
fn host_config(record: &Record) -> Value {
    let mut config = json!({
        "NetworkMode": "bridge",
        "AutoRemove": false,
        "RestartPolicy": { "Name": "no", "MaximumRetryCount": 0 },
        "PortBindings": {},
        "Privileged": false,
        "Memory": 0,
        "NanoCpus": 0,
        "CpuShares": 0,
        "Runtime": "runc",
    });
    record
        .host_config
        .iter()
        .filter(|(_, value)| !value.is_null())
        .for_each(|(name, value)| config[name] = value.clone());
    let given = config["LogConfig"].as_object().cloned().unwrap_or_default();
    let kind = given.get("Type").filter(|kind| *kind != "").cloned().unwrap_or_else(|| "json-file".into());
    config["LogConfig"] = json!({ "Type": kind, "Config": given.get("Config").and_then(Value::as_object).cloned().unwrap_or_default() });
    config
}

fn mounts(record: &Record) -> Vec<Value> {
    let describe = |mount: &Mount| {
        let shared = &mount.shared;
        let mut described = match (&shared.source, mount.volume()) {
            (Source::Bind { path, .. }, _) => json!({ "Type": "bind", "Source": path }),
            (_, name) => {
                json!({ "Type": "volume", "Name": name, "Driver": "local", "Source": name.map(super::volumes::mountpoint) })
            }
        };
        let mode = if shared.read_only { "ro" } else { "rw" };
        for (name, value) in
            [("Destination", &*shared.target), ("Mode", mode), ("Propagation", &shared.propagation)]
        {
            described[name] = value.into();
        }
        described["RW"] = (!shared.read_only).into();
        described
    };
    record.mounts.iter().map(describe).collect()
}

fn networks(container: &Container) -> Map<String, Value> {
    let (names, is_up) = (container.record().host_names(), container.status().has_process());
    let describe = |Lease { network, endpoint }: &Lease| {
        let (spec, own) =
            (&network.record.spec, container.info.address.clone().filter(|_| network.name() == "bridge"));
        let shown = |address: Option<String>| address.filter(|_| is_up).unwrap_or_default();
        let prefix =
            |is_ipv4| spec.pool(is_ipv4).filter(|_| is_up).map_or(0, |pool| pool.subnet.prefix_len());
        json!({
            "NetworkID": network.record.id,
            "EndpointID": if is_up { container.id.as_str() } else { "" },
            "IPAMConfig": endpoint.ipam,
            "Links": endpoint.links,
            "Aliases": endpoint.aliases,
            "DriverOpts": endpoint.driver_options,
            "DNSNames": network.switch.as_ref().map(|_| names.iter().chain(endpoint.aliases.iter().flatten()).collect::<Vec<_>>()),
            "MacAddress": endpoint.mac_text(),
            "Gateway": "",
            "IPAddress": shown(endpoint.ipv4.map(|address| address.to_string()).or(own)),
            "IPPrefixLen": prefix(true),
            "GlobalIPv6Address": shown(endpoint.ipv6.map(|address| address.to_string())),
            "GlobalIPv6PrefixLen": prefix(false),
        })
    };
    container.station.leases().iter().map(|lease| (lease.network.name().into(), describe(lease))).collect()
}
