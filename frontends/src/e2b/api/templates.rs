//! The names and tags of templates.

use dsec_proto::limits::within;
use dsec_proto::message::{ImageInfo, TagImage};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use crate::e2b::context::Caller;
use crate::e2b::error::{Error, Result};
use crate::e2b::json::{self, no_content, timestamp};
use crate::e2b::template::{BASE, DEFAULT_TAG, MAX_TAGS, Reference, Template, uuid};
use crate::http::reply::Reply;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assignment {
    target: String,
    tags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Removal {
    name: String,
    tags: Vec<String>,
}

pub async fn exists(caller: &Caller<'_>, alias: &str) -> Result<Reply> {
    let reference = Reference::parse(alias)?;
    if alias == BASE {
        Template::find(&caller.upstream, alias).await?;
    } else if reference.look_up(&caller.client).await?.is_none() {
        existing(caller, reference).await?;
    }
    json::reply(
        caller.context.budgets,
        StatusCode::OK,
        &json!({ "templateID": reference.name, "public": false }),
    )
}

pub async fn tags(caller: &Caller<'_>, name: &str) -> Result<Reply> {
    let mut tagged = existing(caller, Reference { tag: None, ..Reference::parse(name)? }).await?;
    tagged.retain(|it| it.reference().tag.is_none_or(|tag| tag != build_id(it)));
    let describe = |it: &Template| {
        let created = timestamp(it.image.created_unix_s.cast_signed().saturating_mul(1_000_000));
        json!({ "tag": it.reference().tag.unwrap_or(DEFAULT_TAG), "buildID": build_id(it), "createdAt": created })
    };
    json::reply(caller.context.budgets, StatusCode::OK, &tagged.iter().map(describe).collect::<Vec<_>>())
}

pub async fn assign_tags(caller: &Caller<'_>, asked: Assignment) -> Result<Reply> {
    let target = Reference::parse(&asked.target)?;
    let names = with_each(target, &asked.tags)?;
    let template = target.look_up(&caller.client).await?.ok_or_else(|| missing(target))?;
    for name in names.iter().filter(|name| name.image() != target.image()) {
        let request =
            TagImage { source: target.image(), name: name.image(), config: Some(template.labelled_config()) };
        caller.client.ask::<ImageInfo>(request).await?;
    }
    let tags: Vec<_> = names.iter().map(|name| name.tag).collect();
    json::reply(
        caller.context.budgets,
        StatusCode::CREATED,
        &json!({ "tags": tags, "buildID": build_id(&template) }),
    )
}

pub async fn remove_tags(caller: &Caller<'_>, asked: Removal) -> Result<Reply> {
    let mut tagged = Vec::new();
    for name in with_each(Reference::parse(&asked.name)?, &asked.tags)? {
        tagged.extend(existing(caller, name).await?);
    }
    remove_all(caller, &tagged).await
}

pub async fn remove(caller: &Caller<'_>, name: &str) -> Result<Reply> {
    remove_all(caller, &existing(caller, Reference::parse(name)?).await?).await
}

async fn remove_all(caller: &Caller<'_>, templates: &[Template]) -> Result<Reply> {
    if let Some(plain) = templates.iter().find(|template| !template.was_made_here()) {
        let advice = format!("'{}' was not made through E2B's API: use `dsec image rm`", plain.image.name);
        return Err(Error::new(StatusCode::FORBIDDEN, advice));
    }
    for template in templates {
        caller.client.remove_image(&template.image.name).await?;
    }
    Ok(no_content())
}

fn with_each<'a>(template: Reference<'a>, tags: &'a [String]) -> Result<Vec<Reference<'a>>> {
    within("the number of tags", tags.len(), 1..=MAX_TAGS)?;
    tags.iter().map(|tag| template.tagged(tag)).collect()
}

async fn existing(caller: &Caller<'_>, wanted: Reference<'_>) -> Result<Vec<Template>> {
    let found = Template::among(&caller.client, wanted).await?;
    if found.is_empty() { Err(missing(wanted)) } else { Ok(found) }
}

fn missing(reference: Reference) -> Error {
    Error::not_found(format!("the template '{:.256}' does not exist", reference.image()))
}

/// An image that no build has made gets one from its layers.
fn build_id(template: &Template) -> String {
    let of_layers = || uuid(&blake3::hash(template.image.layers.concat().as_bytes()).to_hex()[..32]);
    template.settings.build_id.clone().unwrap_or_else(of_layers)
}
