//! A container's life, and lists of them.

use std::rc::Rc;

use dsec_proto::message::{ReadUsage, Usage};
use hyper::StatusCode;
use serde_json::json;

use super::{check_platform, describe, filters, ok};
use crate::daemon::Daemon;
use crate::daemon::container::{Container, State, Status};
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::{Fields, host, reference};

pub fn list(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let known = [
        "id", "name", "label", "status", "exited", "health", "ancestor", "network", "volume", "before",
        "since", "is-task",
    ];
    let (filters, limit) =
        (filters(request, &known)?, request.parsed::<i64>("limit")?.filter(|limit| *limit > 0));
    let created_of = |name| {
        let reference = request.text(name).or(filters.values(name).first().map(String::as_str));
        reference
            .map(|reference| daemon.container(reference).map(|found| found.info.created_unix_s))
            .transpose()
    };
    let (before, since, has_name) = (created_of("before")?, created_of("since")?, filters.patterns("name"));
    let with_stopped = request.flag("all") || limit.is_some() || !filters.values("status").is_empty();
    let passes = |container: &Rc<Container>| {
        let (record, state, created) =
            (container.record(), container.state.borrow(), container.info.created_unix_s);
        let is_image = |wanted: &str| {
            reference::stored(wanted) == reference::stored(&record.config.image)
                || reference::id_prefix(wanted)
                    .is_some_and(|prefix| record.image_id["sha256:".len()..].starts_with(prefix))
        };
        let is_on = |wanted: &str| {
            container
                .station
                .leases()
                .iter()
                .any(|it| it.network.name() == wanted || it.network.record.id.starts_with(wanted))
        };
        (with_stopped || state.status.is_running())
            && filters.has_labels(&record.config.labels)
            && (has_name(&record.name) || has_name(&format!("/{}", record.name)))
            && filters.any("id", |prefix| record.id.starts_with(prefix))
            && filters.is("status", state.status.name())
            && filters
                .any("exited", |code| state.status == Status::Exited && code.parse() == Ok(state.exit_code))
            && filters.is(
                "health",
                state.health.as_ref().and_then(|health| health["Status"].as_str()).unwrap_or("none"),
            )
            && filters.any("ancestor", is_image)
            && filters.any("network", is_on)
            && filters.any("volume", |it| {
                record.mounts.iter().any(|mount| mount.volume() == Some(it) || mount.shared.target == it)
            })
            && filters.flag("is-task") != Some(true)
            && before.is_none_or(|before| created < before)
            && since.is_none_or(|since| created > since)
    };
    let mut found: Vec<_> = daemon.containers().into_iter().filter(passes).collect();
    found.sort_by(|one, other| other.info.created_unix_s.total_cmp(&one.info.created_unix_s));
    found.truncate(limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX));
    Ok(ok(&found.iter().map(|container| describe::summary(container)).collect()))
}

pub async fn create(daemon: &Rc<Daemon>, mut request: Request) -> Result<Reply> {
    check_platform(&request)?;
    let body = request.json().await?;
    let (container, warnings) = daemon.create(request.text("name"), body).await?;
    Ok(http::json(StatusCode::CREATED, &json!({ "Id": container.id, "Warnings": warnings })))
}

pub async fn change(
    daemon: &Rc<Daemon>,
    container: &Rc<Container>,
    action: &str,
    request: &Request,
) -> Result<Reply> {
    let (signal, timeout_s) = (request.text("signal"), request.parsed("t")?);
    let has_changed = match action {
        "start" if request.text("checkpoint").is_some() => {
            return Err(Failure::refused("checkpoint", "it is not supported"));
        }
        "start" => daemon.start(container).await?,
        "stop" => daemon.stop(container, signal, timeout_s).await?,
        "restart" => daemon.restart(container, signal, timeout_s).await.map(|()| true)?,
        "kill" => daemon.kill(container, signal.unwrap_or("KILL")).await.map(|()| true)?,
        "rename" => daemon.rename(container, request.required("name")?).await.map(|()| true)?,
        _ => daemon.set_paused(container, action == "pause").await.map(|()| true)?,
    };
    Ok(http::empty(if has_changed { StatusCode::NO_CONTENT } else { StatusCode::NOT_MODIFIED }))
}

pub async fn update(container: &Container, mut request: Request) -> Result<Reply> {
    let (body, _turn) = (request.json().await?, container.turn.lock().await);
    let mut fields = Fields::new("", body.clone());
    let (warnings, policy) =
        (host::hints(&mut fields)?, fields.take::<serde_json::Map<_, _>>("RestartPolicy")?);
    let is_named = policy.get("Name").is_some_and(|name| name != "");
    let restart =
        is_named.then(|| host::restart_policy(Fields::new("RestartPolicy.", policy.clone()))).transpose()?;
    fields
        .finish()
        .map_err(|failure| Failure::invalid(format!("{failure} once a container has been made")))?;
    container
        .update(|record| {
            let is_set =
                |(_, value): &(String, serde_json::Value)| value.as_i64().is_some_and(|number| number != 0);
            record.host_config.extend(body.into_iter().filter(is_set));
            if let Some(restart) = restart {
                record.behaviour.restart = restart;
                record.host_config.insert("RestartPolicy".into(), policy.into());
            }
        })
        .await?;
    Ok(ok(&json!({ "Warnings": warnings })))
}

/// The reply is broken off if the platform has failed the run, since docker-py takes any body for a result.
pub fn wait(container: Rc<Container>, request: &Request) -> Result<Reply> {
    let before = container.state.borrow().clone();
    let (for_removal, for_exit) = match request.text("condition") {
        Some("removed") => (true, false),
        Some("next-exit") => (false, true),
        None | Some("not-running") => (false, before.check_unharmed().map(|()| before.status.is_running())?),
        Some(other) => return Err(Failure::invalid(format!("invalid condition: {other:.64}"))),
    };
    // A later run may have begun by the time that the reply's task looks.
    let mut ends = container.ends.subscribe();
    Ok(http::stream("application/json", |sink| async move {
        let state = if !for_exit {
            container.until(|state| !for_removal || state.status == Status::Removed).await
        } else {
            tokio::select! {
                biased;
                _ = ends.changed() => State::clone(&ends.borrow()),
                state = container.until(|state| state.status == Status::Removed) => state,
            }
        };
        state.check_unharmed()?;
        sink.send_json(&json!({ "StatusCode": state.exit_code, "Error": null })).await
    }))
}

pub async fn remove(daemon: &Daemon, id: &str, request: &Request) -> Result<Reply> {
    if request.flag("link") {
        return Err(Failure::refused("link", "a container has no links"));
    }
    daemon.remove(&*daemon.container(id)?, request.flag("force"), request.flag("v")).await?;
    Ok(http::empty(StatusCode::NO_CONTENT))
}

pub async fn prune(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let (filters, mut removed, mut bytes) = (filters(request, &["label", "label!", "until"])?, Vec::new(), 0);
    for container in daemon.containers() {
        if !container.status().is_running()
            && filters.selects(&container.record().config.labels, container.info.created_unix_s)
        {
            let usage =
                daemon.client.ask::<Usage>(ReadUsage { sandbox: container.sandbox.id().into() }).await;
            daemon.remove(&container, false, false).await?;
            bytes += usage.ok().and_then(|usage| usage.disk_bytes).unwrap_or(0);
            removed.push(container.id.clone());
        }
    }
    Ok(ok(&json!({ "ContainersDeleted": removed, "SpaceReclaimed": bytes })))
}
