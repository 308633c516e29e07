//! One level of a tree of forks and checkpoints. The page asks for each that it unfolds.

use std::convert::identity;

use dsec_proto::message::{Checkpoint, FindCheckpoint, Mark, MarkKind, ReadMarks, Search, Summary};
use dsec_sdk::{Client, ErrorKind};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use super::describe;
use super::error::Result;
use super::sandboxes::Named;

/// The latest so many of each. A search finds all copies, and the trajectory has all marks.
const MAX_COPIES: u32 = 256;
const MAX_MARKS: usize = 256;

pub async fn branches(client: &Client, Named { sandbox }: Named) -> Result<Value> {
    let search = Search { parent: Some(sandbox.clone()), limit: MAX_COPIES, ..Search::default() };
    let copies: Vec<Summary> = client.collect(search, identity).await?;
    let mut own = marks(client, sandbox).await?;
    own.retain(|mark| matches!(mark.kind, MarkKind::Checkpoint | MarkKind::Rollback));
    let latest = &own[own.len().saturating_sub(MAX_MARKS)..];
    Ok(json!({
        "marks": try_join_all(latest.iter().map(|mark| describe_mark(client, mark))).await?,
        "copies": try_join_all(copies.iter().map(|copy| describe_copy(client, copy))).await?,
        "has_more": copies.len() >= MAX_COPIES as usize,
    }))
}

async fn marks(client: &Client, sandbox: String) -> dsec_sdk::Result<Vec<Mark>> {
    client.collect(ReadMarks { sandbox }, identity).await
}

async fn describe_mark(client: &Client, mark: &Mark) -> Result<Value> {
    let kept = match mark.checkpoint.clone().filter(|_| mark.kind == MarkKind::Checkpoint) {
        None => None,
        Some(checkpoint) => match client.ask::<Checkpoint>(FindCheckpoint { checkpoint }).await {
            Ok(found) => {
                Some(json!({ "expires": found.expires_unix_s, "has_processes": found.has_processes }))
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::CheckpointNotFound | ErrorKind::BadCheckpoint) =>
            {
                None
            }
            Err(error) => return Err(error.into()),
        },
    };
    Ok(json!({ "mark": describe::mark(mark), "kept": kept }))
}

/// With the checkpoint that it was restored from, if it is no fork and is still known.
async fn describe_copy(client: &Client, copy: &Summary) -> Result<Value> {
    let marks = marks(client, copy.info.id.clone()).await.unwrap_or_default();
    let origin =
        marks.into_iter().find(|mark| mark.kind == MarkKind::Restore).and_then(|mark| mark.checkpoint);
    Ok(json!({ "summary": describe::summary(copy), "checkpoint": origin }))
}
