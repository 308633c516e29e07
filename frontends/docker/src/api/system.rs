//! What clients ask of the daemon itself.

use std::rc::Rc;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{filters, ok};
use crate::daemon::Daemon;
use crate::daemon::container::Status;
use crate::daemon::events::Event;
use crate::failure::{Failure, Result};
use crate::http::{self, API_VERSION, Body, Reply, Request};
use crate::spec::Filters;
use crate::time::{now_unix_s, rfc3339, since_epoch};

/// The release of Docker that has that API. Clients compare it with the oldest that they take.
const DOCKER_VERSION: &str = "27.5.1";

/// A read-only bind is so throughout, with whatever is mounted in it on this machine. Inspect AI requires that.
const FEATURES: &str = r#"{"mountOptions":["rro"]}"#;

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn ping() -> Reply {
    http::with_body(StatusCode::OK, Some("text/plain; charset=utf-8"), Body::Whole(Some("OK".into())))
}

pub fn version() -> Value {
    let details =
        json!({ "ApiVersion": API_VERSION, "MinAPIVersion": "1.24", "Os": "linux", "Arch": ARCHITECTURE });
    json!({
        "Platform": { "Name": concat!("dsec ", env!("CARGO_PKG_VERSION")) },
        "Components": [{ "Name": "Engine", "Version": DOCKER_VERSION, "Details": details }],
        "Version": DOCKER_VERSION,
        "ApiVersion": API_VERSION,
        "MinAPIVersion": "1.24",
        "Os": "linux",
        "Arch": ARCHITECTURE,
    })
}

/// The kernel, the cores and the memory are this machine's, since a cluster has no one answer.
pub async fn info(daemon: &Daemon) -> Result<Reply> {
    let (images, containers, machine) =
        (daemon.images.all().await?, daemon.containers(), rustix::system::uname());
    let count = |status| containers.iter().filter(|container| container.status() == status).count();
    let memory = rustix::system::sysinfo();
    Ok(ok(&json!({
        "ID": daemon.name,
        "Name": machine.nodename().to_string_lossy(),
        "Containers": containers.len(),
        "ContainersRunning": count(Status::Running),
        "ContainersPaused": count(Status::Paused),
        "ContainersStopped": containers.len() - count(Status::Running) - count(Status::Paused),
        "Images": images.len(),
        "Driver": "dsec",
        "LoggingDriver": "json-file",
        "Plugins": { "Volume": ["local"], "Network": ["bridge", "null"], "Log": ["json-file", "local"] },
        "MemoryLimit": true,
        "CpuCfsPeriod": true,
        "CpuCfsQuota": true,
        "PidsLimit": true,
        "IPv4Forwarding": true,
        "ServerVersion": DOCKER_VERSION,
        "OperatingSystem": "dsec",
        "OSType": "linux",
        "Architecture": machine.machine().to_string_lossy(),
        "KernelVersion": machine.release().to_string_lossy(),
        "NCPU": std::thread::available_parallelism()?.get(),
        "MemTotal": memory.totalram * u64::from(memory.mem_unit),
        "Runtimes": { "runc": { "path": "dsec", "status": { "org.opencontainers.runtime-spec.features": FEATURES } } },
        "DefaultRuntime": "runc",
        "SecurityOptions": ["name=seccomp,profile=builtin"],
        "Swarm": { "LocalNodeState": "inactive" },
        "IndexServerAddress": "",
        "ExperimentalBuild": false,
        "LiveRestoreEnabled": true,
        "SystemTime": rfc3339(now_unix_s()),
    })))
}

pub fn events(daemon: &Rc<Daemon>, request: &Request) -> Result<Reply> {
    let filters =
        filters(request, &["type", "event", "label", "container", "image", "network", "volume", "scope"])?;
    let (since, until, (kept, mut new)) =
        (request.time("since")?, request.time("until")?, daemon.events.subscribe());
    Ok(http::stream("application/json", |sink| async move {
        let send = async |event: &Event| {
            let is_in_time =
                since.is_none_or(|it| it <= event.unix_s) && until.is_none_or(|it| event.unix_s <= it);
            if is_in_time && passes(&filters, event) {
                sink.send_json(&describe(event)).await
            } else {
                Ok(())
            }
        };
        for event in kept.iter().filter(|_| since.or(until).is_some()) {
            send(event).await?;
        }
        let mut over =
            std::pin::pin!(sleep(until.map_or(Duration::MAX, |until| since_epoch(until - now_unix_s()))));
        loop {
            tokio::select! {
                event = new.recv() => send(&*event.map_err(|_| Failure::internal("a client is too slow for the events"))?).await?,
                () = &mut over => return Ok(()),
            }
        }
    }))
}

fn passes(filters: &Filters, event: &Event) -> bool {
    let attribute = |name: &str| event.attributes.get(name).map(String::as_str);
    let is_about = |kind| {
        filters
            .any(kind, |it| event.kind == kind && (event.id.starts_with(it) || attribute("name") == Some(it)))
    };
    filters.is("type", event.kind)
        && filters.is("scope", "local")
        && filters
            .any("event", |wanted| event.action == wanted || event.action.split(':').next() == Some(wanted))
        && filters.any("image", |wanted| [attribute("image"), attribute("name")].contains(&Some(wanted)))
        && filters.has_labels(&event.attributes)
        && ["container", "network", "volume"].into_iter().all(is_about)
}

fn describe(Event { kind, action, id, attributes, unix_s }: &Event) -> Value {
    let time = since_epoch(*unix_s);
    json!({
        "Type": kind,
        "Action": action,
        "Actor": { "ID": id, "Attributes": attributes },
        "scope": "local",
        "time": time.as_secs(),
        "timeNano": u64::try_from(time.as_nanos()).unwrap_or_default(),
        "status": action,
        "id": id,
        "from": attributes.get("image"),
    })
}
