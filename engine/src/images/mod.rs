//! A shard's way to the store. All of it blocks, and so happens off the shard.

mod compose;
pub mod flights;
mod upload;
mod wire;

use dsec_image::{DefaultRegistry, Error, Image, Reuse, Store};
use dsec_proto::message::{Chunk, Collected, Done, FindImage, ImageInfo, ImportImage, Pull, TagImage};
use dsec_proto::{Body, Call, Fault, Result};
use futures_lite::future;
use tokio::sync::{Semaphore, mpsc};
use tracing::{info, warn};

use crate::runtime::{offload_lookup, on_own_thread};
use flights::Flights;

pub use upload::Upload;
pub use wire::{config_from_wire, describe_image, fault, image_config};

/// The project of all that a lone node holds.
pub const DEFAULT_PROJECT: &str = "default";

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
        Ok(match request {
            Body::ImportImage(request) => self.import(call, *request).await?.into(),
            Body::ListImages(_) => self.list(call).await?.into(),
            Body::RemoveImage(request) => self.remove(request.name).await?.into(),
            Body::FindImage(request) => {
                describe_image(&call.unless_failed(self.find(*request)).await?).into()
            }
            Body::TagImage(request) => self.tag(*request).await?.into(),
            Body::CollectGarbage(_) => self.collect_garbage().await?.into(),
            other => return Err(other.unexpected()),
        })
    }

    async fn find(&self, FindImage { name, pull }: FindImage) -> Result<Image> {
        match pull {
            Pull::Never => self.look_up(name).await.map_err(fault),
            Pull::IfMissing => self.find_or_pull(name).await,
            Pull::Always => self.pull(name, Pull::Always).await,
            Pull(other) => Err(Fault::invalid(format!("this node knows no pull policy {other}"))),
        }
    }

    async fn look_up(&self, name: String) -> Result<Image, Error> {
        let store = self.store().clone();
        offload_lookup(move || store.find(DEFAULT_PROJECT, &name)).await
    }

    async fn find_or_pull(&self, name: String) -> Result<Image> {
        match self.look_up(name.clone()).await {
            Err(Error::ImageNotFound { .. }) if self.registry.pulls_implicitly() => {
                self.pull(name, Pull::IfMissing).await
            }
            found => found.map_err(fault),
        }
    }

    async fn pull(&self, name: String, policy: Pull) -> Result<Image> {
        let (store, registry) = (self.store.clone(), self.registry.clone());
        let key = name.strip_suffix(":latest").unwrap_or(&name).to_owned();
        let pull = move || {
            // A pull of this name may have ended since the caller looked.
            if policy == Pull::IfMissing
                && let Ok(image) = store.find(DEFAULT_PROJECT, &name)
            {
                return Ok(image);
            }
            let reuse = if policy == Pull::Always { Reuse::IfIntact } else { Reuse::IfPresent };
            let pulled = store.pull(DEFAULT_PROJECT, &name, &registry, reuse).map_err(fault);
            pulled
                .inspect(|_| info!(image = name, "pulled"))
                .inspect_err(|fault| warn!(image = name, %fault, "not pulled"))
        };
        PULLS.join(key, pull).await
    }

    async fn tag(&self, TagImage { source, name, config }: TagImage) -> Result<ImageInfo> {
        let (store, config) =
            (self.store.clone(), config.map(|config| config_from_wire(*config)).transpose()?);
        let image = on_own_thread(move || store.tag(DEFAULT_PROJECT, &source, &name, config).map_err(fault));
        Ok(describe_image(&image.await?))
    }

    pub async fn import(&self, call: &Call, request: ImportImage) -> Result<ImageInfo> {
        let (config, name) = (image_config(&request)?, request.name);
        let _permit =
            call.unless_failed(async { self.imports.acquire().await.map_err(Fault::internal) }).await?;

        let (chunks, incoming) = mpsc::channel(4);
        let store = self.store.clone();
        let upload = Upload::new(incoming);
        let convert =
            on_own_thread(move || store.import(DEFAULT_PROJECT, &name, upload, config).map_err(fault));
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

    pub async fn list(&self, call: &Call) -> Result<Done> {
        let store = self.store.clone();
        for image in on_own_thread(move || store.images(DEFAULT_PROJECT).map_err(fault)).await? {
            call.send(describe_image(&image)).await?;
        }
        Ok(Done {})
    }

    async fn collect_garbage(&self) -> Result<Collected> {
        let store = self.store.clone();
        let freed = on_own_thread(move || store.collect_all_garbage().map_err(fault)).await?;
        Ok(Collected { layers: freed.layers.into(), stored_bytes: freed.stored_bytes })
    }

    pub async fn remove(&self, name: String) -> Result<Done> {
        let store = self.store.clone();
        on_own_thread(move || store.remove(DEFAULT_PROJECT, &name).map_err(fault)).await.map(|()| Done {})
    }
}
