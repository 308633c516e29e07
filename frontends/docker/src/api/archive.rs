//! `docker cp` and `docker export`.

use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsec_proto::Call;
use dsec_proto::message::{Chunk, Done, Download, FileInfo, StatFile, Upload};
use dsec_sdk::Client;
use hyper::header::HeaderValue;
use hyper::{Method, StatusCode};
use serde_json::json;

use crate::daemon::Daemon;
use crate::daemon::container::Container;
use crate::daemon::record::ROOT;
use crate::failure::{Failure, Result};
use crate::http::{self, Reply, Request, Sink};
use crate::time::rfc3339;

const TAR: &str = "application/x-tar";

/// Some writers leave it out, and Docker does not mind.
const END_OF_TAR: [u8; 1024] = [0; 1024];

pub async fn get(daemon: &Daemon, container: Rc<Container>, request: &Request) -> Result<Reply> {
    let path = absolute(request.required("path")?);
    let stat = StatFile {
        sandbox: container.sandbox.id().into(),
        path: path.clone(),
        user: Some(ROOT.into()),
        depth: 0,
    };
    let found = container
        .with_files(async { daemon.client.stat(stat).await.map_err(|error| about(&container, &path, error)) })
        .await?;
    // A final `/.` asks for what is in a folder, and not for the folder.
    let name = Path::new(&path)
        .file_name()
        .filter(|_| !path.ends_with("/."))
        .map_or(".".into(), |name| name.to_string_lossy());
    let header = BASE64_STANDARD
        .encode(describe(&name, found.first().ok_or_else(|| Failure::internal("a file has no info"))?));
    let mut reply = match request.method {
        Method::HEAD => http::empty(StatusCode::OK),
        _ => download(daemon.client.clone(), container, path.clone(), name.into()),
    };
    reply
        .headers_mut()
        .insert("x-docker-container-path-stat", HeaderValue::try_from(header).map_err(Failure::internal)?);
    Ok(reply)
}

pub fn export(daemon: &Daemon, container: Rc<Container>) -> Result<Reply> {
    container.check_present().map(|()| download(daemon.client.clone(), container, "/".into(), ".".into()))
}

pub async fn put(daemon: &Daemon, container: &Container, mut request: Request) -> Result<Reply> {
    let (path, spool) = (absolute(request.required("path")?), request.spool().await?);
    if is_empty_tar(spool.path())? {
        return container.check_present().map(|()| http::empty(StatusCode::OK));
    }
    let owner = Some(container.record().config.user.clone())
        .filter(|user| request.flag("copyUIDGID") && !user.is_empty());
    let (sandbox, user) = (container.sandbox.id().into(), Some(ROOT.into()));
    let upload = Upload { sandbox, path: path.clone(), user, extracts: true, owner, ..Upload::default() };
    let write = move |out: &mut dyn io::Write| {
        let tar = dsec_sdk::wire::open_tar(spool.path())?
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is no tar"))?;
        let length = io::copy(&mut tar.take(dsec_archive::MAX_BYTES), out)?;
        if length % 512 == 0 { out.write_all(&END_OF_TAR) } else { Ok(()) }
    };
    let send = async {
        let sent =
            dsec_sdk::wire::send::<Done>(&daemon.client.call(upload).await?, "the archive", write).await;
        sent.map_err(|fault| about(container, &path, fault.into()))
    };
    container.with_files(send).await?;
    Ok(http::empty(StatusCode::OK))
}

pub async fn open_download(client: &Client, sandbox: &str, path: String, name: String) -> Result<Call> {
    Ok(client
        .call(Download {
            sandbox: sandbox.into(),
            path,
            user: Some(ROOT.into()),
            keep_all: true,
            name: Some(name),
        })
        .await?)
}

fn download(client: Client, container: Rc<Container>, path: String, name: String) -> Reply {
    let pass = async |call: Call, sink: Sink| {
        while let Some(Chunk { data, .. }) = call.next_item().await? {
            sink.send(data).await?;
        }
        Ok(())
    };
    http::stream(TAR, |sink| async move {
        // As a task, so that a paused container is paused again even if the client leaves.
        let copy = async move {
            container
                .with_files(async {
                    pass(open_download(&client, container.sandbox.id(), path, name).await?, sink).await
                })
                .await
        };
        tokio::task::spawn_local(copy).await.map_err(Failure::internal)?
    })
}

/// Writers pad one to a whole record, which is at most this long.
fn is_empty_tar(path: &Path) -> io::Result<bool> {
    const RECORD_BYTES: u64 = 10_240;
    Ok(path.metadata()?.len() <= RECORD_BYTES && std::fs::read(path)?.iter().all(|byte| *byte == 0))
}

/// Docker's paths start at the root, and not at the working directory.
fn absolute(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

fn about(container: &Container, path: &str, error: dsec_sdk::Error) -> Failure {
    match error.errno() {
        Some(libc::ENOENT) => {
            Failure::not_found(format!("Could not find the file {path} in container {}", container.name()))
        }
        _ => error.into(),
    }
}

fn describe(name: &str, file: &FileInfo) -> String {
    /// Go's `fs.FileMode` has bits of its own for these.
    const KINDS: [(u32, u32); 6] = [
        (libc::S_IFDIR, 1 << 31),
        (libc::S_IFLNK, 1 << 27),
        (libc::S_IFBLK, 1 << 26),
        (libc::S_IFCHR, 1 << 26 | 1 << 21),
        (libc::S_IFIFO, 1 << 25),
        (libc::S_IFSOCK, 1 << 24),
    ];
    const FLAGS: [(u32, u32); 3] =
        [(libc::S_ISUID, 1 << 23), (libc::S_ISGID, 1 << 22), (libc::S_ISVTX, 1 << 20)];
    let kind = KINDS.iter().filter(|(kind, _)| file.mode & libc::S_IFMT == *kind);
    let mode = kind
        .chain(FLAGS.iter().filter(|(flag, _)| file.mode & flag != 0))
        .fold(file.mode & 0o777, |mode, (_, bit)| mode | bit);
    let (mtime, target) =
        (rfc3339(file.modified_unix_ns as f64 / 1e9), file.link_target.as_deref().unwrap_or_default());
    json!({ "name": name, "size": file.size_bytes, "mode": mode, "mtime": mtime, "linkTarget": target })
        .to_string()
}
