use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use dsec_proto::message::{
    self, CollectGarbage, FindImage, Inspect, List, ListImages, Pair, PauseMatching, Pull, RemoveImage,
    StopMatching, Stopped,
};
use dsec_proto::{Code, Endpoint};

use crate::reconnect::Node;
use crate::{Collected, ImageArgs, ImageInfo, Paused, Result, Sandbox, SandboxInfo, transfer};

const DEFAULT_RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection to a node, which its clones and its sandboxes share.
///
/// If that is lost, as when the node's engine restarts, the client makes another and repeats the calls that were
/// under way, each up to 100 times. No command runs twice for that, and no sandbox is made twice. A fault that the
/// node sent is never repeated.
///
/// What cannot be repeated fails as [`Unavailable`](crate::ErrorKind::Unavailable): a [`Process`](crate::Process),
/// a [`ServiceStream`](crate::ServiceStream), [`Sandbox::upload_into`] and [`import_image`](Self::import_image).
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) node: Arc<Node>,
    pub(crate) reconnect_timeout: Duration,
}

impl Client {
    /// `endpoint` is `unix://PATH`, `tcp://HOST:PORT` or `tls://HOST:PORT`, or those of several gateways with commas
    /// between them. If none answers, this fails at once.
    pub async fn connect(endpoint: &str, token: Option<&str>) -> Result<Self> {
        let node = Node::connect(Endpoint::parse_all(endpoint)?, token).await?;
        Ok(Self { node, reconnect_timeout: DEFAULT_RECONNECT_TIMEOUT })
    }

    /// Connects to `DSEC_ENDPOINT` with `DSEC_TOKEN`, or else to the local socket.
    pub async fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("DSEC_ENDPOINT").unwrap_or_else(|| Endpoint::default().to_string());
        Self::connect(&endpoint, variable("DSEC_TOKEN").as_deref()).await
    }

    /// How long a call waits for a new connection after one is lost: 60 s by default. With zero, calls are not
    /// repeated, and each later one tries once to connect. It holds for the sandboxes got from here on.
    #[must_use]
    pub fn reconnect_timeout(self, timeout: Duration) -> Self {
        Self { reconnect_timeout: timeout, ..self }
    }

    /// Fails unless the sandbox is alive.
    pub async fn attach(&self, id: &str) -> Result<Sandbox> {
        let info: message::SandboxInfo = self.ask(Inspect { sandbox: id.to_owned() }).await?;
        Ok(self.sandbox(info.id))
    }

    /// A handle, without asking the node. A sandbox that has ended still has its [trajectory](Sandbox::trajectory)
    /// and the results of its [keys](crate::Command::key).
    pub fn sandbox(&self, id: impl Into<String>) -> Sandbox {
        Sandbox::new(self.clone(), id.into())
    }

    /// The sandboxes that have all of `labels`, oldest first.
    pub async fn list(&self, labels: &[(&str, &str)]) -> Result<Vec<SandboxInfo>> {
        let mut sandboxes = self.collect(List { labels: pairs(labels) }, SandboxInfo::from_wire).await?;
        sandboxes.sort_by_key(|sandbox| sandbox.created);
        Ok(sandboxes)
    }

    /// Stops the sandboxes that have all of `labels`, of which there must be one, and counts them.
    /// The count leaves out those that had gone before a connection was lost.
    pub async fn stop(&self, labels: &[(&str, &str)]) -> Result<u32> {
        Ok(self.ask::<Stopped>(StopMatching { labels: pairs(labels) }).await?.count)
    }

    /// [Pauses](Sandbox::pause) the sandboxes that have all of `labels`, of which there must be one.
    pub async fn pause(&self, labels: &[(&str, &str)]) -> Result<Paused> {
        self.ask(PauseMatching { labels: pairs(labels) }).await.map(Paused::from_wire)
    }

    /// Makes an image of what `write_tar` writes, on a thread of its own: a tar (plain, gzip or zstd) of a root
    /// file system, of an OCI layout, or from `docker save`. A raw or qcow2 disk makes an image for full VMs.
    pub async fn import_image(
        &self,
        args: ImageArgs,
        write_tar: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<ImageInfo> {
        let call = self.call(args.request).await?;
        Ok(transfer::send::<message::ImageInfo>(&call, "cannot read the source", write_tar).await?.into())
    }

    /// Has the node fetch `reference` from its registry, even if the store has an image of that name.
    pub async fn pull_image(&self, reference: &str) -> Result<ImageInfo> {
        let request = FindImage { name: reference.to_owned(), pull: Pull::Always };
        Ok(self.ask::<message::ImageInfo>(request).await?.into())
    }

    /// The project's images and the shared ones, sorted by name.
    pub async fn images(&self) -> Result<Vec<ImageInfo>> {
        self.collect::<message::ImageInfo, _>(ListImages {}, ImageInfo::from).await
    }

    /// Sandboxes that run on it carry on. Its layers are freed once nothing needs them.
    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.remove(RemoveImage { name: name.to_owned() }, Code::ImageNotFound).await
    }

    /// Deletes from the store the layers that no image names and no node is using.
    pub async fn collect_garbage(&self) -> Result<Collected> {
        let message::Collected { layers, stored_bytes } = self.ask(CollectGarbage {}).await?;
        Ok(Collected { layers, stored_bytes })
    }
}

pub(crate) fn pairs(labels: &[(&str, &str)]) -> Vec<Pair> {
    labels.iter().map(|(name, value)| Pair::new(*name, *value)).collect()
}
