//! Finding sandboxes, looking at one, and the page's buttons. No look wakes a sandbox, or keeps it awake.

use std::io;

use dsec_proto::message::{
    Blame, ChangedFile, ChangedFiles, Chunk, Cursor, ListChanges, Outcome, Pair, PeekScreen, ReadMarks,
    ReadUsage, Search, Summarize, Summary, Usage,
};
use dsec_sdk::Client;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{self, LIVE_STATES};
use super::error::{Error, Result};
use crate::http::body::Body;
use crate::http::reply::{self, Reply};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub sandbox: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    labels: Vec<(String, String)>,
    id: Option<String>,
    image: Option<String>,
    /// One of them may be `live`.
    states: Vec<String>,
    outcomes: Vec<String>,
    blame: Option<String>,
    stalled_s: f64,
    since: Option<f64>,
    until: Option<f64>,
    parent: Option<String>,
    group: Option<String>,
    node: Option<String>,
    after: Option<(f64, String)>,
    limit: u32,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    Pause { sandbox: String },
    Resume { sandbox: String },
    Stop { sandbox: String },
    Checkpoint { sandbox: String },
    Rollback { sandbox: String, checkpoint: String },
    Restore { checkpoint: String },
}

pub async fn search(client: &Client, filter: Filter) -> Result<Value> {
    let blame = |name: String| {
        let found =
            [Blame::Platform, Blame::Workload, Blame::Caller].into_iter().find(|it| it.label() == name);
        found.ok_or_else(|| {
            Error::invalid(format!("a blame is platform, workload or caller, not '{name:.64}'"))
        })
    };
    let node = |id: String| {
        u32::from_str_radix(&id, 16)
            .map_err(|_| Error::invalid(format!("a node is 8 hex digits, not '{id:.64}'")))
    };
    let states = filter.states.into_iter().flat_map(|state| match &*state {
        "live" => LIVE_STATES.map(str::to_owned).to_vec(),
        _ => vec![state],
    });
    let outcomes: dsec_proto::Result<Vec<_>> =
        filter.outcomes.iter().map(|name| Outcome::named(name)).collect();
    let request = Search {
        labels: filter.labels.into_iter().map(|(name, value)| Pair { name, value }).collect(),
        id_prefix: filter.id,
        image: filter.image,
        states: unless_empty(states.collect()),
        outcomes: unless_empty(outcomes?),
        blame: filter.blame.map(blame).transpose()?,
        min_stalled_s: filter.stalled_s,
        since_unix_s: filter.since,
        until_unix_s: filter.until,
        parent: filter.parent,
        group: filter.group,
        node: filter.node.map(node).transpose()?,
        after: filter.after.map(|(created_unix_s, sandbox)| Cursor { created_unix_s, sandbox }.into()),
        limit: filter.limit,
        ..Search::default()
    };
    Ok(client.collect(request, |summary: Summary| describe::summary(&summary)).await?.into())
}

fn unless_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}

pub async fn show(client: &Client, Named { sandbox }: Named) -> Result<Value> {
    let summary: Summary = client.ask(Summarize { sandbox: sandbox.clone() }).await?;
    let marks = client.collect(ReadMarks { sandbox: sandbox.clone() }, |mark| describe::mark(&mark)).await?;
    // One that is being made or removed has no usage.
    let usage = match summary.ended_unix_s {
        None => client.ask::<Usage>(ReadUsage { sandbox }).await.ok(),
        Some(_) => None,
    };
    Ok(json!({
        "summary": describe::summary(&summary),
        "settings": describe::settings(&summary.info),
        "marks": marks,
        "usage": usage.map(|usage| json!({ "memory_bytes": usage.memory_bytes, "pids": usage.pids })),
    }))
}

pub async fn changes(client: &Client, Named { sandbox }: Named) -> Result<Value> {
    let changes: ChangedFiles = client.ask(ListChanges { sandbox }).await?;
    let describe = |file: &ChangedFile| {
        json!({
            "path": describe::text(&file.path),
            "difference": file.difference.label(),
            "mode": file.mode,
            "size_bytes": file.size_bytes,
            "is_abridged": file.is_abridged,
        })
    };
    let files: Vec<_> = changes.files.iter().map(describe).collect();
    Ok(json!({ "files": files, "is_abridged": changes.is_abridged }))
}

/// Gives the id of what it has made, if anything.
pub async fn act(client: &Client, action: Action) -> Result<Value> {
    let made = match action {
        Action::Pause { sandbox } => client.sandbox(sandbox).pause().await.map(|_| None),
        Action::Resume { sandbox } => client.sandbox(sandbox).resume().await.map(|()| None),
        Action::Stop { sandbox } => client.sandbox(sandbox).stop().await.map(|()| None),
        Action::Checkpoint { sandbox } => client.sandbox(sandbox).checkpoint().await.map(|it| Some(it.id)),
        Action::Rollback { sandbox, checkpoint } => {
            client.sandbox(sandbox).rollback(&checkpoint).await.map(|()| None)
        }
        Action::Restore { checkpoint } => {
            client.restore(&checkpoint).await.map(|it| Some(it.id().to_owned()))
        }
    };
    Ok(made?.into())
}

pub async fn screen(client: &Client, Named { sandbox }: Named) -> Result<Reply> {
    let call = client.call(PeekScreen { sandbox }).await?;
    // A refusal comes in place of the first piece.
    let mut next: Option<Chunk> = call.next_item().await?;
    let body = Body::stream(|sink| async move {
        while let Some(chunk) = next {
            sink.send(chunk.data).await;
            next = call.next_item().await.map_err(io::Error::other)?;
        }
        Ok(())
    });
    Ok(reply::of_type("image/png", StatusCode::OK, body))
}
