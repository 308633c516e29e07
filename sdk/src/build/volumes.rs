//! The image that holds what a group's volumes start with. It is named by its content, so all groups of a project share it.

use std::collections::BTreeSet;
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsec_proto::message::{Create, FindImage, ImageConfig, ImageInfo, Pull};
use dsec_proto::{Code, Fault};
use walkdir::WalkDir;

use super::bundle::{Attributes, Bundle, Content, Finished, Overrides};
use super::copy::{download, install, local};
use super::key::Key;
use super::resources::Resources;
use super::{BUILD_CACHE_PREFIX, CLEAR_TIMEOUT, context, unless_cancelled};
use crate::{Client, Result};

const FOLDER: &str = "/volumes";

#[derive(Debug)]
pub enum Volume {
    /// Of what is at a path of the client's. Those of the `mounted` paths in it that are missing are empty folders.
    Copy {
        top: PathBuf,
        mounted: BTreeSet<PathBuf>,
    },
    File {
        bytes: Vec<u8>,
        mode: u32,
        owner: (u32, u32),
    },
    /// As under Docker, each seed in turn gives it its owner and its files, for as long as it has no file.
    Folder(Vec<Seed>),
}

/// A folder of an image.
#[derive(Debug)]
pub struct Seed {
    pub image: String,
    pub layers: Vec<String>,
    pub path: String,
}

/// Where the image has the volume of that number.
pub fn path_of(number: usize) -> PathBuf {
    Path::new(FOLDER).join(number.to_string())
}

#[derive(Debug)]
pub struct Image {
    pub name: String,
    volumes: Vec<Volume>,
    /// All that comes from this machine.
    files: Finished,
}

impl Image {
    pub async fn gather(volumes: Vec<Volume>) -> Result<Self> {
        let wanted = Arc::new(());
        let mut bundle = Bundle::new(Overrides::default(), Arc::downgrade(&wanted)).map_err(local)?;
        let gather = move || {
            let mut key = Key::new("volumes");
            for (number, volume) in volumes.iter().enumerate() {
                add(volume, Path::new(&number.to_string()), &mut bundle, &mut key)?;
            }
            let files = bundle.finish(false)?;
            let name = format!("{BUILD_CACHE_PREFIX}volumes-{}", key.add(files.digest.to_hex()).to_hex());
            Ok(Self { name, volumes, files })
        };
        let gathered = tokio::task::spawn_blocking(gather).await.map_err(Fault::internal)?;
        Ok(gathered.map_err(|error: io::Error| Fault::invalid(format!("cannot copy a bind: {error}")))?)
    }

    /// Gives its name.
    pub async fn store(mut self, client: &Client, cancel: impl Future<Output = ()>) -> Result<String> {
        match client.ask::<ImageInfo>(FindImage { name: self.name.clone(), pull: Pull::Never }).await {
            Err(error) if error.fault.code == Code::ImageNotFound => {}
            found => return found.map(|_| self.name),
        }
        let (mut resources, mut losses) =
            (Resources::new(client.clone(), &self.name), crate::reconnect::Losses::default());
        let outcome = async {
            while let Err(error) = self.make(&mut resources).await {
                losses.count(client, resources.cause_of(error).await)?;
                resources.stop_sandbox().await?;
            }
            Ok(self.name)
        };
        let outcome = unless_cancelled(cancel, outcome).await;
        let _ = tokio::time::timeout(CLEAR_TIMEOUT, resources.clear()).await;
        outcome
    }

    async fn make(&mut self, resources: &mut Resources) -> Result<()> {
        let mut folders = Vec::new();
        for (number, volume) in self.volumes.iter().enumerate() {
            let Volume::Folder(seeds) = volume else { continue };
            folders.push((path_of(number), first_content(resources, seeds).await?));
        }
        let (empty, _) = resources.base("scratch", false).await?;
        let sandbox = resources.start(&empty, Create::default()).await?;
        self.files.tar.rewind().map_err(local)?;
        let files = Finished {
            tar: self.files.tar.try_clone().map_err(local)?,
            digest: self.files.digest.clone(),
            is_lone_file: false,
        };
        install(&sandbox, files, FOLDER.into()).await?;
        for (path, content) in folders {
            install(&sandbox, content, path.to_string_lossy().into()).await?;
        }
        let snapshot = resources.pack(&sandbox, None).await?;
        resources.publish(&snapshot, self.name.clone(), ImageConfig::default()).await.map(drop)
    }
}

fn add(volume: &Volume, at: &Path, bundle: &mut Bundle, key: &mut Key) -> io::Result<()> {
    match volume {
        Volume::Folder(seeds) => {
            key.add(at.as_os_str().as_encoded_bytes());
            seeds.iter().for_each(|seed| _ = key.add_all(&seed.layers).add(&seed.path));
            Ok(())
        }
        Volume::File { bytes, mode, owner: (uid, gid) } => {
            let content =
                Content::File { size_bytes: bytes.len() as u64, data: &mut &bytes[..], identity: None };
            bundle.append(
                at,
                Attributes { owner: ((*uid).into(), (*gid).into()), ..Attributes::new(*mode) },
                content,
            )
        }
        Volume::Copy { top, mounted } => {
            let inside = |path: &Path| {
                at.iter().chain(path.strip_prefix(top).into_iter().flatten()).collect::<PathBuf>()
            };
            for entry in
                top.try_exists()?.then(|| WalkDir::new(top).sort_by_file_name()).into_iter().flatten()
            {
                let path = entry?.into_path();
                let metadata = path.symlink_metadata()?;
                let owner = (metadata.uid().into(), metadata.gid().into());
                context::add_entry(bundle, &inside(&path), &path, &metadata, owner)?;
            }
            let needed =
                mounted.iter().flat_map(|path| path.ancestors()).filter(|path| path.starts_with(top));
            let mut missing =
                BTreeSet::from_iter(needed).into_iter().filter(|path| path.symlink_metadata().is_err());
            missing.try_for_each(|path| bundle.append(&inside(path), Attributes::new(0o755), Content::Folder))
        }
    }
}

/// A tar of the folder that the volume starts as.
async fn first_content(resources: &mut Resources, seeds: &[Seed]) -> Result<Finished> {
    let wanted = Arc::new(());
    let mut content = Bundle::new(Overrides::default(), Arc::downgrade(&wanted))
        .and_then(|it| it.finish(false))
        .map_err(local)?;
    for Seed { image, path, .. } in seeds {
        let (files, _) = resources.base(image, false).await?;
        let sandbox = resources.start(&files, Create::default()).await?;
        let found = download(&sandbox, Path::new(&format!("{path}/."))).await;
        resources.stop_sandbox().await?;
        match found {
            Err(error) if error.errno().is_some() => continue,
            found => content.tar = found?.reopen().map_err(local)?,
        }
        let has_files = tar::Archive::new(&content.tar).entries().map_err(local)?.nth(1).is_some();
        content.tar.rewind().map_err(local)?;
        if has_files {
            break;
        }
    }
    Ok(content)
}
