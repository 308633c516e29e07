//! A sandbox's image: its base, then its workspace, then its toolkits.

use dsec_image::{Config, Error, Image, Layer, Store, private};
use dsec_proto::{DEFAULT_PATH, Fault, Result};
use futures_util::future::try_join_all;

use super::flights::Flights;
use super::{Images, Requester, expect_expiry, fault, look_into, uses};
use dsec_proto::limits::within;

const MAX_TOOLKITS: usize = 64;

static COMPOSITIONS: Flights<Vec<Layer>> = Flights::new("compositions");

/// The names that a sandbox's image is made of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parts<'a> {
    pub base: &'a str,
    pub workspace: Option<&'a str>,
    pub toolkits: &'a [String],
    /// The base is a disk, and stands alone.
    pub is_disk: bool,
}

impl<'a> Parts<'a> {
    pub fn names(self) -> impl Iterator<Item = &'a str> {
        std::iter::once(self.base).chain(self.workspace).chain(self.toolkits.iter().map(String::as_str))
    }
}

impl Images {
    /// The layers and configuration that `wanted` add up to. The caller has their names [in use](uses::InUse).
    pub async fn compose(&self, requester: Requester<'_>, wanted: Parts<'_>) -> Result<Image> {
        if wanted.is_disk {
            let image = self.look_up(requester, wanted.base.into()).await.map_err(fault)?;
            self.note_found(requester, &image).await?;
            let advice = "a full VM boots a raw or qcow2 disk that `dsec image import` has read";
            let no_disk = || Fault::invalid(format!("the image {:?} is no disk: {advice}", image.name));
            return image.disk_bytes().ok_or_else(no_disk).map(|_| image);
        }
        within("the number of toolkits", wanted.toolkits.len(), 0..=MAX_TOOLKITS)?;
        let names = || wanted.names().map(str::to_owned);

        // When the store has seen these parts together before, this one hop off the shard is all.
        let (view, listed) = (self.view(requester), names().collect::<Vec<_>>());
        let known = look_into(&self.store, move || {
            let parts = listed.iter().map(|name| view.find(name));
            let parts = parts.collect::<Result<Vec<_>, _>>()?;
            view.store.composed(&parts).map(|layers| (parts, layers))
        });
        let (parts, layers) = match known.await {
            Err(Error::ImageNotFound { .. }) => {
                (try_join_all(names().map(|name| self.find_or_pull(requester, name))).await?, None)
            }
            known => known.map_err(fault)?,
        };
        for part in &parts {
            self.note_found(requester, part).await?;
        }
        let layers = match layers {
            Some(layers) => layers,
            None => {
                let (store, key, parts) = (self.store.clone(), Store::composition_key(&parts), parts.clone());
                COMPOSITIONS.join(key, move || store.compose(&parts).map_err(fault)).await?
            }
        };

        let mut parts = parts.into_iter();
        let mut image = Image { layers, ..parts.next().expect("there is always a base") };
        if let Some(workspace) = wanted.workspace.and_then(|_| parts.next()) {
            private::inherit(&mut image.config, &workspace.config);
            merge(&mut image.config, workspace.config);
        }
        for toolkit in parts {
            private::inherit(&mut image.config, &toolkit.config);
            merge(&mut image.config, Config { env: toolkit.config.env, ..Config::default() });
        }
        Ok(image)
    }

    async fn note_found(&self, requester: Requester<'_>, image: &Image) -> Result<()> {
        expect_expiry(image);
        uses::note_found(&self.store, self.node_id, requester.project, image).await
    }
}

/// Later variables win, but a part adds to `PATH`: its new entries go in front.
fn merge(config: &mut Config, mut part: Config) {
    if let Some(own) = part.variable("PATH") {
        let below = config.variable("PATH").unwrap_or(DEFAULT_PATH);
        let is_new = |entry: &&str| !entry.is_empty() && !below.split(':').any(|known| known == *entry);
        let path = own.split(':').filter(is_new).chain([below]).collect::<Vec<_>>().join(":");
        part.env.retain(|pair| !pair.starts_with("PATH="));
        part.env.push(format!("PATH={path}"));
    }
    config.override_defaults(part);
}
