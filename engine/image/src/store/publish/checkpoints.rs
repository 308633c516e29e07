//! Durable checkpoints. Each has a record that also reads as an image's, so that every release's sweep keeps its
//! layers. The records are in folders that no project's name leads to, so no client can write or run one.

use std::collections::HashMap;
use std::io::Read;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::draft::Draft;
use crate::limits::check_layers;
use crate::name::{ImageName, project_folder};
use crate::objects::IMAGES;
use crate::store::Store;
use crate::{Error, Image, Layer};

const SUFFIX: &str = "@checkpoints";

/// Later than for a pack, since a merge counts against the quota, and a sandbox that moves stands still for it.
const MERGE_FROM_LAYERS: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub expires_unix_s: f64,
    /// Nobody asked for it to be durable. It is in the store only because its sandbox has moved.
    pub ends_with_sandbox: bool,
    pub parts: Vec<CheckpointPart>,
    /// The node's own description of it. The store does not read that.
    #[serde(with = "hex")]
    pub manifest: Vec<u8>,
}

/// One sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckpointPart {
    /// Its image's layers, and then its changes.
    pub files: Vec<Layer>,
    /// Each holds some of the files of its state.
    pub state: Vec<Layer>,
    /// Those of both that are not its image's.
    pub own: Vec<Layer>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(flatten)]
    image: Image,
    checkpoint: Checkpoint,
    checksum: String,
}

/// Takes a checkpoint's layers, and keeps them from being swept until its record is there.
pub struct CheckpointDraft<'a>(Draft<'a>);

impl CheckpointDraft<'_> {
    /// `below`, with a layer of `tar` over it if there is one. That is in overlayfs's own notation.
    pub fn add(&self, below: &[Layer], tar: Option<impl Read>) -> Result<Vec<Layer>, Error> {
        let layers = tar.map_or_else(
            || self.0.keep(below).map(|()| below.into()),
            |tar| self.0.add_over(below, tar, below.len() >= MERGE_FROM_LAYERS),
        )?;
        check_layers(layers.len()).map(|()| layers)
    }
}

impl std::fmt::Debug for CheckpointDraft<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("CheckpointDraft")
    }
}

impl Checkpoint {
    pub fn own_layers(&self) -> impl Iterator<Item = &Layer> {
        self.parts.iter().flat_map(|part| &part.own)
    }

    fn has_expired(&self) -> bool {
        self.expires_unix_s <= UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
    }

    fn checksum(&self) -> String {
        let layers = self.parts.iter().flat_map(|part| part.files.iter().chain(&part.state));
        let mut hasher = blake3::Hasher::new();
        layers.for_each(|layer| _ = hasher.update(layer.digest.to_string().as_bytes()));
        hasher.update(&self.manifest).finalize().to_string()
    }
}

impl Store {
    /// The record comes last, so the id never leads to a part of a checkpoint.
    pub fn add_checkpoint(
        &self,
        project: &str,
        id: &str,
        make: impl FnOnce(&CheckpointDraft) -> Result<Checkpoint, Error>,
    ) -> Result<Checkpoint, Error> {
        let draft = CheckpointDraft(Draft::new(self));
        let added = make(&draft).and_then(|checkpoint| {
            let layers = checkpoint
                .parts
                .iter()
                .flat_map(|part| part.files.iter().chain(&part.state))
                .cloned()
                .collect();
            let created_unix_s = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let image =
                Image { name: id.into(), layers, created_unix_s, is_packed: true, ..Image::default() };
            let record = Record { image, checksum: checkpoint.checksum(), checkpoint };
            draft.0.write_record(&key(project, id)?, &record).map(|()| record.checkpoint)
        });
        if draft.0.release() && added.is_err() {
            self.sweep_or_warn();
        }
        added
    }

    /// `None` if there is none, or it has expired.
    pub fn checkpoint(&self, project: &str, id: &str) -> Result<Option<Checkpoint>, Error> {
        Ok(self.read_checkpoint(&key(project, id)?)?.filter(|checkpoint| !checkpoint.has_expired()))
    }

    pub fn checkpoint_ids(&self, project: &str) -> Result<Vec<String>, Error> {
        let id = |key: String| Some(key.rsplit('/').next()?.strip_suffix(".json")?.to_owned());
        Ok(self.keys(&folder(project)?)?.into_iter().filter_map(id).collect())
    }

    /// Frees their layers too. Gives how many there were.
    pub fn remove_checkpoints(&self, project: &str, ids: &[String]) -> Result<usize, Error> {
        let remove = |id: &String| self.objects.delete_durably(&key(project, id)?).map(usize::from);
        ids.iter()
            .map(remove)
            .sum::<Result<_, _>>()
            .inspect(|count| _ = (*count > 0).then(|| self.sweep_or_warn()))
    }

    /// What the checkpoints of a project, and of those beneath it, have added to the store. A layer counts once.
    pub fn checkpoint_bytes(&self, project: &str) -> Result<u64, Error> {
        let (own, mut layers) = (format!("{IMAGES}/{}", project_folder(project)?), HashMap::new());
        let is_within =
            |folder: &str| folder.strip_prefix(&own).is_some_and(|rest| rest.starts_with(['+', '@']));
        let all = self.for_each(self.checkpoint_keys(is_within)?, |key| self.read_checkpoint(&key))?;
        for checkpoint in all.iter().flatten().filter(|it| !it.has_expired() && !it.ends_with_sandbox) {
            layers.extend(checkpoint.own_layers().map(|it| (it.digest, it.stored_bytes)));
        }
        Ok(layers.values().sum())
    }

    /// Gives whether there were any. Their layers go with the next sweep.
    pub fn remove_expired_checkpoints(&self) -> Result<bool, Error> {
        let has_expired =
            |key: &String| self.read_checkpoint(key).is_ok_and(|it| it.is_some_and(|it| it.has_expired()));
        let remove = |key: String| Ok(has_expired(&key) && self.objects.delete_durably(&key)?);
        Ok(self.for_each(self.checkpoint_keys(|_| true)?, remove)?.contains(&true))
    }

    fn checkpoint_keys(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<String>, Error> {
        let folders =
            self.keys(IMAGES)?.into_iter().filter(|folder| folder.ends_with(SUFFIX) && is_wanted(folder));
        let keys = folders.map(|folder| self.keys(&folder)).collect::<Result<Vec<_>, _>>()?;
        Ok(keys.into_iter().flatten().filter(|key| key.ends_with(".json")).collect())
    }

    fn read_checkpoint(&self, key: &str) -> Result<Option<Checkpoint>, Error> {
        match self.read_record::<Record>(key)? {
            Some(record) if record.checksum != record.checkpoint.checksum() => {
                Err(Error::corrupt(&self.objects.locate(key), "its checksum is wrong"))
            }
            record => Ok(record.map(|record| record.checkpoint)),
        }
    }
}

fn folder(project: &str) -> Result<String, Error> {
    Ok(format!("{IMAGES}/{}{SUFFIX}", project_folder(project)?))
}

fn key(project: &str, id: &str) -> Result<String, Error> {
    Ok(format!("{}/{}", folder(project)?, ImageName::parse(id)?.file_name()))
}
