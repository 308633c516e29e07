//! Packing, naming and pruning images.

use std::time::Duration;

use dsec_proto::message::{self, PackDiff, Pair, PruneImages, TagImage};
use dsec_proto::{Body, Code, Fault};

use crate::{Client, Collected, ImageInfo, Result, Sandbox};

/// What [`Sandbox::pack`] saves, and for how long.
#[derive(Clone, Debug)]
#[must_use]
pub struct PackArgs {
    request: PackDiff,
}

impl PackArgs {
    /// An image that has this name is replaced.
    pub fn new(name: impl Into<String>) -> Self {
        Self { request: PackDiff { name: name.into(), ..PackDiff::default() } }
    }

    /// The image holds only these, for use as a workspace.
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.paths = Some(paths.into_iter().map(Into::into).collect());
        self
    }

    /// The name is removed once nothing has used it for this long, and its layers are freed.
    pub fn ttl(mut self, unused: Duration) -> Self {
        self.request.ttl_s = Some(unused.as_secs_f64());
        self
    }

    /// It goes over the labels of the sandbox's image.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.get_or_insert_default().push(Pair::new(name, value));
        self
    }
}

/// Which images [`Client::prune_images`] removes: those that pass every filter. With none, those that have expired.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PruneArgs {
    request: PruneImages,
}

impl PruneArgs {
    pub fn new() -> Self {
        Self::default()
    }

    /// Since its last use, or since it was made if it has had none.
    pub fn unused_for(mut self, time: Duration) -> Self {
        self.request.unused_s = Some(time.as_secs_f64());
        self
    }

    /// How its name begins. It may not be empty.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.request.prefix = Some(prefix.into());
        self
    }

    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.get_or_insert_default().push(Pair::new(name, value));
        self
    }

    /// Only says what would be removed.
    pub fn dry_run(mut self, is_dry_run: bool) -> Self {
        self.request.is_dry_run = is_dry_run;
        self
    }
}

#[doc(hidden)]
impl From<PruneArgs> for PruneImages {
    fn from(args: PruneArgs) -> Self {
        args.request
    }
}

/// What a prune removed. If a connection was lost meanwhile, it may have removed more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pruned {
    pub images: Vec<ImageInfo>,
    /// Of their layers. Nodes free later what a sandbox or another node still holds.
    pub freed: Collected,
}

#[doc(hidden)]
impl Pruned {
    pub fn new(images: Vec<message::ImageInfo>, freed: &message::Collected) -> Self {
        let freed = Collected { layers: freed.layers, stored_bytes: freed.stored_bytes };
        Self { images: images.into_iter().map(ImageInfo::from).collect(), freed }
    }
}

impl Client {
    /// The same as [`Self::images`], under the name that it has in Python.
    pub async fn list_images(&self) -> Result<Vec<ImageInfo>> {
        self.images().await
    }

    /// Gives the image `name` the further name `new`, in place of any image of that name. It has no time to live.
    pub async fn tag_image(&self, name: &str, new: &str) -> Result<ImageInfo> {
        let request = TagImage { source: name.into(), name: new.into(), config: None };
        Ok(self.ask::<message::ImageInfo>(request).await?.into())
    }

    /// Removes images of the project's own, but none that a sandbox or a function call is using.
    pub async fn prune_images(&self, PruneArgs { request }: PruneArgs) -> Result<Pruned> {
        let request = &request;
        self.retry(|link, _| async move {
            let (call, mut images) = (link.call(request.clone()).await?, Vec::new());
            loop {
                match call.receive().await?.into_body() {
                    Body::ImageInfo(image) => images.push(*image),
                    last => return Ok(Pruned::new(images, &last.try_into()?)),
                }
            }
        })
        .await
    }
}

impl Sandbox {
    /// [`Self::pack_diff`], with more options.
    pub async fn pack(&self, PackArgs { request }: PackArgs) -> Result<ImageInfo> {
        let request = PackDiff { sandbox: self.id().to_owned(), ..request };
        let image: message::ImageInfo = self.client().ask(request.clone()).await?;
        let has_label =
            |label: &Pair| image.config.iter().flat_map(|it| &it.labels).any(|it| it.name == label.name);
        if (request.ttl_s.is_some() && image.ttl_s.is_none())
            || !request.labels.iter().flatten().all(has_label)
        {
            self.client().remove_image(&image.name).await?;
            let message = "the node or its gateway is too old to give an image a ttl or labels";
            return Err(Fault::new(Code::Unsupported, message).into());
        }
        Ok(image.into())
    }
}
