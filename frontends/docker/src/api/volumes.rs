//! `docker volume`.

use std::rc::Rc;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{filters, ok};
use crate::daemon::Daemon;
use crate::daemon::volumes::Volume;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::Fields;
use crate::time::rfc3339;

pub fn list(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let filters = filters(request, &["name", "label", "driver", "dangling"])?;
    let has_name = filters.patterns("name");
    let passes = |volume: &&Rc<Volume>| {
        has_name(&volume.record.name)
            && filters.has_labels(&volume.record.labels)
            && filters.is("driver", "local")
            && filters
                .flag("dangling")
                .is_none_or(|wanted| wanted == daemon.users_of_volume(&volume.record.name).is_empty())
    };
    let volumes: Vec<_> = daemon.volumes.all().iter().filter(passes).map(|volume| describe(volume)).collect();
    Ok(ok(&json!({ "Volumes": volumes, "Warnings": [] })))
}

pub fn inspect(daemon: &Daemon, name: &str) -> Result<Reply> {
    Ok(ok(&describe(&*daemon.volumes.find(name)?)))
}

pub async fn create(daemon: &Daemon, mut request: Request) -> Result<Reply> {
    let mut fields = Fields::new("", request.json().await?);
    fields.only("Driver", &["local"], "there are no plugins")?;
    let (name, labels) = (fields.text("Name")?, fields.take("Labels")?);
    fields.finish()?;
    let volume = daemon.volumes.ensure(name, labels, None).await?;
    daemon.events.publish("volume", "create", &volume.record.name, []);
    Ok(http::json(StatusCode::CREATED, &describe(&volume)))
}

pub async fn remove(daemon: &Daemon, name: &str, request: &Request) -> Result<Reply> {
    match destroy(daemon, name).await {
        Err(failure) if !(failure.status == StatusCode::NOT_FOUND && request.flag("force")) => Err(failure),
        _ => Ok(http::empty(StatusCode::NO_CONTENT)),
    }
}

pub async fn prune(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let (filters, mut removed, mut bytes) = (filters(request, &["label", "label!", "all"])?, Vec::new(), 0);
    for volume in daemon.volumes.all() {
        let is_wanted = (volume.is_anonymous() || filters.flag("all") == Some(true))
            && filters.has_labels(&volume.record.labels);
        if is_wanted && daemon.users_of_volume(&volume.record.name).is_empty() {
            bytes += destroy(daemon, &volume.record.name).await?;
            removed.push(volume.record.name.clone());
        }
    }
    Ok(ok(&json!({ "VolumesDeleted": removed, "SpaceReclaimed": bytes })))
}

async fn destroy(daemon: &Daemon, name: &str) -> Result<u64> {
    if let users @ [_, ..] = &daemon.users_of_volume(name)[..] {
        return Err(Failure::conflict(format!("remove {name}: volume is in use - [{}]", users.join(", "))));
    }
    daemon.volumes.remove(name).await.inspect(|_| daemon.events.publish("volume", "destroy", name, []))
}

fn describe(volume: &Volume) -> Value {
    json!({
        "Name": volume.record.name,
        "Driver": "local",
        "Mountpoint": mountpoint(&volume.record.name),
        "CreatedAt": rfc3339(volume.created_unix_s),
        "Labels": volume.record.labels,
        "Scope": "local",
        "Options": null,
    })
}

/// It is no path, since the files are on the node.
pub fn mountpoint(name: &str) -> String {
    format!("dsec://volumes/{name}/_data")
}
