//! The checkpoints that a shard's sandboxes hold, and those in the store. The journal says which are held.

mod durable;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use dsec_container::checkpoint::Folder;
use dsec_image::Image;
use dsec_linux::processor;
use dsec_proto::journal::{Manifest, ManifestPart};
use dsec_proto::{CheckpointId, Fault, Result, SandboxId};
use futures_util::future::try_join_all;
use tracing::warn;

use crate::backend::Saved;
use crate::host::Host;
use crate::images::Requester;
use crate::layers::Held;
use crate::runtime::{self, offload};

pub use self::durable::Terms;

/// It covers the manifest, the state's files, and what a dumped agent expects of its restore.
pub const VERSION: u32 = 1;

#[derive(Debug)]
pub struct Checkpoints {
    host: Rc<Host>,
    held: RefCell<BTreeMap<CheckpointId, Rc<Local>>>,
}

/// One on this node's scratch disk. Its files go when it is dropped, so a restore that is under way keeps them.
#[derive(Debug)]
pub struct Local {
    pub id: CheckpointId,
    /// One for each sandbox.
    pub folders: Vec<Folder>,
    pub manifest: RefCell<Manifest>,
    /// Those of its images, which may have no name in the store.
    pub layers: RefCell<Vec<Rc<Held>>>,
}

#[derive(Debug)]
pub struct Found {
    pub id: CheckpointId,
    pub manifest: Manifest,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Local(Rc<Local>),
    Store(dsec_image::store::Checkpoint),
}

impl Checkpoints {
    /// One of a private image is for those who may use that image.
    pub fn check_use(&self, requester: Requester<'_>, found: &Found) -> Result<()> {
        found
            .manifest
            .parts
            .iter()
            .try_for_each(|part| self.host.images.check_use(requester, &image_of(part)?))
    }

    pub fn new(host: Rc<Host>) -> Self {
        Self { host, held: RefCell::default() }
    }

    /// The folders for a new one of `count` sandboxes.
    pub async fn begin(&self, id: CheckpointId, count: usize) -> Result<Rc<Local>> {
        self.host.disk.check_now()?;
        let local = self.local(id, count, Manifest::default());
        let folders = local.folders.clone();
        // An earlier try of the same request may have left them.
        let made = offload(move || {
            folders.iter().try_for_each(|folder| folder.remove().and_then(|()| folder.create()))
        });
        made.await.map(|()| local).map_err(|error| self.host.failure(error))
    }

    pub fn keep(&self, local: Rc<Local>) {
        self.held.borrow_mut().insert(local.id, local);
    }

    /// For one that an earlier engine took.
    pub fn adopt(&self, manifest: Manifest) -> Result<Rc<Local>> {
        let local = self.local(manifest.checkpoint.id.parse()?, manifest.parts.len(), manifest);
        self.keep(local.clone());
        Ok(local)
    }

    pub async fn hold_layers(&self, local: &Local) -> Result<()> {
        let images = local.manifest.borrow().parts.iter().map(image_of).collect::<Result<Vec<_>>>()?;
        let held = try_join_all(images.iter().map(|image| self.host.layers.hold(&image.layers))).await?;
        local.layers.replace(held.into_iter().map(Rc::new).collect());
        Ok(())
    }

    pub fn get(&self, id: CheckpointId) -> Option<Rc<Local>> {
        self.held.borrow().get(&id).cloned()
    }

    /// Oldest first, so that each can be stored as an increment.
    pub fn held_by(&self, sandbox: SandboxId) -> Vec<Rc<Local>> {
        let all = CheckpointId { sandbox, token: 0 }..=CheckpointId { sandbox, token: u64::MAX };
        let mut held: Vec<_> = self.held.borrow().range(all).map(|(_, local)| local.clone()).collect();
        held.sort_by_key(|local| local.manifest.borrow().checkpoint.created_unix_s.to_bits());
        held
    }

    /// Returns once its files have gone, unless a restore still needs them.
    pub async fn release(&self, id: CheckpointId) {
        let local = self.held.borrow_mut().remove(&id);
        if let Some(mut local) = local.and_then(Rc::into_inner) {
            remove(std::mem::take(&mut local.folders)).await;
        }
    }

    /// This node's own copy comes first.
    pub async fn find(&self, project: &str, id: CheckpointId) -> Result<Found> {
        match self.get(id).filter(|local| local.project() == project) {
            Some(local) => Ok(Found::from(local)),
            None => self.find_in_store(project, id).await,
        }
    }

    /// What each of its sandboxes is restored from.
    pub async fn open(&self, Found { id, manifest, place }: &Found) -> Result<Vec<Saved>> {
        if manifest.version != VERSION {
            return Err(id.refused(format_args!(
                "it is in version {} of the format, not {VERSION}",
                manifest.version
            )));
        }
        let mismatch = processor::mismatch(&manifest.processor, &processor::features());
        if let Some(why) = mismatch.filter(|_| manifest.checkpoint.has_processes) {
            return Err(id.refused(format_args!("it is from another kind of processor: {why}")));
        }
        let hold = async |layers| {
            self.host.layers.hold(layers).await.map(Rc::new).map_err(|fault| damage(*id, fault))
        };
        let open = async |(number, part): (usize, &ManifestPart)| {
            let (image, running) = (image_of(part)?, part.running.iter().copied().collect());
            let (image, local, state, _hold) = match place {
                Place::Local(local) => {
                    let folder = &local.folders[number];
                    (image, Some(folder.clone()), vec![folder.state()], local.clone() as _)
                }
                Place::Store(stored) => {
                    let (stored, containers) = (&stored.parts[number], &self.host.settings.containers);
                    let state =
                        stored.state.iter().map(|layer| containers.layer_files(&layer.digest.to_string()));
                    let image = Image { layers: stored.files.clone(), ..image };
                    (image, None, state.collect(), hold(&stored.state).await? as _)
                }
            };
            let layers =
                Rc::new(self.host.layers.hold(&image.layers).await.map_err(|fault| damage(*id, fault))?);
            Ok(Saved {
                id: *id,
                image,
                layers,
                local,
                state,
                has_processes: part.has_processes,
                running,
                _hold,
            })
        };
        try_join_all(manifest.parts.iter().enumerate().map(open)).await
    }

    fn local(&self, id: CheckpointId, count: usize, manifest: Manifest) -> Rc<Local> {
        let folders =
            (0..count).map(|number| self.host.settings.containers.checkpoint(&folder_name(id, number)));
        Local { id, folders: folders.collect(), manifest: manifest.into(), layers: RefCell::default() }.into()
    }
}

impl Local {
    pub fn is_durable(&self) -> bool {
        self.manifest.borrow().checkpoint.expires_unix_s.is_some()
    }

    fn project(&self) -> String {
        self.manifest.borrow().checkpoint.sandboxes[0].project.clone()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        if !self.folders.is_empty() {
            runtime::spawn(remove(std::mem::take(&mut self.folders)));
        }
    }
}

impl From<Rc<Local>> for Found {
    fn from(local: Rc<Local>) -> Self {
        let manifest = local.manifest.borrow().clone();
        Self { id: local.id, manifest, place: Place::Local(local) }
    }
}

pub fn folder_name(id: impl std::fmt::Display, part: usize) -> String {
    format!("{id}.{part}")
}

fn image_of(part: &ManifestPart) -> Result<Image> {
    serde_json::from_str(&part.image).map_err(Fault::internal)
}

/// A fault of the store's that no retry will mend is about the checkpoint, and not about an image.
fn damage(id: CheckpointId, fault: Fault) -> Fault {
    if fault.retryable { fault } else { id.refused(format_args!("it is damaged: {fault}")) }
}

async fn remove(folders: Vec<Folder>) {
    if let Err(error) = offload(move || folders.iter().map(Folder::remove).fold(Ok(()), Result::and)).await {
        warn!(%error, "cannot remove a checkpoint");
    }
}
