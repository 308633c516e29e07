//! Checkpoints in the store. A container's changes go there as layers: one over its image, and then one for each later
//! checkpoint, with only what has changed since.

use std::io::{self, ErrorKind, Read};
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dsec_container::checkpoint::Folder;
use dsec_image::store::{Checkpoint, CheckpointDraft, CheckpointPart};
use dsec_image::{Error, Layer, Store};
use dsec_journal::Record;
use dsec_proto::journal::Manifest;
use dsec_proto::limits::MAX_DURABLE_CHECKPOINTS;
use dsec_proto::message::{self, StoreQuota};
use dsec_proto::{CheckpointId, Code, Fault, Result};

use super::{Checkpoints, Found, Local, Place, damage, image_of};
use crate::backend::pack::not_published;
use crate::images;
use crate::runtime::on_own_thread;
use crate::state::now_unix_s;

/// After so many, a checkpoint has all its changes in one layer again. Each layer slows a start.
const MAX_INCREMENTS: usize = 32;

#[derive(Clone, Debug)]
pub struct Terms {
    pub ttl: Duration,
    pub quotas: Vec<StoreQuota>,
    pub ends_with_sandbox: bool,
}

/// What a thread needs to store one sandbox's part.
struct Part {
    folder: Folder,
    image: Vec<Layer>,
    max_bytes: u64,
    /// The same volume in an earlier checkpoint that is in the store: its id, its folder, and when it was taken.
    earlier: Option<(String, Folder, SystemTime)>,
}

impl Checkpoints {
    /// It runs to its end. The manifest then says when it expires.
    pub async fn publish(&self, local: &Local, terms: Terms) -> Result<()> {
        let (mut manifest, project) = (local.manifest.borrow().clone(), local.project());
        let (store, parts) = (self.host.images.store().clone(), self.parts_of(local)?);
        manifest.checkpoint.expires_unix_s = Some(now_unix_s() + terms.ttl.as_secs_f64());
        let publish = move || publish(&store, &project, manifest, &parts, &terms);
        let _thread = self.host.threads.checkpoints.acquire().await.map_err(Fault::internal)?;
        local.manifest.replace(on_own_thread(publish).await?);
        Ok(())
    }

    pub async fn find_in_store(&self, project: &str, id: CheckpointId) -> Result<Found> {
        let (store, project) = (self.host.images.store().clone(), project.to_owned());
        let stored =
            images::look_into(self.host.images.store(), move || store.checkpoint(&project, &id.to_string()))
                .await;
        let stored = stored.map_err(|error| damage(id, images::fault(error)))?.ok_or_else(|| id.unknown())?;
        let manifest = Record::from_bytes(&stored.manifest).body().and_then(Manifest::try_from);
        Ok(Found { id, manifest: manifest.map_err(|fault| damage(id, fault))?, place: Place::Store(stored) })
    }

    pub async fn list(&self, project: &str) -> Result<Vec<CheckpointId>> {
        let (store, project) = (self.host.images.store().clone(), project.to_owned());
        let ids = on_own_thread(move || store.checkpoint_ids(&project).map_err(images::fault)).await?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    /// Gives how many were there. With `only_if_unasked`, it spares those that someone has asked to be durable.
    pub async fn remove_from_store(
        &self,
        project: &str,
        mut ids: Vec<String>,
        only_if_unasked: bool,
    ) -> Result<usize> {
        let (store, project) = (self.host.images.store().clone(), project.to_owned());
        on_own_thread(move || {
            let is_unasked = |id: &String| {
                store.checkpoint(&project, id).is_ok_and(|it| it.is_some_and(|it| it.ends_with_sandbox))
            };
            ids.retain(|id| !only_if_unasked || is_unasked(id));
            store.remove_checkpoints(&project, &ids).map_err(images::fault)
        })
        .await
    }

    fn parts_of(&self, local: &Local) -> Result<Vec<Part>> {
        let parent =
            |child: &Local| self.get(child.manifest.borrow().checkpoint.parent.as_ref()?.parse().ok()?);
        let earlier =
            std::iter::successors(parent(local), |it: &Rc<Local>| parent(it)).find(|it| it.is_durable());
        let manifest = local.manifest.borrow();
        let part = |(number, folder): (usize, &Folder)| {
            let image = image_of(&manifest.parts[number])?.layers;
            let earlier = earlier.as_ref().and_then(|earlier| {
                let Manifest { checkpoint, parts, .. } = &*earlier.manifest.borrow();
                let taken = UNIX_EPOCH + Duration::try_from_secs_f64(checkpoint.created_unix_s).ok()?;
                let has_same_image = parts.get(number)?.image == manifest.parts[number].image;
                has_same_image.then(|| (checkpoint.id.clone(), earlier.folders[number].clone(), taken))
            });
            // Files that share their blocks can hold far more than the disk does.
            let max_bytes = self.host.settings.containers.scratch_bytes;
            Ok(Part { folder: folder.clone(), image, max_bytes, earlier })
        };
        local.folders.iter().enumerate().map(part).collect()
    }
}

fn publish(
    store: &Store,
    project: &str,
    mut manifest: Manifest,
    parts: &[Part],
    terms: &Terms,
) -> Result<Manifest> {
    let id = manifest.checkpoint.id.clone();
    if store.checkpoint_ids(project).map_err(images::fault)?.len() >= MAX_DURABLE_CHECKPOINTS {
        let message =
            format!("a project has at most {MAX_DURABLE_CHECKPOINTS} durable checkpoints: remove some");
        return Err(Fault::new(Code::QuotaExceeded, message));
    }
    let make = |draft: &CheckpointDraft| {
        let add = |(number, part): (usize, &Part)| {
            let earlier = part.earlier.as_ref().and_then(|(id, ..)| store.checkpoint(project, id).ok()?);
            let earlier = earlier.and_then(|earlier| earlier.parts.into_iter().nth(number));
            let stored = part.store(draft, earlier.as_ref())?;
            let is_new = |layer: &&Layer| earlier.as_ref().is_none_or(|earlier| !earlier.own.contains(layer));
            manifest.checkpoint.stored_bytes +=
                stored.own.iter().filter(is_new).map(|it| it.stored_bytes).sum::<u64>();
            Ok(stored)
        };
        let parts = parts.iter().enumerate().map(add).collect::<Result<_, Error>>()?;
        let record = Record::new(manifest.clone()).map_err(|fault| Error::Input(io::Error::other(fault)))?;
        let (expires_unix_s, manifest) =
            (manifest.checkpoint.expires_unix_s.unwrap_or_default(), record.as_bytes().into());
        Ok(Checkpoint { expires_unix_s, ends_with_sandbox: terms.ends_with_sandbox, parts, manifest })
    };
    store.add_checkpoint(project, &id, make).map_err(not_published)?;
    // Only now, so that of several nodes which store at once none misses the others' share.
    let checked = terms.quotas.iter().try_for_each(|quota| check_quota(store, quota, &manifest.checkpoint));
    checked.inspect_err(|_| drop(store.remove_checkpoints(project, &[id]))).map(|()| manifest)
}

fn check_quota(
    store: &Store,
    StoreQuota { project, bytes }: &StoreQuota,
    new: &message::Checkpoint,
) -> Result<()> {
    let used_bytes = store.checkpoint_bytes(project).map_err(images::fault)?;
    if used_bytes <= *bytes {
        return Ok(());
    }
    let [limit, used, wanted] = [*bytes, used_bytes.saturating_sub(new.stored_bytes), new.stored_bytes]
        .map(|it| it.div_ceil(1 << 20));
    let message = format!(
        "the project '{project}' has a quota of {limit} MiB of checkpoints and uses {used}, which leaves no room for {wanted}"
    );
    Err(Fault::new(Code::QuotaExceeded, message))
}

impl Part {
    fn store(
        &self,
        draft: &CheckpointDraft,
        earlier: Option<&CheckpointPart>,
    ) -> Result<CheckpointPart, Error> {
        // A VM has no files but its state, of which later snapshots share some.
        let is_vm = !self.folder.has_files();
        let files = if is_vm {
            draft.add(&self.image, None::<Box<dyn Read>>)
        } else {
            self.store_files(draft, earlier)
        }?;
        let tars = self.folder.state_layers(is_vm).map_err(Error::Input)?;
        let state =
            tars.into_iter().map(|tar| draft.add(&[], Some(tar))).collect::<Result<Vec<_>, _>>()?.concat();
        let own = files.iter().filter(|layer| !self.image.contains(layer)).chain(&state).cloned().collect();
        Ok(CheckpointPart { files, state, own })
    }

    fn store_files(
        &self,
        draft: &CheckpointDraft,
        earlier: Option<&CheckpointPart>,
    ) -> Result<Vec<Layer>, Error> {
        let changes = |since| self.folder.changes(since, self.max_bytes).map_err(Error::Input);
        let earlier = earlier.filter(|earlier| earlier.files.len() < self.image.len() + MAX_INCREMENTS);
        if let Some((stored, (_, folder, taken))) = earlier.zip(self.earlier.as_ref()) {
            match changes(Some((folder, *taken))).and_then(|tar| draft.add(&stored.files, tar)) {
                // Its folder may have gone meanwhile.
                Err(Error::Input(error)) if error.kind() != ErrorKind::InvalidInput => {}
                outcome => return outcome,
            }
        }
        draft.add(&self.image, changes(None)?)
    }
}
