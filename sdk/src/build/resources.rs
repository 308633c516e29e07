//! What a build has on the node: one sandbox at a time, the images that it is building on, and the step cache.

use std::collections::HashMap;

use dsec_proto::Code;
use dsec_proto::message::{Create, FindImage, ImageConfig, ImageInfo, PackDiff, Pull, TagImage};

use super::BUILD_CACHE_PREFIX;
use super::key::Key;
use crate::args::ImageArgs;
use crate::client::Client;
use crate::error::Result;
use crate::options::ContainerArgs;
use crate::sandbox::Sandbox;
use crate::temporary::TemporaryName;

/// If the builder is killed, its sandbox goes this much later.
const SANDBOX_TTL_S: f64 = 300.0;

/// Layers under a name that is this build's own. Another build may move a tag or replace a cached step at any
/// time, and the layers in a key must be those that the step really ran on.
#[derive(Clone, Debug)]
pub struct Snapshot {
    name: String,
    pub layers: Vec<String>,
}

#[derive(Debug)]
pub struct Resources {
    client: Client,
    sandbox: Option<Sandbox>,
    names: Vec<TemporaryName>,
    /// Those that this build has saved, by their keys.
    cache_mounts: HashMap<String, Snapshot>,
}

impl Resources {
    pub fn new(client: Client) -> Self {
        Self { client, sandbox: None, names: Vec::new(), cache_mounts: HashMap::new() }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Fails if no image could have that name.
    pub async fn check_name(&self, name: &str) -> Result<()> {
        match self.client.ask::<ImageInfo>(FindImage { name: name.into(), pull: Pull::Never }).await {
            Err(error) if !matches!(error.fault.code, Code::ImageNotFound | Code::BadImage) => Err(error),
            _ => Ok(()),
        }
    }

    /// An image of the store or of a registry, or `scratch`.
    pub async fn base(&mut self, reference: &str, pulls: bool) -> Result<(Snapshot, ImageConfig)> {
        if reference == "scratch" {
            return Ok((self.scratch().await?, ImageConfig::default()));
        }
        let request = FindImage {
            name: reference.to_owned(),
            pull: if pulls { Pull::Always } else { Pull::IfMissing },
        };
        let found: ImageInfo = self.client.ask(request).await?;
        Ok((self.pin(found.name).await?, found.config.map(|config| *config).unwrap_or_default()))
    }

    /// What the step gave when it last ran on `parent`.
    pub async fn cached(&mut self, parent: &Snapshot, step: &Key) -> Result<Option<Snapshot>> {
        self.pin_if_present(cache_name(parent, step)).await
    }

    /// What the last step that mounted this cache left in it, at the path where that had it.
    pub async fn cache_mount(&mut self, cache: &Key, only_own: bool) -> Result<Option<Snapshot>> {
        match self.cache_mounts.get(&cache.to_hex()) {
            // Another build may have replaced the shared one, and a step counts on what the last has left.
            Some(own) => Ok(Some(own.clone())),
            None if only_own => Ok(None),
            None => self.pin_if_present(cache_mount_name(cache)).await,
        }
    }

    pub async fn save_cache_mount(&mut self, sandbox: &Sandbox, cache: &Key, path: &str) -> Result<()> {
        let snapshot = self.pack(sandbox, Some(vec![path.to_owned()])).await?;
        self.publish(&snapshot, cache_mount_name(cache), ImageConfig::default()).await?;
        self.cache_mounts.insert(cache.to_hex(), snapshot);
        Ok(())
    }

    pub async fn pack(&mut self, sandbox: &Sandbox, paths: Option<Vec<String>>) -> Result<Snapshot> {
        let (id, name) = (sandbox.id().to_owned(), self.new_name());
        let request =
            PackDiff { sandbox: id, name, paths, config: Some(Box::default()), ..PackDiff::default() };
        let ImageInfo { name, layers, .. } = self.client.ask(request).await?;
        Ok(Snapshot { name, layers })
    }

    async fn pin_if_present(&mut self, name: String) -> Result<Option<Snapshot>> {
        match self.pin(name).await {
            Err(error) if error.fault.code == Code::ImageNotFound => Ok(None),
            pinned => pinned.map(Some),
        }
    }

    /// A snapshot has no configuration, so `request` has all of the sandbox's.
    pub async fn start(&mut self, snapshot: &Snapshot, request: Create) -> Result<Sandbox> {
        let request =
            Create { image: snapshot.name.clone(), ttl_running_stop_s: Some(SANDBOX_TTL_S), ..request };
        Ok(self.sandbox.insert(self.client.run_container(ContainerArgs { request }).await?).clone())
    }

    /// Ends a step: packs its sandbox, caches the result, and stops what it left running.
    pub async fn commit(&mut self, sandbox: &Sandbox, parent: &Snapshot, step: &Key) -> Result<Snapshot> {
        let snapshot = self.pack(sandbox, None).await?;
        self.publish(&snapshot, cache_name(parent, step), ImageConfig::default()).await?;
        self.stop_sandbox().await?;
        Ok(snapshot)
    }

    pub async fn publish(&self, snapshot: &Snapshot, name: String, config: ImageConfig) -> Result<ImageInfo> {
        let request = TagImage { source: snapshot.name.clone(), name, config: Some(config.into()) };
        self.client.ask(request).await
    }

    pub async fn stop_sandbox(&mut self) -> Result<()> {
        if let Some(sandbox) = &self.sandbox {
            sandbox.stop().await?;
        }
        self.sandbox = None;
        Ok(())
    }

    /// What a failure here leaves goes with its time to live, or in a later collection.
    pub async fn clear(mut self) {
        let _ = self.stop_sandbox().await;
        for name in &mut self.names {
            let _ = name.remove().await;
        }
    }

    async fn scratch(&mut self) -> Result<Snapshot> {
        let empty_root = |out: &mut dyn std::io::Write| {
            let (mut tar, mut root) = (tar::Builder::new(out), tar::Header::new_gnu());
            root.set_entry_type(tar::EntryType::Directory);
            root.set_mode(0o755);
            root.set_uid(0);
            root.set_gid(0);
            root.set_size(0);
            tar.append_data(&mut root, ".", std::io::empty())?;
            tar.finish()
        };
        let args = ImageArgs::new(self.new_name());
        let image = self.client.retry(|_, _| self.client.import_image(args.clone(), empty_root)).await?;
        Ok(Snapshot { name: image.name, layers: image.layers })
    }

    async fn pin(&mut self, source: String) -> Result<Snapshot> {
        let request = TagImage { source, name: self.new_name(), config: Some(Box::default()) };
        let ImageInfo { name, layers, .. } = self.client.ask(request).await?;
        Ok(Snapshot { name, layers })
    }

    fn new_name(&mut self) -> String {
        self.names.push_mut(TemporaryName::new(&self.client)).to_string()
    }
}

fn cache_name(parent: &Snapshot, step: &Key) -> String {
    format!("{BUILD_CACHE_PREFIX}{}", step.clone().add_all(&parent.layers).to_hex())
}

fn cache_mount_name(cache: &Key) -> String {
    format!("{BUILD_CACHE_PREFIX}mount-{}", cache.to_hex())
}
