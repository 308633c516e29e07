//! The store's images, as Docker's clients know them. Names with the same layers and configuration are one image.

use std::collections::BTreeMap;

use dsec_proto::message::{
    Create, FindImage, ImageConfig, ImageInfo, ListImages, MainProcess, Pair, Pull, TagImage,
};
use dsec_sdk::{Client, ErrorKind};
use sha2::{Digest, Sha256};

use super::record::ROOT;
use crate::failure::{Failure, Result};
use crate::spec::config::{Config, OWN_LABELS};
use crate::spec::reference;

/// How the name begins that keeps an image which has no tag.
const UNTAGGED: &str = "_docker/";

/// For the sandbox that an image is read through, if the daemon is killed meanwhile.
const READER_TTL_S: f64 = 60.0;

#[derive(Debug)]
pub struct Images(pub Client);

#[derive(Clone, Debug)]
pub struct Image {
    pub id: String,
    /// In the store.
    pub names: Vec<String>,
    pub info: ImageInfo,
}

impl Image {
    pub fn new(info: ImageInfo) -> Self {
        let mut image = Self { id: String::new(), names: vec![info.name.clone()], info };
        let content = serde_json::json!([image.info.layers, image.config(), image.own_labels()]).to_string();
        image.id = format!("sha256:{}", hex::encode(Sha256::digest(content)));
        image
    }

    pub fn config(&self) -> Config {
        Config::of_image(self.info.config.as_deref().cloned().unwrap_or_default())
    }

    /// Its `parent`, `author` and `comment`, if it has them.
    pub fn own_labels(&self) -> BTreeMap<&str, &str> {
        let labels = self.info.config.iter().flat_map(|config| &config.labels);
        labels
            .filter_map(|Pair { name, value }| Some((name.strip_prefix(OWN_LABELS)?, value.as_str())))
            .collect()
    }

    fn untagged_name(&self) -> String {
        format!("{UNTAGGED}{}", &self.id["sha256:".len()..])
    }

    /// As Docker shows them, those with digests too.
    pub fn tags(&self) -> Vec<String> {
        self.names.iter().filter(|name| !name.starts_with('_')).map(|name| reference::shown(name)).collect()
    }
}

impl Images {
    pub async fn all(&self) -> Result<Vec<Image>> {
        let mut by_id = BTreeMap::<String, Image>::new();
        for info in self.0.collect(ListImages {}, |info: ImageInfo| info).await? {
            if info.disk_bytes.is_none() && (!info.name.starts_with('_') || info.name.starts_with(UNTAGGED)) {
                let image = Image::new(info);
                by_id
                    .entry(image.id.clone())
                    .and_modify(|known| known.names.push(image.info.name.clone()))
                    .or_insert(image);
            }
        }
        Ok(by_id.into_values().collect())
    }

    /// By a name, or the start of its id. Found by a name, it has only that one.
    pub async fn find(&self, wanted: &str) -> Result<Image> {
        let missing = || Failure::not_found(format!("No such image: {:.256}", reference::shown(wanted)));
        let by_name =
            async |name: &str| match self.0.ask(FindImage { name: name.into(), pull: Pull::Never }).await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::ImageNotFound | ErrorKind::InvalidArgument) =>
                {
                    Ok(None)
                }
                found => found.map(|info| Some(Image::new(info))),
            };
        if let Some(found) = by_name(reference::stored(wanted)).await? {
            return Ok(found);
        }
        let Some(prefix) = reference::id_prefix(wanted) else {
            // dsec's own clients store a name as they are given it.
            let forms = ["docker.io/", "docker.io/library/"]
                .map(|host| format!("{host}{}", reference::stored(wanted)));
            return match by_name(&forms[0]).await? {
                Some(found) => Ok(found),
                None => by_name(&forms[1]).await?.ok_or_else(missing),
            };
        };
        let mut found =
            self.all().await?.into_iter().filter(|image| image.id["sha256:".len()..].starts_with(prefix));
        found.next().filter(|_| found.next().is_none()).ok_or_else(missing)
    }

    /// The same, with all its names.
    pub async fn find_whole(&self, wanted: &str) -> Result<Image> {
        let found = self.find(wanted).await?;
        let whole = self.all().await?.into_iter().find(|image| image.id == found.id);
        Ok(Image { names: whole.map_or(found.names, |whole| whole.names), ..found })
    }

    /// Gives the layers of `source` each of `tags`, or keeps them untagged if there is none.
    pub async fn publish(
        &self,
        source: &ImageInfo,
        config: Option<ImageConfig>,
        tags: &[&str],
    ) -> Result<Image> {
        let config = config.map(Box::new).or_else(|| source.config.clone());
        let mut image = Image::new(ImageInfo { config: config.clone(), ..source.clone() });
        let untagged = image.untagged_name();
        for name in
            tags.iter().map(|tag| reference::stored(tag)).chain(tags.is_empty().then_some(untagged.as_str()))
        {
            self.keep_untagged(name, &image.id).await?;
            let request = TagImage { source: source.name.clone(), name: name.into(), config: config.clone() };
            image = Image::new(self.0.ask(request).await?);
        }
        if !tags.is_empty() && source.name.starts_with(UNTAGGED) {
            self.0.remove_image(&source.name).await?;
        }
        Ok(image)
    }

    /// An image stays when its last tag goes to `successor`, since containers and clients may know it by its id.
    async fn keep_untagged(&self, tag: &str, successor: &str) -> Result<()> {
        let found = self.0.ask(FindImage { name: tag.into(), pull: Pull::Never }).await.map(Image::new);
        if let Some(old) = found.ok().filter(|old| old.id != successor)
            && self.find_whole(tag).await?.names.len() == 1
        {
            self.0
                .ask::<ImageInfo>(TagImage { source: tag.into(), name: old.untagged_name(), config: None })
                .await?;
        }
        Ok(())
    }
}

/// A sandbox that runs nothing, for reading the image's files. The caller stops it.
pub async fn open_image(client: &Client, image: &str, labels: Vec<Pair>) -> Result<String> {
    let request = Create {
        image: image.into(),
        labels,
        user: Some(ROOT.into()),
        workdir: Some("/".into()),
        main: Some(MainProcess { entrypoint: Some(Vec::new()), ..MainProcess::default() }.into()),
        ttl_running_stop_s: Some(READER_TTL_S),
        ..Create::default()
    };
    Ok(client.create_then(request, |_| Vec::new()).await?.id)
}
