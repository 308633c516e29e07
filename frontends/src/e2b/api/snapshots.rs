//! Templates that are made of a sandbox's files.

use dsec_proto::message::{ImageInfo, PackDiff, TagImage};
use dsec_sdk::wire::random_key;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::page::Page;
use crate::e2b::context::Caller;
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::Instance;
use crate::e2b::json;
use crate::e2b::query::Query;
use crate::e2b::template::{DEFAULT_TAG, Reference, Template};
use crate::http::reply::Reply;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

pub async fn take(caller: &Caller<'_>, id: &str, asked: NewSnapshot) -> Result<Reply> {
    if asked.memory == Some(true) {
        return Err(Error::unsupported("memory", "a snapshot has only files"));
    }
    let Instance { client, .. } =
        Instance::find(&caller.client, id).await?.require_running(StatusCode::CONFLICT)?;
    let name = asked.name.map_or_else(|| random_key().map(|key| format!("snapshot-{key}")), Ok)?;
    let name = Reference::parse(&name)?.image();
    // Only the node knows the sandbox's variables, so the label is added to the image that it makes.
    let pack = PackDiff { sandbox: id.into(), name: name.clone(), ..PackDiff::default() };
    let mut snapshot = Template::from(client.ask::<ImageInfo>(pack).await?);
    (snapshot.settings.snapshot_of, snapshot.settings.build_id) = (Some(id.into()), None);
    client
        .ask::<ImageInfo>(TagImage { source: name.clone(), name, config: Some(snapshot.labelled_config()) })
        .await?;
    json::reply(caller.context.budgets, StatusCode::CREATED, &describe(&snapshot))
}

pub async fn list(caller: &Caller<'_>, mut query: Query) -> Result<Reply> {
    let (sandbox, name) = (query.take::<String>("sandboxID")?, query.take::<String>("name")?);
    let (wanted, page) = (name.as_deref().map(Reference::parse).transpose()?, Page::of(&mut query)?);
    query.finish()?;
    let mut snapshots = Template::all(&caller.client).await?;
    snapshots.retain(|it| {
        let origin = it.settings.snapshot_of.as_ref();
        origin.is_some_and(|origin| sandbox.as_ref().is_none_or(|sandbox| sandbox == origin))
            && wanted.is_none_or(|wanted| it.is_among(wanted))
    });
    page.reply(caller.context.budgets, &snapshots, |it| (it.image.created_unix_s, &it.image.name), describe)
}

fn describe(snapshot: &Template) -> Value {
    let Reference { name, tag } = snapshot.reference();
    let id = format!("{name}:{}", tag.unwrap_or(DEFAULT_TAG));
    json!({ "snapshotID": id, "names": [id] })
}
