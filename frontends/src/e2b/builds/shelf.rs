//! Files that builds keep in the store. Each is an image with that one file, written and read through a sandbox that
//! runs nothing. A packed image is its project's alone, and `dsec image gc --build-cache` removes these.

use dsec_proto::limits::{MAX_READ_FILE_BYTES, MAX_SECONDS};
use dsec_proto::message::{Create, FindImage, ImageInfo, Pull, WriteFile};
use dsec_sdk::{BUILD_CACHE_PREFIX, Client, ErrorKind, Sandbox};
use hyper::StatusCode;
use hyper::body::Bytes;

use super::lease::Lease;
use crate::e2b::error::{Error, Result};
use crate::e2b::input::Input;
use crate::e2b::transfer::{self, Reader, Source};

pub const PATH: &str = "/content";

const MAX_HASH_BYTES: usize = 128;

/// The name for the tar that a step copies. Its client chooses the hash.
pub fn files(hash: &str) -> Result<String> {
    if !(1..=MAX_HASH_BYTES).contains(&hash.len()) || !hash.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::invalid(format!("a hash of files is up to {MAX_HASH_BYTES} letters and digits")));
    }
    Ok(format!("{BUILD_CACHE_PREFIX}e2b-files-{hash}"))
}

/// The name for the record of a build that has ended.
pub fn record(build_id: &str) -> String {
    format!("{BUILD_CACHE_PREFIX}e2b-record-{build_id}")
}

/// Of an image, or else empty. It counts for little against a quota.
pub fn holder(image: Option<&str>) -> Create {
    Create {
        image: image.unwrap_or("scratch").into(),
        memory_limit_mb: Some(128),
        cpu_cores_limit: Some(1.0),
        ttl_running_stop_s: Some(MAX_SECONDS),
        ..Create::default()
    }
}

pub async fn has(client: &Client, name: &str) -> Result<bool> {
    match client.ask::<ImageInfo>(FindImage { name: name.into(), pull: Pull::Never }).await {
        Err(error) if error.kind() == ErrorKind::ImageNotFound => Ok(false),
        found => Ok(found.map(|_| true)?),
    }
}

pub async fn put(client: &Client, name: String, input: Input) -> Result<()> {
    let holder = Lease::create(client, holder(None)).await?;
    let request = WriteFile { sandbox: holder.id().into(), path: PATH.into(), ..WriteFile::default() };
    transfer::write(client, request, &mut Limited { input, room_bytes: MAX_READ_FILE_BYTES }).await?;
    keep(&holder, &name).await
}

pub async fn keep(holder: &Sandbox, name: &str) -> Result<()> {
    Ok(holder.pack_diff(name, Some(&[PATH])).await.map(drop)?)
}

/// The file can be read for as long as the lease is held.
pub async fn open(client: &Client, name: &str) -> Result<Option<(Lease, Reader)>> {
    if !has(client, name).await? {
        return Ok(None);
    }
    let holder = Lease::create(client, holder(Some(name))).await?;
    let reader = Reader::open(client, holder.id(), PATH).await?;
    Ok(Some((holder, reader)))
}

/// What is larger could not be read back.
struct Limited {
    input: Input,
    room_bytes: usize,
}

impl Source for Limited {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let piece = self.input.next().await?;
        self.room_bytes =
            self.room_bytes.checked_sub(piece.as_ref().map_or(0, Bytes::len)).ok_or_else(|| {
                Error::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    format!("the files are over {MAX_READ_FILE_BYTES} bytes"),
                )
            })?;
        Ok(piece)
    }
}
