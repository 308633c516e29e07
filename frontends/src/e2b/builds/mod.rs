//! Builds of templates. A client requests one, uploads its files, starts it, and asks for its status until it ends.
//!
//! ```text
//! request ──▶ waiting ──start──▶ building ──▶ ready, or error
//! ```
//!
//! The server that is told to start a build runs it. Any server can answer the other calls.

mod builder;
mod lease;
mod log;
mod record;
mod run;
mod shelf;
mod steps;

use dsec_proto::limits::within;
use hyper::body::Incoming;
use hyper::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::context::{Caller, Context};
use super::error::{Error, Result};
use super::grant::Purpose;
use super::input::{Input, header};
use super::json;
use super::query::Query;
use super::template::{DEFAULT_TAG, MAX_TAGS, Reference};
use crate::http::access::authority;
use crate::http::reply::Reply;
use lease::Lease;
use record::{Build, Level, Record, Status};
use steps::Recipe;

/// That one server runs at a time.
const MAX_BUILDS: usize = 64;
static BUILDS: Semaphore = Semaphore::const_new(MAX_BUILDS);

/// For a client to upload a build's files.
const UPLOAD_TIME_S: u32 = 3600;

const MAX_LOG_ENTRIES_AT_ONCE: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u16>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

pub async fn request(caller: &Caller<'_>, asked: NewBuild) -> Result<Reply> {
    let NewBuild { name, tags, cpu_count, memory_mb } = asked;
    let (reference, given) = (Reference::parse(&name)?, tags.unwrap_or_default());
    within("the number of tags", given.len(), 0..=MAX_TAGS)?;
    let mut tags = Vec::new();
    for tag in reference.tag.into_iter().chain(given.iter().map(String::as_str)) {
        let tagged = reference.tagged(tag)?;
        tagged.look_up(&caller.client).await?;
        tags.extend(tagged.tag.map(str::to_owned));
    }
    if tags.is_empty() {
        reference.look_up(&caller.client).await?;
        tags.push(DEFAULT_TAG.into());
    }
    let name = reference.name;
    let record =
        Record { template: name.into(), tags: tags.clone(), cpu_count, memory_mb, ..Record::default() };
    let id = Build::open(&caller.client, &record, UPLOAD_TIME_S).await?.id();
    let answer = json!({ "templateID": name, "buildID": id, "names": [name], "aliases": [name], "tags": tags, "public": false });
    json::reply(caller.context.budgets, StatusCode::ACCEPTED, &answer)
}

pub async fn upload_link(caller: &Caller<'_>, headers: &HeaderMap, hash: &str) -> Result<Reply> {
    let is_present = shelf::has(&caller.client, &shelf::files(hash)?).await?;
    let until_unix_s = json::now().as_secs() + u64::from(UPLOAD_TIME_S);
    let grant = caller.grant(Purpose::Upload { hash, until_unix_s });
    let host = authority(headers).ok_or_else(|| Error::invalid("the header Host is missing"))?;
    let scheme = if header(headers, "x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let url = format!("{scheme}://{host}/templates/files/{hash}?until={until_unix_s}&grant={grant}");
    json::reply(caller.context.budgets, StatusCode::CREATED, &json!({ "present": is_present, "url": url }))
}

pub async fn upload(
    context: Context<'_>,
    headers: &HeaderMap,
    hash: &str,
    mut query: Query,
    body: Incoming,
) -> Result<Reply> {
    let until_unix_s = query.take("until")?.unwrap_or(0);
    let grant: String = query.take("grant")?.unwrap_or_default();
    query.finish()?;
    let caller = context.admit_grant(headers, Purpose::Upload { hash, until_unix_s }, &grant).await?;
    if until_unix_s < json::now().as_secs() {
        return Err(Error::new(StatusCode::UNAUTHORIZED, "the URL has expired"));
    }
    shelf::put(&caller.client, shelf::files(hash)?, Input::new(body).sniffed().await?).await?;
    Ok(Reply::default())
}

pub async fn start(caller: &Caller<'_>, template: &str, id: &str, recipe: Recipe) -> Result<Reply> {
    let busy =
        |_| Error::new(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_BUILDS} builds are under way already"));
    let build = Build::with_id(&caller.client, id)?;
    let mut record = build.read(template).await?;
    if record.status != Status::Waiting {
        return Err(Error::invalid("the build has been started already, or has expired"));
    }
    // From here on a refusal ends the build, since the SDKs would request a new one.
    let lease = Lease::of(build.holder.clone());
    let (plan, permit) = (recipe.check()?, BUILDS.try_acquire().map_err(busy)?);
    record.status = Status::Building;
    build.write(&record).await?;
    let upstream = caller.upstream.clone();
    tokio::spawn(async move {
        run::to_its_end(&upstream, build, record, plan).await;
        drop((lease, permit));
    });
    json::reply(caller.context.budgets, StatusCode::ACCEPTED, &json!({}))
}

pub async fn status(caller: &Caller<'_>, template: &str, id: &str, mut query: Query) -> Result<Reply> {
    let (offset, limit) = (query.take("logsOffset")?.unwrap_or(0), query.take("limit")?);
    let limit = within("limit", limit.unwrap_or(MAX_LOG_ENTRIES_AT_ONCE), 0..=MAX_LOG_ENTRIES_AT_ONCE)?;
    let least = query.take("level")?.unwrap_or(Level::Debug);
    query.finish()?;
    let Record { status, log, reason, .. } = Build::with_id(&caller.client, id)?.read(template).await?;
    let entries: Vec<_> = log.iter().filter(|entry| entry.level >= least).skip(offset).take(limit).collect();
    let mut answer =
        json!({ "templateID": template, "buildID": id, "status": status, "logEntries": entries });
    answer["logs"] = entries.iter().map(|entry| entry.message.as_str()).collect::<Value>();
    if let Some(reason) = reason {
        answer["reason"] = json!(reason);
    }
    json::reply(caller.context.budgets, StatusCode::OK, &answer)
}
