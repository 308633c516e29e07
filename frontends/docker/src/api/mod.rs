//! Docker's endpoints. One that is not named here is refused.

mod archive;
mod attach;
mod build;
mod containers;
mod describe;
mod exec;
mod image_archives;
mod images;
mod keys;
mod logs;
mod networks;
mod stats;
mod system;
mod volumes;

use std::rc::Rc;

use hyper::StatusCode;
use serde_json::Value;

use crate::daemon::Daemon;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::Filters;

pub async fn answer(daemon: Rc<Daemon>, request: Request) -> Result<Reply> {
    let (method, path) = (request.method.clone(), request.path.clone());
    let parts: Vec<_> = path.split('/').skip(1).filter(|part| !part.is_empty()).collect();
    let (daemon, method) = (&daemon, method.as_str());
    match (method, &parts[..]) {
        ("GET" | "HEAD", ["_ping"]) => Ok(system::ping()),
        ("GET", ["version"]) => Ok(ok(&system::version())),
        ("GET", ["info"]) => system::info(daemon).await,
        ("GET", ["events"]) => system::events(daemon, &request),

        ("GET", ["containers", "json"]) => containers::list(daemon, &request),
        ("POST", ["containers", "create"]) => containers::create(daemon, request).await,
        ("POST", ["containers", "prune"]) => containers::prune(daemon, &request).await,
        ("DELETE", ["containers", id, ..]) => containers::remove(daemon, id, &request).await,
        (_, ["containers", id, action]) => {
            let container = daemon.container(id)?;
            // An exec waits as it starts, so that the client's time until then counts too.
            if !matches!(*action, "exec" | "attach" | "resize") {
                container.after_head_start().await;
            }
            match (method, *action) {
                ("GET", "json") => Ok(ok(&describe::inspect(&container))),
                ("POST", "start" | "stop" | "restart" | "kill" | "pause" | "unpause" | "rename") => {
                    containers::change(daemon, &container, action, &request).await
                }
                ("POST", "update") => containers::update(&container, request).await,
                ("POST", "wait") => containers::wait(container, &request),
                ("POST", "attach") => attach::attach(container, request),
                ("POST", "resize") => attach::resize(&container, &request).await,
                ("GET", "logs") => logs::logs(container, &request).await,
                ("POST", "exec") => exec::create(daemon, container, request).await,
                ("GET" | "HEAD", "archive") => archive::get(daemon, container, &request).await,
                ("PUT", "archive") => archive::put(daemon, &container, request).await,
                ("GET", "export") => archive::export(daemon, container),
                ("GET", "stats") => stats::stats(daemon, container, &request).await,
                ("GET", "top") => stats::top(&container, &request).await,
                _ => Err(unknown(&request)),
            }
        }

        ("POST", ["exec", id, "start"]) => exec::start(daemon, id, request).await,
        ("POST", ["exec", id, "resize"]) => exec::resize(daemon, id, &request).await,
        ("GET", ["exec", id, "json"]) => exec::inspect(daemon, id),

        ("GET", ["images", "json"]) => images::list(daemon, &request).await,
        ("POST", ["images", "create"]) if request.text("fromSrc").is_some() => {
            image_archives::import(daemon, request).await
        }
        ("POST", ["images", "create"]) => images::pull(daemon, &request).await,
        ("POST", ["images", "load"]) => image_archives::load(daemon, request).await,
        ("GET", ["images", "get"]) => image_archives::save(daemon, request.all("names")).await,
        ("POST", ["images", "prune"]) => images::prune(daemon, &request).await,
        ("GET", ["images", name @ .., "json"]) => images::inspect(daemon, &name.join("/")).await,
        ("GET", ["images", name @ .., "get"]) => image_archives::save(daemon, vec![&name.join("/")]).await,
        ("POST", ["images", name @ .., "tag"]) => images::tag(daemon, &name.join("/"), &request).await,
        ("DELETE", ["images", name @ ..]) => images::remove(daemon, &name.join("/"), &request).await,
        ("POST", ["commit"]) => build::commit(daemon, request).await,
        ("POST", ["build"]) => build::build(daemon, request).await,

        ("GET", ["networks"]) => networks::list(daemon, &request),
        ("POST", ["networks", "create"]) => networks::create(daemon, request).await,
        ("POST", ["networks", "prune"]) => networks::prune(daemon, &request).await,
        ("GET", ["networks", id]) => networks::inspect(daemon, id, &request),
        ("DELETE", ["networks", id]) => networks::remove(daemon, id).await,
        ("POST", ["networks", id, action @ ("connect" | "disconnect")]) => {
            networks::change(daemon, id, action, request).await
        }

        ("GET", ["volumes"]) => volumes::list(daemon, &request),
        ("POST", ["volumes", "create"]) => volumes::create(daemon, request).await,
        ("POST", ["volumes", "prune"]) => volumes::prune(daemon, &request).await,
        ("GET", ["volumes", name]) => volumes::inspect(daemon, name),
        ("DELETE", ["volumes", name]) => volumes::remove(daemon, name, &request).await,

        (_, ["swarm" | "nodes" | "services" | "tasks" | "secrets" | "configs", ..]) => Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "This node is not part of a swarm, and dsec has none",
        )),
        _ => Err(unknown(&request)),
    }
}

fn unknown(request: &Request) -> Failure {
    Failure::new(
        StatusCode::NOT_IMPLEMENTED,
        format!("dsec does not support {} {:.256}", request.method, request.path),
    )
}

fn ok(value: &Value) -> Reply {
    http::json(StatusCode::OK, value)
}

fn filters(request: &Request, known: &[&str]) -> Result<Filters> {
    Filters::parse(request.json_parameter("filters")?, known)
}

fn check_platform(request: &Request) -> Result<()> {
    let checked = request.text("platform").map_or(Ok(()), dsec_sdk::wire::check_platform);
    checked.map_err(|why| Failure::invalid(format!("invalid platform: {why}")))
}
