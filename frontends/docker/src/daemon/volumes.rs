//! Volumes. Each is a folder of a holder, on the node, so that it is as fast as a container's own files.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use dsec_proto::message::{
    Chunk, Done, Download, EndOfInput, MakeFolder, Pair, ReadUsage, SandboxInfo, StatFile, Upload, Usage,
};
use dsec_proto::{Body, Call};
use dsec_sdk::Client;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::holders::{Holders, NEAR_LABEL};
use super::images::open_image;
use super::record::{self, ROOT, new_id};
use crate::failure::{Failure, Result};
use crate::spec::check_name;

/// In its holder.
pub const FOLDER: &str = "/data";

const ANONYMOUS_LABEL: &str = "com.docker.volume.anonymous";

#[derive(Debug)]
pub struct Volumes {
    holders: Rc<Holders>,
    by_name: RefCell<BTreeMap<String, Rc<Volume>>>,
}

#[derive(Debug)]
pub struct Volume {
    pub record: VolumeRecord,
    pub holder: String,
    pub created_unix_s: f64,
    filling: Mutex<()>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

impl Volumes {
    pub fn new(holders: Rc<Holders>) -> Self {
        Self { holders, by_name: RefCell::default() }
    }

    pub fn find(&self, name: &str) -> Result<Rc<Volume>> {
        let found = self.by_name.borrow().get(name).cloned();
        found.ok_or_else(|| Failure::not_found(format!("get {name:.256}: no such volume")))
    }

    pub fn all(&self) -> Vec<Rc<Volume>> {
        self.by_name.borrow().values().cloned().collect()
    }

    /// One that is there stays as it is. A new one goes to the node of `near`.
    pub async fn ensure(
        &self,
        name: Option<String>,
        mut labels: BTreeMap<String, String>,
        near: Option<String>,
    ) -> Result<Rc<Volume>> {
        labels.extend(name.is_none().then(|| (ANONYMOUS_LABEL.into(), String::new())));
        let name = name.map_or_else(new_id, Ok)?;
        check_name("volume", &name)?;
        let _turn = self.holders.turn().await;
        if let Ok(found) = self.find(&name) {
            return Ok(found);
        }
        let volume = VolumeRecord { name, labels };
        let holder = self.holders.make((record::VOLUME, &volume), &volume.labels, near, None).await?;
        Ok(self.add(volume, &holder))
    }

    pub fn add(&self, record: VolumeRecord, holder: &SandboxInfo) -> Rc<Volume> {
        self.holders.note(&holder.id, &record.labels);
        let (name, created_unix_s) = (record.name.clone(), holder.created_unix_s);
        let volume =
            Rc::new(Volume { record, holder: holder.id.clone(), created_unix_s, filling: Mutex::default() });
        self.by_name.borrow_mut().insert(name, volume.clone());
        volume
    }

    /// Gives the size of its files.
    pub async fn remove(&self, name: &str) -> Result<u64> {
        let (_turn, volume) = (self.holders.turn().await, self.find(name)?);
        let usage = self.holders.client.ask::<Usage>(ReadUsage { sandbox: volume.holder.clone() }).await;
        self.holders.remove(&volume.holder, &volume.record.labels).await?;
        self.by_name.borrow_mut().remove(name);
        Ok(usage.ok().and_then(|usage| usage.disk_bytes).unwrap_or(0))
    }
}

impl Volume {
    pub fn is_anonymous(&self) -> bool {
        self.record.labels.contains_key(ANONYMOUS_LABEL)
    }

    /// Makes its folder. While that is empty, it gets what `seed` names: an image, and a path in it.
    pub async fn prepare(&self, client: &Client, seed: Option<(&str, &str)>) -> Result<()> {
        let (_filling, sandbox, user) =
            (self.filling.lock().await, self.holder.clone(), Some(ROOT.to_owned()));
        make_folder(client, &sandbox, FOLDER).await?;
        let listing = client.call(StatFile { sandbox, path: FOLDER.into(), user, depth: 1 }).await?;
        match (listing.receive().await?.into_body(), seed) {
            (Body::Done(_), Some((image, path))) => self.fill(client, image, path).await,
            _ => Ok(()),
        }
    }

    async fn fill(&self, client: &Client, image: &str, path: &str) -> Result<()> {
        let reader = open_image(client, image, vec![Pair::new(NEAR_LABEL, &self.holder)]).await?;
        let copy = async {
            let (sandbox, path, user) = (reader.clone(), format!("{path}/."), Some(ROOT.to_owned()));
            match client
                .stat(StatFile { sandbox: sandbox.clone(), path: path.clone(), user: user.clone(), depth: 0 })
                .await
            {
                Err(error) if matches!(error.errno(), Some(libc::ENOENT | libc::ENOTDIR)) => return Ok(()),
                found => found?,
            };
            let name = Some(FOLDER.trim_start_matches('/').into());
            let from =
                client.call(Download { sandbox, path, user: user.clone(), keep_all: true, name }).await?;
            let (sandbox, path) = (self.holder.clone(), "/".into());
            let to = client.call(Upload { sandbox, path, user, extracts: true, ..Upload::default() }).await?;
            Ok(pipe(&from, &to).await?)
        };
        let copied = copy.await;
        client.sandbox(reader).stop().await.map_err(Failure::from).and(copied)
    }
}

/// Unless it is there.
pub async fn make_folder(client: &Client, sandbox: &str, path: &str) -> Result<()> {
    let request =
        MakeFolder { sandbox: sandbox.into(), path: path.into(), user: Some(ROOT.into()), owner: None };
    match client.ask::<Done>(request).await {
        Err(error) if error.errno() != Some(libc::EEXIST) => Err(error.into()),
        _ => Ok(()),
    }
}

async fn pipe(from: &Call, to: &Call) -> dsec_proto::Result<()> {
    while let Some(chunk) = from.next_item::<Chunk>().await? {
        to.send(chunk).await?;
    }
    to.send(EndOfInput {}).await?;
    to.expect::<Done>().await.map(drop)
}
