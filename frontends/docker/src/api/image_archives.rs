//! `docker import`, `docker load` and `docker save`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use dsec_proto::message::{ImageInfo, ImportImage};
use dsec_sdk::wire::{TemporaryName, open_tar, receive, send};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;

use super::images::progress;
use super::system::ARCHITECTURE;
use super::{archive, build, check_platform};
use crate::daemon::Daemon;
use crate::daemon::images::{Image, open_image};
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request};
use crate::spec::reference;
use crate::time::rfc3339;

const MAX_MANIFEST_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    repo_tags: Option<Vec<String>>,
}

pub async fn import(daemon: &Daemon, mut request: Request) -> Result<Reply> {
    check_platform(&request)?;
    if request.text("fromSrc") != Some("-") {
        return Err(Failure::refused("an import from a URL", "send the tar itself"));
    }
    let (spool, mut temporary) = (Arc::new(request.spool().await?), TemporaryName::new(&daemon.client));
    let imported = upload(daemon, temporary.to_string(), spool).await?;
    let image =
        build::publish_changed(daemon, &imported, &request, &[("comment", request.text("message"))]).await?;
    temporary.remove().await?;
    Ok(progress(vec![json!({ "status": image.id })]))
}

/// As under Docker, a failure is a line of the reply.
pub async fn load(daemon: &Daemon, mut request: Request) -> Result<Reply> {
    let (spool, mut lines) = (Arc::new(request.spool().await?), Vec::new());
    let load_all = async {
        let file = spool.clone();
        let manifest = spawn_blocking(move || read_manifest(file.path())).await.map_err(Failure::internal)?;
        for Saved { repo_tags } in
            manifest.map_err(|error| Failure::invalid(format!("cannot read the archive: {error}")))?
        {
            let (tags, temporary) = (repo_tags.unwrap_or_default(), TemporaryName::new(&daemon.client));
            // Of several, the node picks the one that has this name.
            let name =
                tags.first().map_or_else(|| temporary.to_string(), |tag| reference::stored(tag).into());
            let loaded = upload(daemon, name, spool.clone()).await?;
            let image = daemon
                .images
                .publish(&loaded, None, &tags.iter().map(String::as_str).collect::<Vec<_>>())
                .await?;
            lines.extend(tags.iter().map(|tag| format!("Loaded image: {}\n", reference::shown(tag))));
            lines.extend(tags.is_empty().then(|| format!("Loaded image ID: {}\n", image.id)));
        }
        Ok::<_, Failure>(())
    };
    let failure = match load_all.await {
        Err(failure) if failure.status.is_server_error() => return Err(failure),
        outcome => outcome.err().map(|failure| build::error_line(&failure.message, None)),
    };
    Ok(progress(lines.into_iter().map(|line| json!({ "stream": line })).chain(failure).collect()))
}

/// Each image is written as one layer, since a store keeps no tars.
pub async fn save(daemon: &Rc<Daemon>, names: Vec<&str>) -> Result<Reply> {
    let mut images = Vec::new();
    for name in names {
        let image = daemon.images.find(name).await?;
        images.push((
            image.tags().into_iter().filter(|_| reference::id_prefix(name).is_none()).collect::<Vec<_>>(),
            image,
        ));
    }
    let daemon = daemon.clone();
    Ok(http::stream("application/x-tar", |sink| async move {
        let mut layers = Vec::new();
        for (tags, image) in images {
            layers.push((flatten(&daemon, &image).await?, tags, image));
        }
        let mut file = tokio::fs::File::from_std(
            spawn_blocking(|| write_archive(layers)).await.map_err(Failure::internal)??,
        );
        loop {
            let mut piece = Vec::with_capacity(dsec_proto::limits::CHUNK_BYTES);
            if file.read_buf(&mut piece).await? == 0 {
                return Ok(());
            }
            sink.send(piece).await?;
        }
    }))
}

async fn upload(daemon: &Daemon, name: String, spool: Arc<NamedTempFile>) -> Result<ImageInfo> {
    let call = daemon.client.call(ImportImage { name, ..ImportImage::default() }).await?;
    let write = move |out: &mut dyn io::Write| io::copy(&mut tar_in(spool.path())?, out).map(drop);
    send(&call, "the archive", write).await.map_err(|fault| match fault.code {
        dsec_proto::Code::BadImage => Failure::invalid(fault),
        _ => fault.into(),
    })
}

fn tar_in(path: &Path) -> io::Result<impl Read> {
    open_tar(path)?.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is no tar"))
}

/// An OCI layout has none, and stands for one image.
fn read_manifest(path: &Path) -> io::Result<Vec<Saved>> {
    let (mut manifest, mut is_layout) = (None, false);
    dsec_archive::for_each_entry(tar_in(path)?, |path, entry| {
        match path.strip_prefix(".").unwrap_or(path).to_str() {
            Some("manifest.json") => {
                manifest = Some(serde_json::from_reader(entry.take(MAX_MANIFEST_BYTES))?)
            }
            name => is_layout |= name == Some("oci-layout"),
        }
        Ok(())
    })?;
    manifest
        .or_else(|| is_layout.then(|| vec![Saved::default()]))
        .ok_or_else(|| io::Error::other("it has no manifest.json"))
}

async fn flatten(daemon: &Daemon, image: &Image) -> Result<File> {
    let (sandbox, file) =
        (open_image(&daemon.client, &image.info.name, Vec::new()).await?, tempfile::tempfile()?);
    let (call, mut copy) =
        (archive::open_download(&daemon.client, &sandbox, "/".into(), ".".into()).await?, file.try_clone()?);
    let received = receive(&call, "a temporary file", move |mut tar| {
        io::copy(&mut tar, &mut copy).and_then(|_| copy.rewind())
    })
    .await;
    daemon.client.sandbox(sandbox).stop().await?;
    Ok(received.map(|()| file)?)
}

fn write_archive(images: Vec<(File, Vec<String>, Image)>) -> io::Result<File> {
    let (mut tar, mut manifest) = (tar::Builder::new(tempfile::tempfile()?), Vec::new());
    let mut append = |name: &str, length: u64, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_size(length);
        header.set_mode(0o644);
        [tar::Header::set_uid, tar::Header::set_gid, tar::Header::set_mtime]
            .iter()
            .for_each(|set| set(&mut header, 0));
        tar.append_data(&mut header, name, content)
    };
    for (mut layer, tags, image) in images {
        let digest = digest_of(&mut layer)?;
        let config = json!({
            "architecture": ARCHITECTURE,
            "os": "linux",
            "created": rfc3339(image.info.created_unix_s as f64),
            "config": image.config(),
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{digest}")] },
        })
        .to_string();
        let names = [format!("{}.json", hex::encode(Sha256::digest(&config))), format!("{digest}.tar")];
        append(&names[0], config.len() as u64, &mut config.as_bytes())?;
        append(&names[1], layer.metadata()?.len(), &mut layer)?;
        manifest.push(json!({ "Config": names[0], "RepoTags": tags, "Layers": [names[1]] }));
    }
    let manifest = json!(manifest).to_string();
    append("manifest.json", manifest.len() as u64, &mut manifest.as_bytes())?;
    let mut file = tar.into_inner()?;
    file.rewind().map(|()| file)
}

fn digest_of(file: &mut File) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    file.rewind().map(|()| hex::encode(hasher.finalize()))
}
