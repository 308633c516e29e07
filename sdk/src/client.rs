use std::io::{self, Write};
use std::sync::Arc;

use dsec_proto::message::{
    self, CollectGarbage, Done, FindImage, Inspect, List, ListImages, Pair, Pull, RemoveImage, StopMatching,
    Stopped,
};
use dsec_proto::{Body, Endpoint, Fault, Link};

use crate::transport::Connection;
use crate::{Collected, ContainerArgs, ImageArgs, ImageInfo, Result, Sandbox, SandboxInfo, transfer};

/// One connection to a node, which its clones and its sandboxes share. Once that is lost, every call
/// fails as retryable: connect again, and [`attach`](Self::attach).
#[derive(Clone, Debug)]
pub struct Client(Arc<Connection>);

impl Client {
    /// `endpoint` is `unix://PATH` or `tcp://HOST:PORT`.
    pub async fn connect(endpoint: &str, token: Option<&str>) -> Result<Self> {
        Ok(Self(Arc::new(Connection::open(&endpoint.parse()?, token).await?)))
    }

    /// Connects to `DSEC_ENDPOINT` with `DSEC_TOKEN`, or else to the local socket.
    pub async fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let endpoint = variable("DSEC_ENDPOINT").unwrap_or_else(|| Endpoint::default().to_string());
        Self::connect(&endpoint, variable("DSEC_TOKEN").as_deref()).await
    }

    pub async fn run_container(&self, args: ContainerArgs) -> Result<Sandbox> {
        let call = self.link().call(args.request).await?;
        let info: message::SandboxInfo = call.expect().await?;
        // The node removes a sandbox that is not confirmed, so this must be out before the caller can exit.
        call.finish(Ok(Done {}));
        let sandbox = Sandbox::new(self.clone(), info.id);
        let mut unclaimed = Unclaimed(Some(sandbox.clone()));
        self.link().flushed().await?;
        unclaimed.0 = None;
        Ok(sandbox)
    }

    pub async fn attach(&self, id: &str) -> Result<Sandbox> {
        let info: message::SandboxInfo = self.link().ask(Inspect { sandbox: id.to_owned() }).await?;
        Ok(Sandbox::new(self.clone(), info.id))
    }

    /// The sandboxes that have all of `labels`, oldest first.
    pub async fn list(&self, labels: &[(&str, &str)]) -> Result<Vec<SandboxInfo>> {
        let mut sandboxes = self.collect(List { labels: pairs(labels) }, SandboxInfo::from_wire).await?;
        sandboxes.sort_by_key(|sandbox| sandbox.created);
        Ok(sandboxes)
    }

    /// Stops the sandboxes that have all of `labels`, of which there must be one, and counts them.
    pub async fn stop(&self, labels: &[(&str, &str)]) -> Result<u32> {
        Ok(self.link().ask::<Stopped>(StopMatching { labels: pairs(labels) }).await?.count)
    }

    /// Makes an image of what `write_tar` writes, on a thread of its own: a tar (plain, gzip or zstd) of a root
    /// file system, of an OCI layout, or from `docker save`.
    pub async fn import_image(
        &self,
        args: ImageArgs,
        write_tar: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<ImageInfo> {
        let call = self.link().call(args.request).await?;
        Ok(transfer::send::<message::ImageInfo>(&call, "cannot read the source", write_tar).await?.into())
    }

    /// Has the node fetch `reference` from its registry, even if the store has an image of that name.
    pub async fn pull_image(&self, reference: &str) -> Result<ImageInfo> {
        let request = FindImage { name: reference.to_owned(), pull: Pull::Always };
        Ok(self.link().ask::<message::ImageInfo>(request).await?.into())
    }

    pub async fn images(&self) -> Result<Vec<ImageInfo>> {
        self.collect::<message::ImageInfo, _>(ListImages {}, ImageInfo::from).await
    }

    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.link().ask::<Done>(RemoveImage { name: name.to_owned() }).await?;
        Ok(())
    }

    /// Deletes from the store the layers that no image names and no node is using.
    pub async fn collect_garbage(&self) -> Result<Collected> {
        let message::Collected { layers, stored_bytes } = self.link().ask(CollectGarbage {}).await?;
        Ok(Collected { layers, stored_bytes })
    }

    pub(crate) fn link(&self) -> &Link {
        &self.0.link
    }

    async fn collect<W: TryFrom<Body, Error = Fault>, T>(
        &self,
        request: impl Into<Body>,
        convert: fn(W) -> T,
    ) -> Result<Vec<T>> {
        let call = self.link().call(request).await?;
        let mut items = Vec::new();
        while let Some(item) = call.next_item().await? {
            items.push(convert(item));
        }
        Ok(items)
    }
}

/// Stops a sandbox that was confirmed just as its create was cancelled.
struct Unclaimed(Option<Sandbox>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let (Some(sandbox), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { sandbox.stop().await });
        }
    }
}

fn pairs(labels: &[(&str, &str)]) -> Vec<Pair> {
    labels.iter().map(|(name, value)| Pair::new(*name, *value)).collect()
}
