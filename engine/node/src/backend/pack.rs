//! A running sandbox's files as an image: for a `PackDiff` call, and for the forks of a backend that copies no
//! processes.

use std::io::{self, Read};
use std::time::Duration;

use dsec_container::snapshot::Selection;
use dsec_image::{Config, Image, Layer, Store};
use dsec_proto::message::{PackDiff, duration};
use dsec_proto::project::TEMPORARY_PREFIX;
use dsec_proto::{Fault, Result};
use tokio::sync::SetOnce;
use tracing::warn;

use super::context::Description;
use super::interface::Cancellation;
use crate::host::Host;
use crate::images;
use crate::layers::Held;
use crate::runtime::on_own_thread;
use crate::state::now_unix_s;

/// What a thread needs to turn a snapshot into an image. Its functions block.
#[derive(Debug)]
pub struct Job {
    project: String,
    name: String,
    config: Config,
    ttl: Option<Duration>,
    /// As they were asked for, and as they are understood.
    pub paths: Option<(Vec<String>, Selection)>,
    pub layers: Vec<Layer>,
    /// All the data that the sandbox could hold.
    pub max_bytes: u64,
    pub cancellation: Cancellation,
}

impl Job {
    pub fn new(sandbox: &Description, request: PackDiff, cancellation: Cancellation) -> Result<Self> {
        let Image { layers, config, .. } = sandbox.image.clone();
        let workdir = config.workdir.as_deref().unwrap_or("/");
        let select = |paths: Vec<_>| Selection::new(&paths, workdir).map(|selection| (paths, selection));
        let image_bytes: u64 = layers.iter().map(|layer| layer.size_bytes).sum();
        let paths = request.paths.map(select).transpose().map_err(Fault::invalid)?;
        let mut config = request.config.map_or(Ok(config), |config| images::config_from_wire(*config))?;
        config.labels.extend(request.labels.into_iter().flatten().map(|pair| (pair.name, pair.value)));
        dsec_image::private::inherit(&mut config, &sandbox.image.config);
        Ok(Self {
            project: sandbox.project.clone(),
            name: request.name,
            paths,
            config,
            ttl: request.ttl_s.map(|seconds| duration("ttl", seconds)).transpose()?,
            max_bytes: (sandbox.spec.disk_limit_mb << 20) + image_bytes,
            layers,
            cancellation,
        })
    }

    /// With no tar, nothing has changed.
    pub fn publish(self, store: &Store, tar: Option<impl Read>) -> Result<Image> {
        let Self { project, name, paths, layers, config, cancellation, ttl, .. } = self;
        let store = store.with_ttl(ttl);
        let below = if paths.is_some() { Vec::new() } else { layers };
        let published = match tar {
            Some(mut tar) => {
                store.add_layer(&project, &name, &below, Cancellable(&mut tar, &cancellation), config)
            }
            None => {
                check_wanted(&cancellation).map_err(Fault::of_pack)?;
                store.name_layers(&project, &name, below, config)
            }
        };
        published.map_err(not_published)
    }

    /// `changes` are all that the disk has over its lowest `kept` layers.
    pub fn publish_disk(self, store: &Store, kept: usize, changes: Option<impl Read>) -> Result<Image> {
        let Some(mut changes) = changes else { return self.publish(store, None::<io::Empty>) };
        let changes = Cancellable(&mut changes, &self.cancellation);
        store
            .with_ttl(self.ttl)
            .add_disk_layer(&self.project, &self.name, &self.layers[..kept], changes, self.config)
            .map_err(not_published)
    }
}

/// Has `pack` publish all of a sandbox, under a name that lasts only until the layers are held.
pub async fn for_forks(
    host: &Host,
    sandbox: &Description,
    cancellation: Cancellation,
    pack: impl AsyncFnOnce(Job) -> Result<Image>,
) -> Result<(Image, Held)> {
    // By the time in it, the name expires if this engine is killed.
    let name =
        format!("{TEMPORARY_PREFIX}{:.0}-{:016x}", now_unix_s(), getrandom::u64().map_err(Fault::internal)?);
    let image =
        pack(Job::new(sandbox, PackDiff { name: name.clone(), ..PackDiff::default() }, cancellation)?)
            .await?;
    let held = host.layers.hold(&image.layers).await;
    let (store, project) = (host.images.store().clone(), sandbox.project.clone());
    if let Err(fault) = on_own_thread(move || store.remove(&project, &name).map_err(images::fault)).await {
        warn!(%fault, "cannot remove a fork's snapshot");
    }
    Ok((Image { name: sandbox.image.name.clone(), ..image }, held?))
}

pub fn not_published(error: dsec_image::Error) -> Fault {
    match error {
        dsec_image::Error::Input(error) => Fault::of_pack(error),
        dsec_image::Error::BadArchive(why) => {
            Fault::of_pack(io::Error::new(io::ErrorKind::InvalidInput, why))
        }
        error => images::fault(error),
    }
}

/// A tar that breaks off once nobody wants it. The store publishes none that does.
struct Cancellable<'a>(&'a mut dyn Read, &'a SetOnce<()>);

impl Read for Cancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        check_wanted(self.1).and_then(|()| self.0.read(buffer))
    }
}

fn check_wanted(cancellation: &SetOnce<()>) -> io::Result<()> {
    if cancellation.initialized() { Err(io::Error::other("the call was cancelled")) } else { Ok(()) }
}
