//! A shard's way to the store. All of it blocks, and so happens off the shard.

mod compose;
pub mod flights;
mod lookup;
mod recent;
mod upload;
mod wire;

use dsec_image::{DefaultRegistry, Error, Image, Reuse, Store};
use dsec_proto::message::{Chunk, Collected, Done, FindImage, ImageInfo, ImportImage, Pull, TagImage};
use dsec_proto::{Body, Call, Fault, Result, project};
use futures_lite::future;
use tokio::sync::{Semaphore, mpsc};
use tracing::{info, warn};

use crate::runtime::on_own_thread;
use flights::Flights;

pub use compose::Parts;
pub use lookup::look_into;
pub use recent::Recent;
pub use upload::Upload;
pub use wire::{config_from_wire, config_to_wire, describe_image, fault, image_config};

/// The folder of the root in which objects wait to go to a bucket.
pub const UPLOADS: &str = "uploads";
/// On each shard. Further ones wait their turn.
const MAX_IMPORTS: usize = 2;

static PULLS: Flights<Image> = Flights::new("pulls");

#[derive(Debug)]
pub struct Images {
    store: Store,
    registry: DefaultRegistry,
    imports: Semaphore,
}

impl Images {
    pub fn new(store: Store) -> Self {
        Self { store, registry: DefaultRegistry::from_env(), imports: Semaphore::new(MAX_IMPORTS) }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Answers the requests that concern images alone.
    pub async fn answer(&self, call: &Call, request: Body) -> Result<Body> {
        let project = project::of(call).to_owned();
        Ok(match request {
            Body::ImportImage(request) => self.import(call, project, *request).await?.into(),
            Body::ListImages(_) => self.list(call, project).await?.into(),
            Body::RemoveImage(request) => self.remove(project, request.name).await?.into(),
            Body::FindImage(request) => {
                describe_image(&call.unless_failed(self.find(&project, *request)).await?).into()
            }
            Body::TagImage(request) => self.tag(project, *request).await?.into(),
            Body::CollectGarbage(_) => self.collect_garbage().await?.into(),
            other => return Err(other.unexpected()),
        })
    }

    async fn find(&self, project: &str, FindImage { name, pull }: FindImage) -> Result<Image> {
        match pull {
            Pull::Never => self.look_up(project, name).await.map_err(fault),
            Pull::IfMissing => self.find_or_pull(project, name).await,
            Pull::Always => self.pull(project, name, Pull::Always).await,
            Pull(other) => Err(Fault::invalid(format!("this node knows no pull policy {other}"))),
        }
    }

    async fn look_up(&self, project: &str, name: String) -> Result<Image, Error> {
        let project = project.to_owned();
        look_into(&self.store, move |store| store.find(&project, &name)).await
    }

    async fn find_or_pull(&self, project: &str, name: String) -> Result<Image> {
        match self.look_up(project, name.clone()).await {
            Err(Error::ImageNotFound { .. }) if self.registry.pulls_implicitly() => {
                self.pull(project, name, Pull::IfMissing).await
            }
            found => found.map_err(fault),
        }
    }

    async fn pull(&self, project: &str, name: String, policy: Pull) -> Result<Image> {
        let (store, registry, project) = (self.store.clone(), self.registry.clone(), project.to_owned());
        let key = format!("{project} {}", name.strip_suffix(":latest").unwrap_or(&name));
        let pull = move || {
            // A pull of this name may have ended since the caller looked.
            if policy == Pull::IfMissing
                && let Ok(image) = store.find(&project, &name)
            {
                return Ok(image);
            }
            let reuse = if policy == Pull::Always { Reuse::IfIntact } else { Reuse::IfPresent };
            let pulled = store.pull(&project, &name, &registry, reuse).map_err(fault);
            pulled
                .inspect(|_| info!(image = name, "pulled"))
                .inspect_err(|fault| warn!(image = name, %fault, "not pulled"))
        };
        PULLS.join(key, pull).await
    }

    async fn tag(&self, project: String, TagImage { source, name, config }: TagImage) -> Result<ImageInfo> {
        let (store, config) =
            (self.store.clone(), config.map(|config| config_from_wire(*config)).transpose()?);
        let image = on_own_thread(move || store.tag(&project, &source, &name, config).map_err(fault));
        Ok(describe_image(&image.await?))
    }

    async fn import(&self, call: &Call, project: String, request: ImportImage) -> Result<ImageInfo> {
        let (config, name) = (image_config(&request)?, request.name);
        let _permit =
            call.unless_failed(async { self.imports.acquire().await.map_err(Fault::internal) }).await?;

        let (chunks, incoming) = mpsc::channel(4);
        let store = self.store.clone();
        let upload = Upload::new(incoming);
        let convert = on_own_thread(move || store.import(&project, &name, upload, config).map_err(fault));
        let feed = async {
            while let Some(Chunk { data, .. }) = call.next_item().await? {
                let _ = chunks.send(Some(data)).await;
            }
            let _ = chunks.send(None).await;
            future::pending().await
        };
        let image = future::or(convert, feed).await?;
        info!(image = image.name, "imported");
        Ok(describe_image(&image))
    }

    async fn list(&self, call: &Call, project: String) -> Result<Done> {
        let store = self.store.clone();
        for image in on_own_thread(move || store.images(&project).map_err(fault)).await? {
            call.send(describe_image(&image)).await?;
        }
        Ok(Done {})
    }

    async fn collect_garbage(&self) -> Result<Collected> {
        let store = self.store.clone();
        let freed = on_own_thread(move || store.collect_all_garbage().map_err(fault)).await?;
        Ok(Collected { layers: freed.layers.into(), stored_bytes: freed.stored_bytes })
    }

    async fn remove(&self, project: String, name: String) -> Result<Done> {
        let store = self.store.clone();
        on_own_thread(move || store.remove(&project, &name).map_err(fault)).await.map(|()| Done {})
    }
}
