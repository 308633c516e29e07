//! A shard's way to the store. All of it blocks, and so happens off the shard.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Read};
use std::rc::Rc;
use std::sync::Arc;

use dsec_image::{Config, Digest, ErrorKind, Image, Store};
use dsec_proto::message::{Chunk, Done, ImageInfo, ImportImage};
use dsec_proto::{Call, Code, Fault, Result};
use futures_lite::future;
use tokio::sync::{Mutex, Semaphore, mpsc};
use tracing::info;

use crate::node::Settings;
use crate::runtime::{offload, on_own_thread};
use crate::sandbox::plan::check_defaults;

/// The project of all that a lone node holds.
pub const DEFAULT_PROJECT: &str = "default";

/// On each shard. Further ones wait their turn.
const MAX_IMPORTS: usize = 2;

#[derive(Debug)]
pub struct Images {
    store: Store,
    settings: Arc<Settings>,
    imports: Semaphore,
    /// So that a thousand creates of a new image take one thread on each shard, and not one each.
    mounting: RefCell<HashMap<Digest, Rc<Mutex<()>>>>,
}

impl Images {
    pub async fn open(settings: &Arc<Settings>) -> Result<Self> {
        let directory = settings.store.clone();
        let store = offload(move || Store::open(&directory)).await.map_err(fault)?;
        Ok(Self {
            store,
            settings: settings.clone(),
            imports: Semaphore::new(MAX_IMPORTS),
            mounting: RefCell::default(),
        })
    }

    /// Looks an image up, and mounts those of its layers that the node has not used yet.
    pub async fn ready(&self, name: &str) -> Result<Image> {
        let (store, name) = (self.store.clone(), name.to_owned());
        let image = offload(move || store.image(DEFAULT_PROJECT, &name)).await.map_err(fault)?;
        for layer in &image.layers {
            self.mount(layer.digest).await?;
        }
        Ok(image)
    }

    async fn mount(&self, digest: Digest) -> Result<()> {
        let name = digest.to_string();
        if self.settings.site.has_layer(&name) {
            return Ok(());
        }
        let turns = self.mounting.borrow_mut().entry(digest).or_default().clone();
        let _turn = turns.lock().await;
        if self.settings.site.has_layer(&name) {
            return Ok(());
        }
        let (store, settings) = (self.store.clone(), self.settings.clone());
        on_own_thread(move || {
            let _turn_among_shards = settings.site.lock_layer(&name).map_err(Fault::internal)?;
            if settings.site.has_layer(&name) {
                return Ok(());
            }
            let file = settings.cache.join(format!("{name}.erofs"));
            if !file.exists() {
                store.extract(&digest, &file).map_err(fault)?;
            }
            settings.site.mount_layer(&name, &file).map_err(Fault::internal)
        })
        .await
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
    }
}

fn fault(error: dsec_image::Error) -> Fault {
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
