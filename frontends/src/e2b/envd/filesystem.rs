//! The Filesystem service, but for watching.

use dsec_proto::message::{Done, MakeFolder, MoveFile, RemoveFile};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entry::Entry;
use super::target::Target;
use crate::e2b::error::{Error, Result};
use crate::e2b::transfer::ROOT;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Place {
    path: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListDir {
    path: String,
    depth: u32,
}

#[derive(Serialize)]
pub struct Listing {
    entries: Vec<Entry>,
}

pub async fn stat(target: &Target, asked: Place) -> Result<Value> {
    describe(target, &target.resolve(&asked.path).await?).await
}

pub async fn list_dir(target: &Target, asked: ListDir) -> Result<Listing> {
    let path = target.resolve(&asked.path).await?;
    let (files, names) = tokio::try_join!(target.list(&path, asked.depth.max(1)), target.user.names())?;
    Ok(Listing { entries: files.into_iter().map(|file| Entry::new(file, &names)).collect() })
}

pub async fn make_dir(target: &Target, asked: Place) -> Result<Value> {
    let (path, owner) = (target.resolve(&asked.path).await?, Some(target.user.spec.clone()));
    let request = MakeFolder { sandbox: target.id(), path: path.clone(), user: Some(ROOT.into()), owner };
    match target.instance.client.ask_once::<Done>(request).await.map_err(Error::from) {
        // Clients take a conflict to say that the directory is there.
        Err(error) if error.status == StatusCode::CONFLICT && !target.is_folder(&path).await? => {
            Err(Error::invalid(format!("'{path:.512}' exists, and is no directory")))
        }
        Err(error) => Err(error),
        Ok(_) => describe(target, &path).await,
    }
}

pub async fn rename(target: &Target, asked: Move) -> Result<Value> {
    let (source, path) = (target.resolve(&asked.source).await?, target.resolve(&asked.destination).await?);
    let (user, owner) = (Some(ROOT.into()), Some(target.user.spec.clone()));
    let request = MoveFile { sandbox: target.id(), source, path: path.clone(), user, owner };
    target.instance.client.ask_once::<Done>(request).await?;
    describe(target, &path).await
}

pub async fn remove(target: &Target, asked: Place) -> Result<Value> {
    if asked.path.is_empty() {
        return Err(Error::invalid("`path` is missing"));
    }
    let request = RemoveFile {
        sandbox: target.id(),
        path: target.resolve(&asked.path).await?,
        user: Some(ROOT.into()),
    };
    target.instance.client.ask::<Done>(request).await?;
    Ok(json!({}))
}

async fn describe(target: &Target, path: &str) -> Result<Value> {
    let (file, names) = tokio::try_join!(target.stat(path), target.user.names())?;
    Ok(json!({ "entry": Entry::new(file, &names) }))
}
