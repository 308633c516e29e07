//! S3's requests as blocking calls, which are repeated through the faults that pass.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_lite::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};

use super::BucketName;
use super::driver::Driver;
use crate::Error;
use crate::error::IoResultExt;

/// For how long a request is tried again. It outlasts the restart of a server.
const PATIENCE: Duration = Duration::from_mins(1);
/// Each pause is a random part of the time so far, within these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub type Reply<T> = object_store::Result<T>;

#[derive(Debug)]
pub struct Client {
    pub s3: AmazonS3,
    pub name: BucketName,
    /// Without one, credentials come from the host's role.
    pub has_key: bool,
    driver: Driver,
}

/// An object in a list.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Within its folder.
    pub name: String,
    pub size_bytes: u64,
    pub written: SystemTime,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub objects: Vec<Listed>,
    pub folders: Vec<String>,
}

impl Client {
    pub fn new(
        name: BucketName,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        crate::tls::choose_provider();
        let set =
            |builder: AmazonS3Builder, (name, value): (String, String)| match name.to_lowercase().parse() {
                Ok(key) if name.starts_with("AWS_") && !value.trim().is_empty() => {
                    builder.with_config(key, value.trim())
                }
                _ => builder,
            };
        // Only an endpoint that the user has written can be plain HTTP.
        let builder = variables.into_iter().fold(AmazonS3Builder::new().with_allow_http(true), set);
        let has_key = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
        let place = PathBuf::from(name.to_string());
        for key in [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint] {
            let is_url = |text: &String| text.starts_with("http://") || text.starts_with("https://");
            if let Some(endpoint) = builder.get_config_value(&key).filter(|endpoint| !is_url(endpoint)) {
                let why =
                    format!("AWS_ENDPOINT_URL is {endpoint:?}, and must start with https:// or http://");
                return Err(io::Error::other(why)).during("use", &place);
            }
        }
        // The library would repeat only some faults, and would send a mark twice. See `layers`.
        let builder = builder.with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let builder = builder.with_bucket_name(&name.bucket).with_disable_bulk_delete(true);
        let s3 = builder.build().map_err(io::Error::other).during("use", &place)?;
        Ok(Self { s3, name, has_key, driver: Driver::start().during("start a thread for", &place)? })
    }

    pub fn locate(&self, key: &str) -> PathBuf {
        format!("{}/{key}", self.name).trim_end_matches('/').into()
    }

    pub fn path(&self, key: &str) -> Reply<Path> {
        Ok(Path::parse(format!("{}{key}", self.name.prefix))?)
    }

    /// Makes `request` until it succeeds, is refused, or time runs out. A try that failed may have had its effect.
    pub fn repeat<T>(
        &self,
        action: &'static str,
        key: &str,
        request: impl AsyncFn() -> Reply<T>,
    ) -> Result<T, Error> {
        self.repeat_for(PATIENCE, request)
            .map_err(|error| io::Error::other(describe(&error)))
            .during(action, &self.locate(key))
    }

    pub fn repeat_for<T>(&self, patience: Duration, request: impl AsyncFn() -> Reply<T>) -> Reply<T> {
        let start = Instant::now();
        loop {
            match self.driver.block_on(request()) {
                // A conflict is between two conditional writes that overlap.
                Err(
                    error @ (object_store::Error::Generic { .. } | object_store::Error::AlreadyExists { .. }),
                ) if start.elapsed() < patience && !is_bucket_missing(&error) => {
                    tracing::debug!(error = describe(&error), "a request to the bucket failed");
                }
                outcome => return outcome,
            }
            std::thread::sleep(
                start.elapsed().min(LONGEST_PAUSE).mul_f64(fastrand::f64()).max(SHORTEST_PAUSE),
            );
        }
    }

    /// The first `max_bytes` of an object, and its version.
    pub fn get(&self, key: &str, max_bytes: u64) -> Result<Option<(Vec<u8>, UpdateVersion)>, Error> {
        let max_bytes = usize::try_from(max_bytes).unwrap_or(usize::MAX);
        self.repeat("read", key, async || {
            let Some(object) = if_found(self.s3.get(&self.path(key)?).await)? else { return Ok(None) };
            let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: None };
            let (mut bytes, mut body) = (Vec::new(), object.into_stream());
            while bytes.len() <= max_bytes
                && let Some(piece) = body.try_next().await?
            {
                bytes.extend_from_slice(&piece);
            }
            bytes.truncate(max_bytes);
            Ok(Some((bytes, version)))
        })
    }

    pub fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>, Error> {
        self.repeat("read", key, async || if_found(self.s3.get_range(&self.path(key)?, range.clone()).await))
    }

    pub fn size_bytes(&self, key: &str) -> Result<Option<u64>, Error> {
        self.repeat("inspect", key, async || {
            Ok(if_found(self.s3.head(&self.path(key)?).await)?.map(|it| it.size))
        })
    }

    /// Says whether the condition held at the last try.
    pub fn put(&self, key: &str, content: Bytes, mode: PutMode) -> Result<bool, Error> {
        self.repeat("write", key, async || self.put_once(key, content.clone(), mode.clone()).await)
    }

    pub async fn put_once(&self, key: &str, content: Bytes, mode: PutMode) -> Reply<bool> {
        let is_create = mode == PutMode::Create;
        match self.s3.put_opts(&self.path(key)?, content.into(), mode.into()).await {
            Err(object_store::Error::Precondition { .. }) => Ok(false),
            // Unless the library has wrapped a failed condition in it, this is a conflict.
            Err(object_store::Error::AlreadyExists { source, .. })
                if is_create && source.is::<object_store::Error>() =>
            {
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }

    pub fn delete(&self, key: &str) -> Result<(), Error> {
        self.repeat("delete", key, async || if_found(self.s3.delete(&self.path(key)?).await).map(drop))
    }

    /// What is directly in `folder` and has a name that begins with `start`.
    pub fn list(&self, folder: &str, start: &str) -> Result<Listing, Error> {
        let (prefix, mut listing, mut page_token) =
            (format!("{}{folder}/{start}", self.name.prefix), Listing::default(), None);
        let name = |path: &Path| path.filename().unwrap_or_default().to_owned();
        loop {
            let options =
                PaginatedListOptions { delimiter: Some("/".into()), page_token, ..Default::default() };
            let page = self.repeat("list", folder, async || {
                self.s3.list_paginated(Some(&prefix), options.clone()).await
            })?;
            listing.folders.extend(page.result.common_prefixes.iter().map(name));
            // Tools that show a bucket as folders add an empty object for the folder itself.
            let inside =
                page.result.objects.iter().filter(|object| object.location.as_ref().starts_with(&prefix));
            listing.objects.extend(inside.map(|object| Listed {
                name: name(&object.location),
                size_bytes: object.size,
                written: object.last_modified.into(),
            }));
            // Some servers end with an empty one.
            page_token = page.page_token.filter(|token| !token.is_empty());
            if page_token.is_none() {
                return Ok(listing);
            }
        }
    }
}

pub fn if_found<T>(reply: Reply<T>) -> Reply<Option<T>> {
    match reply {
        Err(error @ object_store::Error::NotFound { .. }) if !is_bucket_missing(&error) => Ok(None),
        other => other.map(Some),
    }
}

pub fn is_bucket_missing(error: &object_store::Error) -> bool {
    element(&error.to_string(), "Code") == Some("NoSuchBucket")
}

/// Clients see this. So it leaves out the rest of the server's answer, which can quote a session's token.
pub fn describe(error: &object_store::Error) -> String {
    let text = error.to_string();
    if let Some(code) = element(&text, "Code") {
        return format!("the server answered {code}: {}", element(&text, "Message").unwrap_or_default());
    }
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    match causes.last().map(ToString::to_string) {
        Some(first_cause) if !text.contains(&first_cause) => format!("{text}: {first_cause}"),
        _ => text,
    }
}

/// The library gives the XML of a failure only as part of its message.
fn element<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}
