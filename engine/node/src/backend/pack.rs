//! A `PackDiff` call: a running sandbox's files become an image.

use std::io::{self, Read};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dsec_container::snapshot::{Selection, Snapshot};
use dsec_image::{Config, Image, Layer, Store};
use dsec_proto::message::{ImageInfo, PackDiff, ReadChanges};
use dsec_proto::{Call, Code, Fault, Result};
use futures_lite::future;
use tracing::info;

use super::machine::{FullGuest, Guest};
use super::{Sandbox, rest};
use crate::images;
use crate::runtime::on_own_thread;
use crate::shard::Shard;

/// On each shard. Further ones wait their turn.
pub const MAX_PACKS: usize = 4;

/// It ends only when its threads have, so the sandbox's layers are held for as long as they are read.
/// Once there is a container's snapshot it no longer needs the sandbox, and a stop does not disturb it.
pub async fn pack(
    shard: &Rc<Shard>,
    sandbox: &Rc<Sandbox>,
    call: &Call,
    request: PackDiff,
) -> Result<ImageInfo> {
    let paths = request.paths.clone();
    let full = FullGuest::of(shard, sandbox);
    if full.is_some() && paths.is_some() {
        return Err(Fault::invalid("a full VM is packed as a whole disk, so it takes no paths"));
    }
    let job = Job::new(shard, sandbox, request)?;
    let _busy = call.unless_failed(sandbox.begin_call(shard)).await?;
    let turn = async { shard.sandboxes.packs.acquire().await.map_err(Fault::internal) };
    let _turn = call.unless_failed(sandbox.unless_ended(turn)).await?;

    let cancelled = Arc::new(AtomicBool::new(false));
    let heard = cancelled.clone();
    let watch = async {
        call.failed().await;
        cancelled.store(true, Ordering::Relaxed);
        future::pending().await
    };
    let publish = async {
        let Some(guest) = Guest::of(shard, sandbox) else {
            let snapshot = take_snapshot(shard, sandbox).await?;
            return on_own_thread(move || job.read(&snapshot, &heard)).await;
        };
        let _awake = rest::stay_awake(shard, sandbox).await?;
        // Its clock stands still with it, so its commands lose no time.
        if let Some(full) = full {
            let kept = dsec_image::disk::layers_to_keep(&job.layers);
            let publish = move |changes| job.publish_disk(kept, changes, &heard);
            return full.with_disk(call, kept.try_into().map_err(Fault::internal)?, publish).await;
        }
        let request =
            ReadChanges { paths, workdir: sandbox.image.config.workdir.clone(), max_bytes: job.max_bytes };
        let read = guest.with_changes(request, move |tar| job.publish(tar, &heard));
        sandbox.standstill.during(&shard.timer, read).await
    };
    let image = future::or(watch, publish).await?;
    info!(sandbox = %sandbox.id, image = image.name, "packed");
    Ok(images::describe_image(&image))
}

async fn take_snapshot(shard: &Shard, sandbox: &Sandbox) -> Result<Snapshot> {
    let (settings, id) = (shard.settings.clone(), sandbox.id.to_string());
    let take = on_own_thread(move || {
        Snapshot::take(&settings.site, &id).map_err(|error| Fault::new(Code::Unavailable, error.to_string()))
    });
    let taken = sandbox.standstill.during(&shard.timer, take).await;
    let taken = taken.or_else(|fault| shard.disk.check_now(&shard.settings.site).and(Err(fault)));
    taken.map_err(|fault| sandbox.epitaph.get().cloned().unwrap_or(fault))
}

/// What a thread needs to turn a snapshot into an image.
struct Job {
    store: Store,
    project: String,
    name: String,
    selection: Option<Selection>,
    layers: Vec<Layer>,
    config: Config,
    /// All that the sandbox could hold without sparse files.
    max_bytes: u64,
}

impl Job {
    fn new(shard: &Shard, sandbox: &Sandbox, request: PackDiff) -> Result<Self> {
        let Image { layers, config, .. } = sandbox.image.clone();
        let select = |paths: Vec<_>| Selection::new(&paths, config.workdir.as_deref().unwrap_or("/"));
        let image_bytes: u64 = layers.iter().map(|layer| layer.size_bytes).sum();
        Ok(Self {
            store: shard.images.store().clone(),
            project: sandbox.project().to_owned(),
            name: request.name,
            selection: request.paths.map(select).transpose().map_err(Fault::invalid)?,
            config: request.config.map_or(Ok(config), |config| images::config_from_wire(*config))?,
            max_bytes: (sandbox.description.disk_limit_mb << 20) + image_bytes,
            layers,
        })
    }

    fn read(self, snapshot: &Snapshot, cancelled: &AtomicBool) -> Result<Image> {
        match self.selection.clone() {
            Some(selection) => {
                let digests: Vec<_> = self.layers.iter().map(|layer| layer.digest.to_string()).collect();
                let tar = snapshot.view(&digests, selection, self.max_bytes).map_err(unreadable)?;
                self.publish(Some(tar), cancelled)
            }
            None => {
                let tar = snapshot.changes(self.max_bytes).map_err(unreadable)?;
                self.publish(tar, cancelled)
            }
        }
    }

    /// With no tar, nothing has changed.
    fn publish(self, tar: Option<impl Read>, cancelled: &AtomicBool) -> Result<Image> {
        let Self { store, project, name, selection, layers, config, .. } = self;
        let below = if selection.is_some() { Vec::new() } else { layers };
        let published = match tar {
            Some(mut tar) => {
                store.add_layer(&project, &name, &below, Cancellable { tar: &mut tar, cancelled }, config)
            }
            None => {
                check_wanted(cancelled).map_err(unreadable)?;
                store.name_layers(&project, &name, below, config)
            }
        };
        published.map_err(not_published)
    }

    fn publish_disk(self, kept: usize, changes: Option<impl Read>, cancelled: &AtomicBool) -> Result<Image> {
        let Some(mut changes) = changes else { return self.publish(None::<io::Empty>, cancelled) };
        let changes = Cancellable { tar: &mut changes, cancelled };
        let published =
            self.store.add_disk_layer(&self.project, &self.name, &self.layers[..kept], changes, self.config);
        published.map_err(not_published)
    }
}

fn not_published(error: dsec_image::Error) -> Fault {
    match error {
        dsec_image::Error::Input(error) => unreadable(error),
        dsec_image::Error::BadArchive(why) => Fault::invalid(format!("cannot pack the sandbox: {why}")),
        error => images::fault(error),
    }
}

/// A tar that breaks off once nobody wants it. The store publishes none that does.
struct Cancellable<'a> {
    tar: &'a mut dyn Read,
    cancelled: &'a AtomicBool,
}

impl Read for Cancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        check_wanted(self.cancelled).and_then(|()| self.tar.read(buffer))
    }
}

fn check_wanted(cancelled: &AtomicBool) -> io::Result<()> {
    if cancelled.load(Ordering::Relaxed) { Err(io::Error::other("the call was cancelled")) } else { Ok(()) }
}

fn unreadable(error: io::Error) -> Fault {
    let refused = error.kind() == io::ErrorKind::InvalidInput;
    let code = if refused { Code::InvalidArgument } else { Code::Unavailable };
    Fault::new(code, format!("cannot pack the sandbox: {error}"))
}
