//! Templates. Each tag of one is an image, with a label for what only E2B has.

use dsec_proto::limits::MAX_SECONDS;
use dsec_proto::message::{Create, FindImage, ImageConfig, ImageInfo, ListImages, MainProcess, Pair, Pull};
use dsec_sdk::wire::PRIVATE_LABEL;
use dsec_sdk::{Client, ErrorKind};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result};
use crate::upstream::Upstream;

/// What the SDKs ask for when they are given no template.
pub const BASE: &str = "base";

/// What a name with no tag stands for.
pub const DEFAULT_TAG: &str = "default";

/// In one request.
pub const MAX_TAGS: usize = 64;

const LABEL: &str = "e2b";

/// `NAME` or `NAME:TAG`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference<'a> {
    pub name: &'a str,
    pub tag: Option<&'a str>,
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if text.starts_with('_') {
            return Err(Error::invalid("a template's name cannot begin with '_'"));
        }
        Ok(match text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((name, tag)) => Self { name, tag: Some(tag) },
            None => Self { name: text, tag: None },
        })
    }

    /// The same template with another tag, which may repeat its name.
    pub fn tagged(self, tag: &'a str) -> Result<Self> {
        let tag = tag.strip_prefix(self.name).and_then(|rest| rest.strip_prefix(':')).unwrap_or(tag);
        if tag.is_empty() || tag.contains([':', '/', '@']) {
            return Err(Error::invalid(format!("'{tag:.64}' is not a tag of '{:.256}'", self.name)));
        }
        Ok(Self { tag: Some(tag), ..self })
    }

    pub fn image(self) -> String {
        match self.tag {
            None | Some(DEFAULT_TAG | "latest") => self.name.into(),
            Some(tag) => format!("{}:{tag}", self.name),
        }
    }

    /// Fails if no image could have that name.
    pub async fn look_up(self, client: &Client) -> Result<Option<Template>> {
        match client.ask::<ImageInfo>(FindImage { name: self.image(), pull: Pull::Never }).await {
            Err(error) if error.kind() == ErrorKind::ImageNotFound => Ok(None),
            found => Ok(Some(found?.into())),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub build_id: Option<String>,
    /// A sandbox's id.
    pub snapshot_of: Option<String>,
    pub cpu_count: Option<u16>,
    pub memory_mb: Option<u32>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Template {
    pub image: ImageInfo,
    pub config: ImageConfig,
    pub settings: Settings,
}

impl From<ImageInfo> for Template {
    fn from(mut image: ImageInfo) -> Self {
        let config = *image.config.take().unwrap_or_default();
        let label = config.labels.iter().find(|label| label.name == LABEL);
        let settings = label.and_then(|label| serde_json::from_str(&label.value).ok()).unwrap_or_default();
        Self { image, config, settings }
    }
}

impl Template {
    /// From the store or, as for any create, from a registry.
    pub async fn find(upstream: &Upstream, text: &str) -> Result<Self> {
        let (client, reference) = (upstream.client().await?, Reference::parse(text)?);
        let missing =
            |why: &str| Error::not_found(format!("the template '{text:.256}' does not exist: {why}"));
        if reference.image() != BASE {
            return match client
                .ask::<ImageInfo>(FindImage { name: reference.image(), pull: Pull::IfMissing })
                .await
            {
                Err(error) if error.kind() == ErrorKind::ImageNotFound => Err(missing(&error.to_string())),
                found => Ok(found?.into()),
            };
        }
        if let Some(base) = reference.look_up(client).await? {
            return Ok(base);
        }
        match upstream.default_image().await {
            Err(error) if error.kind() == ErrorKind::InvalidArgument => Err(missing(
                "name an image as the template, or set `image` under [http] in the node's configuration",
            )),
            found => Ok(found?.into()),
        }
    }

    /// All tags of all templates, by name.
    pub async fn all(client: &Client) -> Result<Vec<Self>> {
        let mut all = client.collect::<ImageInfo, _>(ListImages {}, Self::from).await?;
        all.retain(|template| Reference::parse(&template.image.name).is_ok());
        Ok(all)
    }

    /// With no tag, `wanted` stands for all of them.
    pub async fn among(client: &Client, wanted: Reference<'_>) -> Result<Vec<Self>> {
        if wanted.tag.is_some() {
            return Ok(wanted.look_up(client).await?.into_iter().collect());
        }
        Ok(Self::all(client).await?.into_iter().filter(|template| template.is_among(wanted)).collect())
    }

    pub fn is_among(&self, wanted: Reference) -> bool {
        wanted.tag.map_or_else(|| self.reference().name == wanted.name, |_| self.image.name == wanted.image())
    }

    pub fn reference(&self) -> Reference<'_> {
        Reference::parse(&self.image.name).unwrap_or(Reference { name: &self.image.name, tag: None })
    }

    /// Otherwise it is a plain image.
    pub fn was_made_here(&self) -> bool {
        self.config.labels.iter().any(|label| label.name == LABEL)
    }

    /// For an image with these settings, which no other project sees.
    pub fn labelled_config(&self) -> Box<ImageConfig> {
        let mut config = self.config.clone();
        let settings = serde_json::to_string(&self.settings).expect("they are texts and numbers");
        config.labels.retain(|label| label.name != LABEL && label.name != PRIVATE_LABEL);
        config.labels.extend([Pair::new(LABEL, settings), Pair::new(PRIVATE_LABEL, "true")]);
        config.into()
    }

    /// As at E2B, an image's entrypoint does not run, and a stop does not wait. Only a deadline ends the sandbox.
    pub fn create(&self) -> Create {
        let Settings { cpu_count, memory_mb, start_command, .. } = &self.settings;
        let main = MainProcess {
            entrypoint: Some(Vec::new()),
            command: start_command.as_deref().map(|script| self.shell(script)),
            stop_timeout_s: Some(0.0),
            ..MainProcess::default()
        };
        Create {
            image: self.image.name.clone(),
            cpu_cores_limit: cpu_count.map(f64::from),
            memory_limit_mb: memory_mb.map(i64::from),
            ttl_running_stop_s: Some(MAX_SECONDS),
            ttl_paused_stop_s: Some(MAX_SECONDS),
            main: Some(main.into()),
            ..Create::default()
        }
    }

    pub fn ready_command(&self) -> Option<Vec<String>> {
        self.settings.ready_command.as_deref().map(|script| self.shell(script))
    }

    /// What runs one of its scripts. With no working directory, that starts in its user's home.
    pub fn shell(&self, script: &str) -> Vec<String> {
        let start = if self.config.workdir.is_some() { "" } else { "cd 2>/dev/null; " };
        vec!["/bin/bash".into(), "-l".into(), "-c".into(), format!("{start}{script}")]
    }
}

/// The form that clients want of a build's id, from 32 hex digits.
pub fn uuid(digits: &str) -> String {
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| digits.get(part).unwrap_or_default()).join("-")
}
