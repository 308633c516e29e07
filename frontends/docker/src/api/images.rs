//! Listing, pulling, tagging and removing images.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE;
use dsec_proto::message::{FindImage, Pull};
use dsec_sdk::ErrorKind;
use hyper::StatusCode;
use regex_lite::Regex;
use serde_json::{Value, json};

use super::system::ARCHITECTURE;
use super::{check_platform, filters, ok};
use crate::daemon::Daemon;
use crate::daemon::images::Image;
use crate::daemon::record::short;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::reference;
use crate::time::rfc3339;

pub async fn list(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let filters = filters(request, &["reference", "label", "dangling", "until"])?;
    let glob = |pattern: &String| {
        let parts: Vec<_> = reference::stored(pattern).split('*').map(regex_lite::escape).collect();
        let tag = if reference::has_tag(pattern) { "(:latest)?" } else { "([:@].*)?" };
        Regex::new(&format!("^{}{tag}$", parts.join("[^/]*"))).map_err(Failure::invalid)
    };
    let patterns = filters.values("reference").iter().map(glob).collect::<Result<Vec<_>>>()?;
    let mut images = daemon.images.all().await?;
    images.sort_by_key(|image| std::cmp::Reverse(image.info.created_unix_s));
    let summary = |image: &Image| {
        let (mut tags, labels) = (image.tags(), image.config().labels);
        let is_wanted = filters.flag("dangling").is_none_or(|it| it == tags.is_empty())
            && filters.selects(&labels, image.info.created_unix_s as f64);
        tags.retain(|tag| patterns.is_empty() || patterns.iter().any(|pattern| pattern.is_match(tag)));
        let (digests, tags): (Vec<_>, Vec<_>) = tags.into_iter().partition(|tag| tag.contains('@'));
        (is_wanted && (patterns.is_empty() || tags.len() + digests.len() > 0)).then(|| {
            json!({
                "Id": image.id,
                "ParentId": image.own_labels().get("parent").unwrap_or(&""),
                "RepoTags": tags,
                "RepoDigests": digests,
                "Created": image.info.created_unix_s,
                "Size": image.info.size_bytes,
                "SharedSize": -1,
                "Labels": labels,
                "Containers": -1,
            })
        })
    };
    Ok(ok(&images.iter().filter_map(summary).collect()))
}

pub async fn inspect(daemon: &Daemon, name: &str) -> Result<Reply> {
    let image = daemon.images.find_whole(name).await?;
    let (digests, tags): (Vec<_>, Vec<_>) = image.tags().into_iter().partition(|tag| tag.contains('@'));
    let own = |name| image.own_labels().get(name).copied().unwrap_or_default();
    Ok(ok(&json!({
        "Id": image.id,
        "RepoTags": tags,
        "RepoDigests": digests,
        "Parent": own("parent"),
        "Author": own("author"),
        "Comment": own("comment"),
        "Created": rfc3339(image.info.created_unix_s as f64),
        "Config": image.config(),
        "Os": "linux",
        "Architecture": ARCHITECTURE,
        "Size": image.info.size_bytes,
        "GraphDriver": { "Name": "dsec", "Data": {} },
        "RootFS": { "Type": "layers", "Layers": image.info.layers },
        "Metadata": { "LastTagTime": rfc3339(image.info.created_unix_s as f64) },
    })))
}

/// The reply waits for the pull, so that a failure is its status, which every client heeds.
pub async fn pull(daemon: &Daemon, request: &Request) -> Result<Reply> {
    check_platform(request)?;
    let wanted = reference::join(request.required("fromImage")?, request.text("tag"));
    if !reference::has_tag(&wanted) {
        return Err(Failure::refused("a pull of all tags", "name one"));
    }
    let (name, shown) = (reference::stored(&wanted), reference::shown(&wanted));
    let image =
        daemon.client.ask(FindImage { name: name.into(), pull: Pull::Always }).await.map_err(|error| {
            let note = if has_credentials(request) {
                " (the node pulls with its own credentials, and not with yours)"
            } else {
                ""
            };
            match error.kind() {
                ErrorKind::ImageNotFound => Failure::not_found(format!(
                    "pull access denied for {name}, repository does not exist: {error}{note}"
                )),
                _ => error.into(),
            }
        })?;
    daemon.events.publish("image", "pull", &shown, [("name".into(), name.into())]);
    let lines = [
        json!({ "status": format!("Pulling from {}", reference::without_tag(name)), "id": short(&Image::new(image).id) }),
        json!({ "status": format!("Status: Downloaded newer image for {shown}") }),
    ];
    Ok(progress(lines.into()))
}

pub fn progress(lines: Vec<Value>) -> Reply {
    http::stream("application/json", |sink| async move {
        for line in &lines {
            sink.send_json(line).await?;
        }
        Ok(())
    })
}

fn has_credentials(request: &Request) -> bool {
    let given = request.headers.get("x-registry-auth").and_then(|header| BASE64_URL_SAFE.decode(header).ok());
    given
        .and_then(|json| serde_json::from_slice::<Value>(&json).ok())
        .is_some_and(|auth| auth["username"].as_str().is_some_and(|it| !it.is_empty()))
}

pub async fn tag(daemon: &Daemon, name: &str, request: &Request) -> Result<Reply> {
    let (source, tag) =
        (daemon.images.find(name).await?, reference::join(request.required("repo")?, request.text("tag")));
    daemon.images.publish(&source.info, None, &[&tag]).await?;
    daemon.events.publish("image", "tag", &source.id, [("name".into(), reference::shown(&tag))]);
    Ok(http::empty(StatusCode::CREATED))
}

pub async fn remove(daemon: &Daemon, name: &str, request: &Request) -> Result<Reply> {
    let (image, is_forced) = (daemon.images.find_whole(name).await?, request.flag("force"));
    let is_named = reference::stored(&image.info.name) == reference::stored(name);
    let names = if is_named { vec![image.info.name.clone()] } else { image.names.clone() };
    let conflict =
        |why| Err(Failure::conflict(format!("conflict: unable to delete {name} (must be forced) - {why}")));
    if !is_named && image.tags().len() > 1 && !is_forced {
        return conflict("image is referenced in multiple repositories".into());
    }
    if let Some(user) = user_of(daemon, &image).filter(|_| names.len() == image.names.len() && !is_forced) {
        return conflict(format!("image is being used by container {}", short(&user)));
    }
    Ok(ok(&untag(daemon, &image, &names).await?.into()))
}

pub async fn prune(daemon: &Daemon, request: &Request) -> Result<Reply> {
    let (filters, mut removed, mut bytes) =
        (filters(request, &["dangling", "label", "label!", "until"])?, Vec::new(), 0);
    for image in daemon.images.all().await? {
        let is_wanted = image.tags().is_empty() || filters.flag("dangling") == Some(false);
        if is_wanted
            && filters.selects(&image.config().labels, image.info.created_unix_s as f64)
            && user_of(daemon, &image).is_none()
        {
            match untag(daemon, &image, &image.names).await {
                // It is another project's, and shared with this one.
                Err(failure) if failure.status.is_client_error() => continue,
                steps => removed.extend(steps?),
            }
            bytes += image.info.size_bytes;
        }
    }
    Ok(ok(&json!({ "ImagesDeleted": removed, "SpaceReclaimed": bytes })))
}

fn user_of(daemon: &Daemon, image: &Image) -> Option<String> {
    daemon
        .containers()
        .iter()
        .find(|container| container.record().image_id == image.id)
        .map(|container| container.id.clone())
}

async fn untag(daemon: &Daemon, image: &Image, names: &[String]) -> Result<Vec<Value>> {
    let mut steps = Vec::new();
    for name in names {
        daemon.client.remove_image(name).await?;
        steps.extend((!name.starts_with('_')).then(|| json!({ "Untagged": reference::shown(name) })));
    }
    let is_gone = names.len() == image.names.len();
    daemon.events.publish("image", if is_gone { "delete" } else { "untag" }, &image.id, []);
    steps.extend(is_gone.then(|| json!({ "Deleted": image.id })));
    Ok(steps)
}
