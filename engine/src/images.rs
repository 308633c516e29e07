//! A shard's way to the store. All of it blocks, and so happens off the shard.

use std::io::{self, Read};

use dsec_image::{Config, ErrorKind, Image, Store};
use dsec_proto::message::{Chunk, Create, Done, ImageInfo, ImportImage};
use dsec_proto::{Body, Call, Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Semaphore, mpsc};
use tracing::info;

use crate::runtime::{offload, on_own_thread};
use crate::sandbox::plan::check_defaults;

/// The project of all that a lone node holds.
pub const DEFAULT_PROJECT: &str = "default";

/// On each shard. Further ones wait their turn.
const MAX_IMPORTS: usize = 2;

#[derive(Debug)]
pub struct Images {
    store: Store,
    imports: Semaphore,
}

impl Images {
    pub fn new(store: Store) -> Self {
        Self { store, imports: Semaphore::new(MAX_IMPORTS) }
    }

    /// Answers the requests that concern images alone.
    pub async fn answer(&self, call: &Call, request: Body) -> Result<Body> {
        Ok(match request {
            Body::ImportImage(request) => self.import(call, *request).await?.into(),
            Body::ListImages(_) => self.list(call).await?.into(),
            Body::RemoveImage(request) => self.remove(request.name).await?.into(),
            other => return Err(other.unexpected()),
        })
    }

    /// The layers and configuration of the sandbox that `request` asks for.
    pub async fn compose(&self, request: &Create) -> Result<Image> {
        let (store, name) = (self.store.clone(), request.image.clone());
        offload(move || store.image(DEFAULT_PROJECT, &name)).await.map_err(fault)
    }

    pub async fn import(&self, call: &Call, request: ImportImage) -> Result<ImageInfo> {
        let (config, name) = (image_config(&request)?, request.name);
        let _permit =
            call.unless_failed(async { self.imports.acquire().await.map_err(Fault::internal) }).await?;

        let (chunks, incoming) = mpsc::channel(4);
        let store = self.store.clone();
        let upload = Upload { incoming, current: io::Cursor::default(), complete: false };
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

    pub async fn remove(&self, name: String) -> Result<Done> {
        let store = self.store.clone();
        on_own_thread(move || store.remove(DEFAULT_PROJECT, &name).map_err(fault)).await.map(|()| Done {})
    }
}

pub fn image_config(request: &ImportImage) -> Result<Config> {
    check_defaults(&request.env, request.user.as_deref(), request.workdir.as_deref())?;
    let env = request.env.iter().map(|pair| format!("{}={}", pair.name, pair.value)).collect();
    Ok(Config { env, workdir: request.workdir.clone(), user: request.user.clone() })
}

pub fn describe_image(image: &Image) -> ImageInfo {
    ImageInfo {
        name: image.name.clone(),
        layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
        size_bytes: image.layers.iter().map(|layer| layer.size_bytes).sum(),
        stored_bytes: image.layers.iter().map(|layer| layer.stored_bytes).sum(),
        created_unix_s: image.created_unix_s,
        config: None,
    }
}

pub fn fault(error: dsec_image::Error) -> Fault {
    let code = match error.kind() {
        ErrorKind::NotFound => Code::ImageNotFound,
        ErrorKind::InvalidName => Code::InvalidArgument,
        ErrorKind::BadArchive | ErrorKind::Corrupt => Code::BadImage,
        ErrorKind::DiskFull => Code::DiskFull,
        ErrorKind::Io => Code::Unavailable,
    };
    Fault::new(code, error.to_string())
}

/// A client's upload as a blocking reader. `None` marks its end, so one that is cut off is an error.
struct Upload {
    incoming: mpsc::Receiver<Option<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    complete: bool,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.current.read(buffer)?;
            if length > 0 || buffer.is_empty() || self.complete {
                return Ok(length);
            }
            match self.incoming.blocking_recv().ok_or_else(|| io::Error::other("the upload was cut off"))? {
                Some(bytes) => self.current = io::Cursor::new(bytes),
                None => self.complete = true,
            }
        }
    }
}
