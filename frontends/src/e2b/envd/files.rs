//! `GET` and `POST /files`. No file is held whole.

use std::collections::BTreeMap;
use std::io::Write;
use std::mem;

use dsec_proto::limits::within;
use dsec_proto::message::{Pair, WriteFile};
use flate2::Compression;
use flate2::write::GzEncoder;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::entry::{METADATA_PREFIX, name_of};
use super::multipart::{Multipart, Piece};
use super::target::Target;
use crate::e2b::error::{Error, Result};
use crate::e2b::input::{Input, header, media_type};
use crate::e2b::json;
use crate::e2b::transfer::{self, ROOT, Reader, Source};
use crate::http::body::Body;
use crate::http::memory::Budgets;
use crate::http::reply::{self, Reply};

const OCTET_STREAM: &str = "application/octet-stream";

/// In one request.
const MAX_FILES: usize = 4096;

/// Of one file, as in envd.
const MAX_METADATA_BYTES: usize = 4096;

type Metadata = BTreeMap<String, String>;

pub async fn read(target: &Target, headers: &HeaderMap, path: Option<String>) -> Result<Reply> {
    let path = target.resolve(&path.unwrap_or_default()).await?;
    let mut file = Reader::open(&target.instance.client, target.instance.id(), &path).await?;
    // HTTP libraries offer a list of codings unasked, and one thread would compress for all of them.
    let wants_gzip = header(headers, "accept-encoding") == Some("gzip");
    let body = Body::stream(|sink| async move {
        let mut gzip = wants_gzip.then(|| GzEncoder::new(Vec::new(), Compression::fast()));
        while let Some(mut piece) = file.next().await? {
            if let Some(gzip) = &mut gzip {
                gzip.write_all(&piece)?;
                piece = mem::take(gzip.get_mut()).into();
            }
            sink.send(piece).await;
        }
        if let Some(gzip) = gzip {
            sink.send(gzip.finish()?).await;
        }
        Ok(())
    });
    let mut reply = reply::of_type(OCTET_STREAM, StatusCode::OK, body);
    // A browser must not run a sandbox's file as a page of this server.
    reply.headers_mut().insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
    reply.headers_mut().extend(wants_gzip.then_some((CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
    Ok(reply)
}

pub async fn write(
    budgets: &Budgets,
    target: &Target,
    headers: &HeaderMap,
    path: Option<String>,
    body: Incoming,
) -> Result<Reply> {
    let (metadata, mut input) = (metadata(headers)?, Input::new(body).decoded(headers)?);
    let written = match (media_type(headers).as_str(), path) {
        (OCTET_STREAM, Some(path)) => vec![write_one(target, &path, &metadata, &mut input).await?],
        (OCTET_STREAM, None) => return Err(Error::invalid("`path` is missing")),
        ("multipart/form-data", path) => {
            let parts = Multipart::new(header(headers, "content-type").unwrap_or_default())
                .map_err(Error::invalid)?;
            write_parts(target, path, &metadata, Form { input, parts }).await?
        }
        _ => {
            return Err(Error::unsupported(
                "Content-Type",
                "send multipart/form-data or application/octet-stream",
            ));
        }
    };
    json::reply(budgets, StatusCode::OK, &written)
}

async fn write_parts(
    target: &Target,
    path: Option<String>,
    metadata: &Metadata,
    mut form: Form,
) -> Result<Vec<Value>> {
    let mut written = Vec::new();
    while let Piece::Part { name, file_name } = form.next_piece().await? {
        if name.as_deref() != Some("file") {
            return Err(Error::unsupported(&name.unwrap_or_default(), "each part must have the name 'file'"));
        }
        within("the number of files", written.len() + 1, 1..=if path.is_some() { 1 } else { MAX_FILES })?;
        let path = path.clone().or(file_name).ok_or_else(|| Error::invalid("a part has no file name"))?;
        written.push(write_one(target, &path, metadata, &mut form).await?);
    }
    // A connection with bytes unread cannot be used again, and gzip's checksum comes last.
    while form.input.next().await?.is_some() {}
    Ok(written)
}

async fn write_one(
    target: &Target,
    path: &str,
    metadata: &Metadata,
    content: &mut impl Source,
) -> Result<Value> {
    let path = target.resolve(path).await?;
    let request = WriteFile {
        sandbox: target.id(),
        path: path.clone(),
        user: Some(ROOT.into()),
        mode: None,
        owner: Some(target.user.spec.clone()),
        xattrs: Some(
            metadata.iter().map(|(key, value)| Pair::new(format!("{METADATA_PREFIX}{key}"), value)).collect(),
        ),
    };
    transfer::write(&target.instance.client, request, content).await?;
    let mut entry = json!({ "name": name_of(&path), "path": path, "type": "file" });
    if !metadata.is_empty() {
        entry["metadata"] = json!(metadata);
    }
    Ok(entry)
}

fn metadata(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            let value =
                value.to_str().map_err(|_| Error::invalid(format!("the header {name} is not ASCII")))?;
            metadata.entry(key.into()).or_insert_with(|| value.into());
        }
    }
    let bytes = metadata.iter().map(|(key, value)| METADATA_PREFIX.len() + key.len() + value.len()).sum();
    within("the size of a file's metadata in bytes", bytes, 0..=MAX_METADATA_BYTES)?;
    Ok(metadata)
}

struct Form {
    input: Input,
    parts: Multipart,
}

impl Form {
    async fn next_piece(&mut self) -> Result<Piece> {
        loop {
            if let Some(piece) = self.parts.next_piece().map_err(Error::invalid)? {
                return Ok(piece);
            }
            let more = self.input.next().await?;
            self.parts.feed(&more.ok_or_else(|| Error::invalid("the body ends before its last boundary"))?);
        }
    }
}

/// Gives the part that has begun.
impl Source for Form {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        Ok(if let Piece::Data(data) = self.next_piece().await? { Some(data.into()) } else { None })
    }
}
