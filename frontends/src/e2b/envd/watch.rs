//! Watching a directory, by a stream or by polling. The sandbox's agent has the watcher.

use dsec_proto::message::{self, Change, FileEvent, OpenWatcher, ReadWatcher};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entry::Entry;
use super::rpc::{self, Timing};
use super::target::Target;
use crate::cleanup::Cleanup;
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::Instance;
use crate::e2b::transfer::{self, ROOT};
use crate::e2b::users::join;
use crate::http::reply::Reply;

/// Each takes a call. Further events of one batch come without theirs, as those of files that have gone do.
const MAX_ENTRIES_AT_ONCE: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    /// A sandbox has none.
    #[serde(rename = "allowNetworkMounts", alias = "allow_network_mounts")]
    _allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Named {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

#[derive(Serialize)]
pub struct Events {
    events: Vec<Event>,
}

#[derive(Serialize)]
struct Event {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry>,
}

/// Its id is its number, followed by its directory if its events have entries.
struct Watcher {
    number: u64,
    entries_in: Option<String>,
}

pub async fn create(target: &Target, asked: Watch) -> Result<Value> {
    let Watcher { number, entries_in } = Watcher::open(target, asked).await?;
    Ok(json!({ "watcherId": format!("{number}{}", entries_in.unwrap_or_default()) }))
}

pub async fn poll(target: &Target, asked: Named) -> Result<Events> {
    Ok(Events { events: Watcher::named(&asked.watcher_id)?.read(target, false).await? })
}

pub async fn remove(target: &Target, asked: Named) -> Result<Value> {
    target.instance.sandbox().watcher(Watcher::named(&asked.watcher_id)?.number).close().await?;
    Ok(json!({}))
}

pub async fn stream(target: Target, timing: Timing, asked: Watch) -> Result<Reply> {
    let watcher = Watcher::open(&target, asked).await?;
    let (client, id, number) = (target.instance.client.clone(), target.id(), watcher.number);
    let cleanup = Cleanup::new(async move {
        // To close it would wake a paused sandbox.
        let instance = Instance::find(&client, &id).await?.require_running(StatusCode::CONFLICT)?;
        instance.sandbox().watcher(number).close().await.map_err(Error::from)
    });
    Ok(rpc::stream(timing, json!({ "keepalive": {} }), |messages| async move {
        let _cleanup = cleanup;
        messages.send(json!({ "start": {} })).await;
        loop {
            for event in watcher.read(&target, true).await? {
                messages.send(json!({ "filesystem": event })).await;
            }
            target.require_awake().await?;
        }
    }))
}

impl Watcher {
    async fn open(target: &Target, Watch { path, recursive, include_entry, .. }: Watch) -> Result<Self> {
        let path = target.resolve(&path).await?;
        let request =
            OpenWatcher { sandbox: target.id(), path: path.clone(), user: Some(ROOT.into()), recursive };
        let message::Watcher { number } = target.instance.client.ask_once(request).await?;
        Ok(Self { number, entries_in: include_entry.then_some(path) })
    }

    fn named(id: &str) -> Result<Self> {
        let (number, path) = id.split_at(id.find('/').unwrap_or(id.len()));
        let number =
            number.parse().map_err(|_| Error::not_found(format!("the sandbox has no watcher '{id:.64}'")))?;
        Ok(Self { number, entries_in: (!path.is_empty()).then(|| path.into()) })
    }

    async fn read(&self, target: &Target, waits: bool) -> Result<Vec<Event>> {
        let call = target
            .instance
            .client
            .call(ReadWatcher { sandbox: target.id(), watcher: self.number, waits })
            .await?;
        let changes = transfer::collect(call, |event: &FileEvent| event.name.len()).await?;
        let mut events: Vec<_> = changes.into_iter().map(Event::from).collect();
        let Some(directory) = self.entries_in.as_ref().filter(|_| !events.is_empty()) else {
            return Ok(events);
        };
        let names = target.user.names().await?;
        let remaining = events.iter_mut().filter(|event| event.kind != REMOVE && event.kind != RENAME);
        for event in remaining.take(MAX_ENTRIES_AT_ONCE) {
            event.entry =
                target.stat(&join(directory, &event.name)).await.ok().map(|file| Entry::new(file, &names));
        }
        Ok(events)
    }
}

const REMOVE: &str = "EVENT_TYPE_REMOVE";
const RENAME: &str = "EVENT_TYPE_RENAME";

impl From<FileEvent> for Event {
    fn from(FileEvent { change, name }: FileEvent) -> Self {
        let kind = match change {
            Change::Created => "EVENT_TYPE_CREATE",
            Change::Written => "EVENT_TYPE_WRITE",
            Change::Removed => REMOVE,
            Change::MovedAway => RENAME,
            Change::AttributesChanged => "EVENT_TYPE_CHMOD",
            _ => "EVENT_TYPE_UNSPECIFIED",
        };
        Self { name, kind, entry: None }
    }
}
