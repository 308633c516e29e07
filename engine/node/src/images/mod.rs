//! A shard's way to the store. All of it blocks, and so happens off the shard.

mod compose;
pub mod flights;
mod lookup;
mod pulls;
mod recent;
mod upload;
pub mod uses;
mod view;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use dsec_image::{Error, Image, Registries, Store};
use dsec_proto::message::{Chunk, Collected, Done, FindImage, ImageInfo, ImportImage, Pull, TagImage};
use dsec_proto::{Body, Call, Fault, Result};
use futures_lite::future;
use tokio::sync::{Notify, Semaphore, mpsc};
use tracing::info;

use crate::config::registries;
use crate::runtime::on_own_thread;
use uses::InUse;
use view::View;

pub use compose::Parts;
pub use lookup::look_into;
pub use recent::Recent;
pub use upload::Upload;
pub use view::Requester;
pub use wire::{config_from_wire, config_to_wire, describe_image, describe_listed, fault, image_config};

/// The folder of the root in which objects wait to go to a bucket.
pub const UPLOADS: &str = "uploads";
/// On each shard. Further ones wait their turn.
const MAX_IMPORTS: usize = 2;
/// Nodes come across a name with a longer time to live by themselves.
const SHORT_TTL: Duration = Duration::from_mins(2);

/// A name has been removed, or will soon expire.
pub static STORE_CHANGED: Notify = Notify::const_new();

/// For an image that has been published or used.
pub fn expect_expiry(image: &Image) {
    if image.ttl().is_some_and(|ttl| ttl < SHORT_TTL) {
        STORE_CHANGED.notify_one();
    }
}

#[derive(Debug)]
pub struct Images {
    store: Store,
    node_id: u32,
    of_operator: Arc<Registries>,
    of_others: Arc<Registries>,
    imports: Semaphore,
}

impl Images {
    pub fn new(store: Store, node_id: u32, config: &registries::Config) -> Self {
        let all = Registries::from_env();
        let of_others = all.confined(config.allowed.as_deref(), &config.allowed_with_credentials).into();
        Self { store, node_id, of_operator: all.into(), of_others, imports: Semaphore::new(MAX_IMPORTS) }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Answers the requests that concern images alone.
    pub async fn answer(&self, call: &Call, request: Body) -> Result<Body> {
        let requester = Requester::of(call);
        let project = requester.project.to_owned();
        Ok(match request {
            Body::ImportImage(request) => self.import(call, project, *request).await?.into(),
            Body::ListImages(_) => self.list(call, requester).await?.into(),
            Body::RemoveImage(request) => self.remove(project, request.name).await?.into(),
            Body::FindImage(request) => {
                describe_image(&call.unless_failed(self.find(requester, *request)).await?).into()
            }
            Body::TagImage(request) => self.tag(requester, *request).await?.into(),
            Body::CollectGarbage(_) => self.collect_garbage().await?.into(),
            other => return Err(other.unexpected()),
        })
    }

    /// For an image that was not found by its name.
    pub fn check_use(&self, requester: Requester<'_>, image: &Image) -> Result<()> {
        self.view(requester).registries.check_use(&image.name, &image.config).map_err(fault)
    }

    pub fn view(&self, requester: Requester<'_>) -> View {
        let registries = if requester.is_operator { &self.of_operator } else { &self.of_others };
        View { store: self.store.clone(), project: requester.project.into(), registries: registries.clone() }
    }

    async fn find(&self, requester: Requester<'_>, FindImage { name, pull }: FindImage) -> Result<Image> {
        match pull {
            Pull::Never => self.look_up(requester, name).await.map_err(fault),
            Pull::IfMissing => self.find_or_pull(requester, name).await,
            Pull::Always => pulls::always(self.view(requester), requester, name).await,
            Pull(other) => Err(Fault::invalid(format!("this node knows no pull policy {other}"))),
        }
    }

    async fn look_up(&self, requester: Requester<'_>, name: String) -> Result<Image, Error> {
        let view = self.view(requester);
        look_into(&self.store, move || view.find(&name)).await
    }

    async fn find_or_pull(&self, requester: Requester<'_>, name: String) -> Result<Image> {
        match self.look_up(requester, name.clone()).await {
            Err(Error::ImageNotFound { .. }) if self.of_operator.pulls_implicitly() => {
                pulls::if_missing(self.view(requester), requester, name).await
            }
            found => found.map_err(fault),
        }
    }

    async fn tag(
        &self,
        requester: Requester<'_>,
        TagImage { source, name, config }: TagImage,
    ) -> Result<ImageInfo> {
        let (view, config) =
            (self.view(requester), config.map(|config| config_from_wire(*config)).transpose()?);
        let used = source.clone();
        let image = on_own_thread(move || view.tag(&source, &name, config).map_err(fault)).await?;
        // This is how a build takes its bases and its cached steps.
        drop(InUse::found(requester.project, [used.as_str()]));
        Ok(describe_image(&image))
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

    async fn list(&self, call: &Call, requester: Requester<'_>) -> Result<Done> {
        let (view, node) = (self.view(requester), self.node_id);
        let list = move || {
            // So that it shows this node's latest uses. A store that takes no write can still be listed.
            let _ = uses::report(&view.store, node);
            view.list().map_err(fault)
        };
        for image in on_own_thread(list).await? {
            call.send(describe_listed(&image)).await?;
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
        on_own_thread(move || store.remove(&project, &name).map_err(fault)).await?;
        STORE_CHANGED.notify_one();
        Ok(Done {})
    }
}
